"""How every rival is tuned on the validation rows, and then learns from them too."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import numpy as np

from comparison.features import Features
from comparison.problem import Problem

Choice = dict[str, Any]
MANY_ROWS = 20_000
# Smaller gains are the noise of the validation rows, and lead to penalties at a range's end.
LEAST_GAIN = 0.0005


class Range(NamedTuple):
    values: list[Any]
    start: Any


class Rival(ABC):
    def __init__(self, problem: Problem) -> None:
        self.problem = problem

    @property
    def is_slow(self) -> bool:
        """Whether a trial takes seconds, so that there must be fewer."""
        return len(self.problem.rows) >= MANY_ROWS or bool(self.problem.table.texts)

    @property
    @abstractmethod
    def trials(self) -> int:
        """At most this many choices are tried."""

    @abstractmethod
    def ranges(self) -> dict[str, Range]:
        """The settings to tune, the weightiest first."""

    @abstractmethod
    def learn(
        self, features: Features, y: np.ndarray, asked: np.ndarray, choice: Choice
    ) -> tuple[np.ndarray, Choice]:
        """Predictions of the rows `asked`, and the choice with what it left open, such as the
        number of trees. That is found from the labels of `asked`, so only while tuning."""

    def run(self) -> tuple[np.ndarray, Choice]:
        """Predictions of the test rows, and the settings that gave them."""
        problem, choice = self.problem, self._tune()
        features = Features(problem, np.union1d(problem.train, problem.validation))
        return self._predict(features, problem.test, choice)

    def _tune(self) -> Choice:
        """Steps along one range after another while the loss falls, until no step helps."""
        problem, ranges = self.problem, self.ranges()
        if problem.table.time:  # trees cannot follow a trend, but they can follow its steps
            ranges = {"from_last": Range([False, True], False), **ranges}
        features = Features(problem, problem.train)
        tried: dict[tuple[int, ...], tuple[float, Choice]] = {}

        def loss(places: tuple[int, ...]) -> float:
            if places not in tried and len(tried) < self.trials:
                choice = {
                    key: ranges[key].values[at] for key, at in zip(ranges, places, strict=True)
                }
                predicted, choice = self._predict(features, problem.validation, choice)
                tried[places] = problem.loss(problem.validation, predicted), choice
            return tried[places][0] if places in tried else np.inf

        best, before = tuple(each.values.index(each.start) for each in ranges.values()), None
        loss(best)
        while best != before:
            before = best
            for axis, each in enumerate(ranges.values()):
                for step in (1, -1):
                    while 0 <= best[axis] + step < len(each.values):
                        beside = (*best[:axis], best[axis] + step, *best[axis + 1 :])
                        if not loss(beside) < (1 - LEAST_GAIN) * loss(best):
                            break
                        best = beside
        return tried[best][1]

    def _predict(
        self, features: Features, asked: np.ndarray, choice: Choice
    ) -> tuple[np.ndarray, Choice]:
        y = self.problem.y
        if self.problem.classes:
            return self.learn(features, y, asked, choice)
        base = features.last if choice.get("from_last") else np.zeros(len(y))
        known = (y - base)[features.learned]
        center, scale = known.mean(), known.std()
        predicted, choice = self.learn(features, (y - base - center) / scale, asked, choice)
        return predicted * scale + center + base[asked], choice
