"""A row's inputs from its user's labels at strictly earlier times.

Labels that share a time count as one step, their mean, so that the order of rows has no say.
"""

from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
import pandas as pd
from scipy.sparse import csr_array

from fedpersonal.datasets.own.codebook import Codebook
from fedpersonal.datasets.own.features import Feature
from fedpersonal.datasets.own.history import History

# A row sees the labels of its own part and of those before it.
TRAIN, VALIDATION, TEST = range(3)
# In the recent mean each step weighs so much of the next, and no more steps than these count.
DECAY, RECENT_STEPS = 0.75, 16


class Steps:
    """Of a history that is sorted by user, time and label. Step 0 stands for no history."""

    def __init__(self, history: History, book: Codebook) -> None:
        owner, time = np.append(-1, history.owner), np.append(0, history.time)
        label = np.append(np.float32(0), history.label)
        starts = _changes(owner) | _changes(time)
        first = starts.nonzero()[0]
        self.owner, self.time, sizes = owner[first], time[first], np.diff(first, append=len(owner))
        sums = np.add.reduceat(_coded(label, book), first, dtype=np.float64)
        sums[0] = 0
        self.values = (sums / sizes[:, None]).astype(np.float32)
        so_far = pd.DataFrame(np.column_stack([sizes, sums])).groupby(self.owner).cumsum().values
        self.means = (so_far[:, 1:] / so_far[:, :1]).astype(np.float32)
        self.label = self.values[:, 0] if book.target else _commonest(label, starts)
        # How many steps a user has, up to and including each.
        self.number = np.arange(len(first)) - self.owner.searchsorted(self.owner) + 1
        self.number[0] = 0
        self._times, ranks = np.unique(self.time, return_inverse=True)
        self._keys = self.owner.astype(np.int64) * len(self._times) + ranks

    def before(self, owner: np.ndarray, time: np.ndarray) -> np.ndarray:
        """Each one's last step. A time of NaN is after all others."""
        keys = owner.astype(np.int64) * len(self._times) + self._times.searchsorted(time)
        steps = self._keys.searchsorted(keys) - 1
        return np.where(self.owner[steps] == owner, steps, 0)

    def recent_means(self, steps: np.ndarray) -> np.ndarray:
        back = np.arange(RECENT_STEPS)
        weights = DECAY**back * (back < self.number[steps, None].clip(1))
        weights = (weights / weights.sum(1, keepdims=True)).astype(np.float32)
        places, ends = (steps[:, None] - back).clip(0), np.arange(len(steps) + 1) * RECENT_STEPS
        matrix = csr_array((weights.ravel(), places.ravel(), ends), (len(steps), len(self.values)))
        return np.asarray(matrix @ self.values)


def _changes(values: np.ndarray) -> np.ndarray:
    return np.append(True, values[1:] != values[:-1])


def _coded(labels: np.ndarray, book: Codebook) -> np.ndarray:
    """A quantity as it is. Classes one-hot, and two or ordered ones on a scale from -1 to 1."""
    if book.target:
        return labels[:, None]
    assert book.lags
    count = len(book.labels)
    coding = np.column_stack([np.eye(count)[:, book.lags.classes], np.linspace(-1, 1, count)])
    return np.asarray(coding[:, : book.lags.width].astype(np.float32)[labels.astype(np.int32)])


def _commonest(labels: np.ndarray, starts: np.ndarray) -> np.ndarray:
    runs = (starts | _changes(labels)).nonzero()[0]
    steps = starts.cumsum()[runs]
    longest_first = np.lexsort((-np.diff(runs, append=len(labels)), steps))
    return np.asarray(labels[runs[longest_first][_changes(steps)]])


@dataclass(frozen=True)
class Lags:
    """For rows with an `owner`, a `time` and a `part`. `known_in` is the part of each label."""

    book: Codebook
    history: History
    known_in: np.ndarray
    owner: np.ndarray
    time: np.ndarray
    part: np.ndarray
    _steps: dict[int, Steps] = field(default_factory=dict)

    @classmethod
    def of(cls, book: Codebook, rows: History, parts: np.ndarray, stored: History | None) -> Self:
        """Among `rows`, one whose time or label is NaN tells nothing to others."""
        tells = ~np.isnan(rows.time + rows.label)
        history, known_in = rows.take(tells), parts[tells]
        if stored:
            stored, new = stored.of_users(rows.users), ~history.is_in(stored)
            history = stored.joined(history.take(new))
            known_in = np.append(np.full(len(stored.time), TRAIN), known_in[new])
        order = np.lexsort((history.label, history.time, history.owner))
        return cls(book, history.take(order), known_in[order], rows.owner, rows.time, parts)

    @property
    def frozen(self) -> Self:
        """In which test rows see no test label."""
        return replace(self, part=self.part.clip(max=VALIDATION))

    @property
    def features(self) -> list[Feature]:
        assert self.book.lags
        ids = Feature(lambda rows: np.nan_to_num(self.last_labels(rows) + 1)[:, None], {}, True)
        return [Feature(self._inputs, {})] + [ids] * self.book.lags.names_last

    def last_labels(self, rows: np.ndarray) -> np.ndarray:
        """NaN where there is none. Of several at one time, the mean or the commonest."""
        labels = np.empty(len(rows), np.float32)
        for chosen, steps, last in self._last_steps(rows):
            labels[chosen] = np.where(last > 0, steps.label[last], np.nan)
        return labels

    def last_times(self, rows: np.ndarray) -> np.ndarray:
        times = np.empty(len(rows))
        for chosen, steps, last in self._last_steps(rows):
            times[chosen] = np.where(last > 0, steps.time[last], np.nan)
        return times

    def _inputs(self, rows: np.ndarray) -> np.ndarray:
        lags, time = self.book.lags, self.book.time
        assert lags and time
        inputs = np.empty((len(rows), lags.dense_width), np.float32)
        for chosen, steps, last in self._last_steps(rows):
            mean, number = steps.means[last], steps.number[last, None]
            earlier = (
                np.where(back < number, steps.values[(last - back).clip(0)], mean)
                for back in range(lags.count)
            )
            gaps = (self.time[rows[chosen]] - steps.time[last]) / time.gap
            gaps[(last == 0) | np.isnan(gaps)] = 1
            about = last == 0, np.log((1 + gaps) / 2)
            inputs[chosen] = np.column_stack([*earlier, mean, steps.recent_means(last), *about])
        return inputs

    def _last_steps(self, rows: np.ndarray) -> list[tuple[np.ndarray, Steps, np.ndarray]]:
        """For each part: which of the rows are in it, the steps that they see, and their last."""
        found = []
        for part in np.unique(self.part[rows]).tolist():
            if part not in self._steps:
                self._steps[part] = Steps(self.history.take(self.known_in <= part), self.book)
            chosen, steps = self.part[rows] == part, self._steps[part]
            last = steps.before(self.owner[rows[chosen]], self.time[rows[chosen]])
            found.append((chosen, steps, last))
        return found
