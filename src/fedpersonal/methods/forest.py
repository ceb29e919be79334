"""`forest`: extremely randomized trees (Geurts et al. 2006) on a user's own rows."""

import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Annotated, Any, ClassVar

import numpy as np
import torch
from pydantic import Field

from fedpersonal.core.tensors import Tensors
from fedpersonal.methods.base import Client
from fedpersonal.methods.exchange import ExchangeMethod
from fedpersonal.models.forest import Trees
from fedpersonal.schema import Schema, Task
from fedpersonal.settings import Count

MAX_LEAVES = 2_000
# Where all leaves together would hold more shares of classes than this, each only votes.
MAX_STORED_SHARES = 2**24
# Leaves of one row would follow a quantity's noise.
REGRESSION_LEAF = 2


class Forest(ExchangeMethod):
    """Extremely randomized trees on each user's own rows."""

    reads_tokens: ClassVar[bool | None] = False
    rounds_per_user: ClassVar[float] = 2
    tuned: ClassVar[tuple[str, ...]] = ("features",)

    trees: Count = 100
    """How many trees each user grows."""
    features: Annotated[float, Field(gt=0, le=1)] = 0.4
    """The share of the inputs that each split may choose from."""

    @property
    def architecture(self) -> dict[str, Any]:
        return {"name": "forest"}

    def personalize(self, client: Client) -> Iterator[Tensors]:
        import sklearn.tree  # here, so that a node that only scores the trees need not

        own = client.rows.all
        classifies = client.schema.task is not Task.REGRESSION
        dense = own.inputs.flatten(1)[:, : client.schema.dense_width].float().contiguous()
        inputs, targets = dense.cpu().numpy(), own.targets.cpu().numpy()
        kind = sklearn.tree.ExtraTreeClassifier if classifies else sklearn.tree.ExtraTreeRegressor
        leaf = max(len(own) // MAX_LEAVES, 1 if classifies else REGRESSION_LEAF)
        random = np.random.RandomState(int(torch.randint(2**31, ())))
        classes, numbered = (
            np.unique(targets, return_inverse=True) if classifies else (None, targets)
        )
        votes = self.trees * len(own) // leaf * client.schema.outputs > MAX_STORED_SHARES
        # Tree by tree and unchecked: on a few rows, the checks take longer than the growing.
        # Each would also warn that so many classes may be a quantity.
        with (
            sklearn.config_context(skip_parameter_validation=True),
            warnings.catch_warnings(action="ignore", category=UserWarning),
        ):
            grown = (
                kind(max_features=self.features, min_samples_leaf=leaf, random_state=random)
                .fit(inputs, numbered, check_input=False)
                .tree_
                for _ in range(self.trees)
            )
            tensors = as_tensors(grown, classes, client.schema, votes and classifies)
        yield tensors


def as_tensors(
    trees: Iterable[Any], classes: np.ndarray | None, schema: Schema, votes: bool = False
) -> Tensors:
    """Takes one tree at a time, since each holds a share of every class for every node.

    With `votes`, a leaf gives its commonest class alone.
    """
    parts: dict[str, list[np.ndarray]] = defaultdict(list)
    numbers: dict[bytes, int] = {}  # of each distinct answer
    root = 0
    for tree in trees:
        leaves, nodes = tree.children_left < 0, np.arange(tree.node_count)
        children = np.stack([tree.children_left, tree.children_right], 1)
        values = tree.value.reshape(len(nodes), -1)[leaves].astype(np.float32)
        if votes:
            values = np.eye(values.shape[1], dtype=np.float32)[values.argmax(1)]
        answer = np.full(len(nodes), -1)
        answer[leaves] = [numbers.setdefault(own.tobytes(), len(numbers)) for own in values]
        parts["roots"].append(np.array([root]))
        parts["children_of"].append(root + np.where(leaves[:, None], nodes[:, None], children))
        parts["feature"].append(tree.feature.clip(0))
        parts["threshold"].append(tree.threshold.copy())
        parts["answer"].append(answer)
        root += len(nodes)
    tables = {name: np.concatenate(own) for name, own in parts.items()}
    distinct = sorted(numbers)
    places = np.argsort([numbers[own] for own in distinct])
    tables["answer"] = np.where(tables["answer"] < 0, 0, places[tables["answer"]])
    tables["answers"] = np.zeros((len(distinct), schema.outputs), np.float32)
    values = np.frombuffer(b"".join(distinct), np.float32).reshape(len(distinct), -1)
    tables["answers"][:, slice(None) if classes is None else classes] = values
    like = Trees(schema).state_dict()
    return {name: torch.from_numpy(table).to(like[name].dtype) for name, table in tables.items()}
