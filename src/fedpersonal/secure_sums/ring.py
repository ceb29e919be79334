"""Real numbers in fixed point, as integers modulo 2**64 or 2**128, where a mask hides them."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

# A row for each 64 bits, the lowest first, and a column for each number.
Vector = NDArray[np.uint64]
Reals = NDArray[np.float64]

_WORD = 2.0**64


@dataclass(frozen=True)
class Ring:
    words: int
    fraction_bits: int

    @property
    def step(self) -> float:
        return 2.0**-self.fraction_bits

    def limit(self, nodes: int) -> float:
        """So many nodes may each add two numbers of less than this size: its own, and noise."""
        return 2.0 ** (64 * self.words - 2 - (nodes - 1).bit_length()) * self.step

    def encode(self, values: Reals, nodes: int) -> Vector:
        """To the nearest step. The error names no value, since the server will read it."""
        limit = self.limit(nodes)
        steps = np.rint(np.minimum(np.abs(values), limit) / self.step)
        if not (steps < limit / self.step).all():  # which a NaN fails too
            raise OverflowError(
                f"a value is outside ±{limit:.3g}, the range of a secure sum over {nodes} nodes"
            )
        words = [steps] if self.words == 1 else np.divmod(steps, _WORD)[::-1]
        sizes = np.stack(words).astype(np.uint64)
        return np.where(values < 0, negated(sizes), sizes)

    def decode(self, vector: Vector) -> Reals:
        negative = vector[-1].view(np.int64) < 0
        sizes = np.where(negative, negated(vector), vector).astype(np.float64)
        values: Reals = _WORD ** np.arange(self.words) @ sizes * self.step
        return np.where(negative, -values, values)


# For a round's updates, which are many numbers of about the size of weights.
NARROW = Ring(1, 28)
# For sums of any scale, such as counts beside squares and Hessians.
WIDE = Ring(2, 64)


def added(first: Vector, second: Vector) -> Vector:
    total = first + second
    if len(total) == 2:
        total[1] += total[0] < first[0]
    return total


def negated(vector: Vector) -> Vector:
    result = -vector
    if len(result) == 2:
        result[1] -= vector[0] != 0
    return result


def from_bytes(data: bytes, words: int) -> Vector:
    return np.frombuffer(data, "<u8").reshape(words, -1)


def to_bytes(vector: Vector) -> bytes:
    return vector.astype("<u8", copy=False).tobytes()
