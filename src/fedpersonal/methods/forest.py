"""`forest`: extremely randomized trees (Geurts et al. 2006) on a user's own rows."""

from collections.abc import Iterator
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
        inputs, targets = own.inputs.flatten(1).float().cpu().numpy(), own.targets.cpu().numpy()
        kind = sklearn.tree.ExtraTreeClassifier if classifies else sklearn.tree.ExtraTreeRegressor
        leaf = max(len(own) // MAX_LEAVES, 1 if classifies else REGRESSION_LEAF)
        random = np.random.RandomState(int(torch.randint(2**31, ())))
        classes, numbered = (
            np.unique(targets, return_inverse=True) if classifies else (None, targets)
        )
        # Tree by tree and unchecked: on a few rows, the checks take longer than the growing.
        with sklearn.config_context(skip_parameter_validation=True):
            trees = [
                kind(max_features=self.features, min_samples_leaf=leaf, random_state=random)
                .fit(inputs, numbered, check_input=False)
                .tree_
                for _ in range(self.trees)
            ]
        yield as_tensors(trees, classes, client.schema)


def as_tensors(trees: list[Any], classes: np.ndarray | None, schema: Schema) -> Tensors:
    def joined(part: str) -> np.ndarray:
        return np.concatenate([getattr(tree, part) for tree in trees])

    sizes = [tree.node_count for tree in trees]
    roots = np.cumsum([0, *sizes[:-1]])
    children = np.stack([joined("children_left"), joined("children_right")], 1)
    leaves, nodes = children[:, 0] < 0, np.arange(len(children))
    children = np.where(leaves[:, None], nodes[:, None], children + roots.repeat(sizes)[:, None])
    values = np.ascontiguousarray(joined("value").reshape(len(nodes), -1)[leaves], np.float32)
    as_bytes = values.view(f"V{values[0].nbytes}").ravel()
    _, first, place = np.unique(as_bytes, return_index=True, return_inverse=True)
    answer, answers = np.zeros_like(nodes), np.zeros((len(first), schema.outputs))
    answer[leaves], answers[:, slice(None) if classes is None else classes] = (
        place,
        values[first],
    )
    parts = {
        "roots": roots,
        "children_of": children,
        "feature": joined("feature").clip(0),
        "threshold": joined("threshold"),
        "answer": answer,
        "answers": answers,
    }
    like = Trees(schema).state_dict()
    return {name: torch.from_numpy(part).to(like[name].dtype) for name, part in parts.items()}
