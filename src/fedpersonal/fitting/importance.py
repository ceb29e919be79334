"""Which of a table's columns matter: how the loss rises when one gets another row's value."""

from collections import defaultdict
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from fedpersonal.core.learner import losses
from fedpersonal.datasets.own.codebook import UNKNOWN_LABEL
from fedpersonal.datasets.own.dataset import OwnDataset
from fedpersonal.datasets.own.splits import Split
from fedpersonal.datasets.users import random_for
from fedpersonal.report.diagnostics import Importance

# The sample: its users, and its rows times the columns, though never fewer rows than MIN_ROWS.
MAX_USERS, MAX_PREDICTIONS, MIN_ROWS = 100, 20_000, 100
MAX_REPEATS = 5
# Of a user's rows, to see whether a column varies among them; and of one call of a model.
ROWS_TO_COMPARE, ROWS_AT_ONCE = 32, 2048


class Shuffling:
    """The other row is any user's, or a column that is constant within each would never change."""

    def __init__(self, dataset: OwnDataset, splits: dict[str, Split]) -> None:
        self._dataset, self._splits, self._groups = dataset, splits, _groups(dataset)
        self.found: dict[str, Importance] = {}
        self._sample: dict[str, np.ndarray] = {}
        if not (self._groups and splits):
            return
        chance, users = random_for(0, "importance"), list(splits)
        budget = max(MAX_PREDICTIONS // (len(self._groups) + 1), MIN_ROWS)
        users = [users[at] for at in chance.permutation(len(users))[:MAX_USERS]]
        rows = np.concatenate([splits[user].held_out for user in users])
        rows = chance.permutation(rows)[:budget]
        self._sample = {user: np.intersect1d(rows, splits[user].held_out) for user in users}
        self._repeats = min(budget // len(rows), MAX_REPEATS)
        everyones = np.concatenate([own.held_out for own in splits.values()])
        self._others = dataset.encode(chance.permutation(everyones)[:budget])

    def add(self, user: str, model: Callable[[Tensor], Tensor]) -> None:
        if (rows := self._sample.get(user)) is None:
            return
        dataset, chance = self._dataset, random_for(0, "importance", user)
        if not dataset.book.target:
            rows = rows[dataset.targets[rows] != UNKNOWN_LABEL]
        if not len(rows):
            return
        repeated = np.tile(rows, self._repeats)
        inputs, targets = dataset.encode(repeated), torch.from_numpy(dataset.targets[repeated])
        others = self._others[chance.integers(len(self._others), size=len(inputs))]
        masks = np.stack([np.zeros(inputs.shape[1], bool), *self._groups.values()])
        parts = []
        for some in np.array_split(
            masks, min(len(masks) * len(inputs) // ROWS_AT_ONCE + 1, len(masks))
        ):
            shuffled = torch.from_numpy(np.where(some[:, None], others, inputs)).flatten(0, 1)
            outputs, wanted = model(shuffled).double(), torch.cat([targets] * len(some))
            parts.append(losses(dataset.schema.task, outputs, wanted))
        loss, *changed = torch.cat(parts).view(len(masks), self._repeats, -1).mean(1).numpy()
        own = chance.permutation(np.concatenate(self._splits[user][1:]))[:ROWS_TO_COMPARE]
        varies = np.ptp(dataset.encode(own), axis=0) > 0
        for (name, mask), rise in zip(self._groups.items(), changed - loss, strict=True):
            found = self.found.setdefault(name, Importance())
            found.rows += len(rows)
            found.loss += loss.sum()
            found.rise += rise.sum()
            found.rise_squared += rise @ rise
            found.users += len(own) > 1
            found.users_varying += bool(varies[mask].any())


def _groups(dataset: OwnDataset) -> dict[str, np.ndarray]:
    """For each original column, which inputs stem from it."""
    groups: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(dataset.schema.input_shape, bool))
    start = 0
    for column in dataset.schema.columns:
        groups[column.name][start : start + column.width] = True
        start += column.width
    return dict(groups)
