"""`forest`: extremely randomized trees (Geurts et al. 2006) on a user's own rows."""

from typing import Any

import numpy as np
import sklearn
import torch
from sklearn.tree import ExtraTreeClassifier, ExtraTreeRegressor
from torch import nn

from fedpersonal.clients.alone import PersonalMethod
from fedpersonal.config.personal import ForestSettings
from fedpersonal.core.examples import Examples
from fedpersonal.core.learner import Tensors
from fedpersonal.models.networks import forest
from fedpersonal.schema import Task

MAX_LEAVES = 2_000
# Leaves of one row would follow a quantity's noise.
REGRESSION_LEAF = 2


class Planting(PersonalMethod[ForestSettings]):
    def train(
        self, shared: Tensors, own: Examples, validation: Examples, borrowed: Examples | None
    ) -> Tensors:
        classifies = self.schema.task is not Task.REGRESSION
        inputs, targets = own.inputs.flatten(1).float().cpu().numpy(), own.targets.cpu().numpy()
        kind = ExtraTreeClassifier if classifies else ExtraTreeRegressor
        leaf = max(len(own) // MAX_LEAVES, 1 if classifies else REGRESSION_LEAF)
        random = np.random.RandomState(int(torch.randint(2**31, ())))
        classes, numbered = (
            np.unique(targets, return_inverse=True) if classifies else (None, targets)
        )
        # Tree by tree and unchecked: on a few rows, the checks take longer than the growing.
        with sklearn.config_context(skip_parameter_validation=True):
            trees = [
                kind(
                    max_features=self.settings.features, min_samples_leaf=leaf, random_state=random
                )
                .fit(inputs, numbered, check_input=False)
                .tree_
                for _ in range(self.settings.trees)
            ]
        return self._as_tensors(trees, classes)

    def _as_tensors(self, trees: list[Any], classes: np.ndarray | None) -> Tensors:
        def joined(part: str) -> np.ndarray:
            return np.concatenate([getattr(tree, part) for tree in trees])

        sizes = [tree.node_count for tree in trees]
        roots = np.cumsum([0, *sizes[:-1]])
        children = np.stack([joined("children_left"), joined("children_right")], 1)
        leaves, nodes = children[:, 0] < 0, np.arange(len(children))
        children = np.where(
            leaves[:, None], nodes[:, None], children + roots.repeat(sizes)[:, None]
        )
        values = np.ascontiguousarray(joined("value").reshape(len(nodes), -1)[leaves], np.float32)
        as_bytes = values.view(f"V{values[0].nbytes}").ravel()
        _, first, place = np.unique(as_bytes, return_index=True, return_inverse=True)
        answer, answers = np.zeros_like(nodes), np.zeros((len(first), self.schema.outputs))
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
        like = forest(self.schema).state_dict()
        return {name: torch.from_numpy(part).to(like[name].dtype) for name, part in parts.items()}

    def model(self, shared: Tensors, kept: Tensors) -> nn.Module:
        model = forest(self.schema).to(next(self._template.parameters()).device)
        if kept:
            model.load_state_dict(kept)
        return model
