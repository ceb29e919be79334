"""Random numbers for many users at once, of which each user's depend on its own key alone."""

import numpy as np

# SplitMix64 (Steele, Lea and Flood 2014), whose n-th number needs none of those before it.
_STEP = np.uint64(0x9E3779B97F4A7C15)
_MIXING = (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)


def split_mix(seeds: np.ndarray | int, positions: np.ndarray) -> np.ndarray:
    values = np.asarray(seeds, np.uint64) + (positions.astype(np.uint64) + np.uint64(1)) * _STEP
    for shift, factor in _MIXING:
        values = (values ^ (values >> np.uint64(shift))) * np.uint64(factor)
    mixed: np.ndarray = values ^ (values >> np.uint64(31))
    return mixed


class Streams:
    """The draws of NumPy's Generator that partitions use. Each has a row for each user.

    A Generator for each user would cost more than training a small network on its rows.
    """

    def __init__(self, keys: np.ndarray) -> None:
        self._keys, self._used = keys[:, None], 0

    def _next(self, count: int) -> np.ndarray:
        self._used += count
        return split_mix(self._keys, np.arange(self._used - count, self._used))

    def random(self, shape: tuple[int, ...]) -> np.ndarray:
        return np.asarray((self._next(shape[1]) >> np.uint64(11)) * 2.0**-53)

    def integers(self, low: int, high: int, shape: tuple[int, int], endpoint: bool) -> np.ndarray:
        return low + np.asarray(self.random(shape) * (high - low + endpoint), np.int64)

    def permuted(self, rows: np.ndarray, axis: int) -> np.ndarray:
        return np.take_along_axis(rows, self.random(rows.shape).argsort(axis), axis)

    def multinomial(self, draws: int, shares: np.ndarray) -> np.ndarray:
        chances = self.random((len(shares), draws))
        below = (chances[:, :, None] < shares.cumsum(1)[:, None, :-1]).sum(1)
        return np.asarray(np.diff(below, prepend=0, append=draws))

    def dirichlet(self, alphas: np.ndarray, users: int) -> np.ndarray:
        return np.array([np.random.default_rng(key).dirichlet(alphas) for key in self._next(1)])


Random = np.random.Generator | Streams
