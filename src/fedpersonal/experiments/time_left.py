"""An estimate of the time that some work will still take."""

import time
from collections import defaultdict
from collections.abc import Hashable, Mapping
from datetime import timedelta

_ROUNDING = 1e-6


class TimeLeft:
    """Each kind of work goes at its own measured pace.

    One method can be a thousand times as slow as another, so a kind that has not been timed yet is
    not guessed at, and the estimate is then called a lower bound.
    """

    def __init__(self, planned: Mapping[Hashable, float]) -> None:
        self._left, self._lap = dict(planned), time.monotonic()
        self._seconds = defaultdict[Hashable, float](float)
        self._timed = defaultdict[Hashable, float](float)

    def advance(self, kind: Hashable, work: float, timed: bool = True) -> None:
        """If `timed`, this work is what took the time since the last call."""
        started, self._lap = self._lap, time.monotonic()
        if work:
            self._left[kind] -= work
        if work and timed:
            self._seconds[kind] += self._lap - started
            self._timed[kind] += work

    def __str__(self) -> str:
        left = {kind: work for kind, work in self._left.items() if work > _ROUNDING}
        known = left.keys() & self._timed.keys()
        seconds = round(sum(left[k] * self._seconds[k] / self._timed[k] for k in known))
        if len(known) < len(left):
            return f"at least {timedelta(seconds=seconds)} left" if seconds else ""
        return f"{timedelta(seconds=seconds)} left"
