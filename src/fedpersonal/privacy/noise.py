"""The randomness on which privacy rests: from the system's secure source, or from a seed."""

import math
import os

import numpy as np
import torch
from torch import Tensor

from fedpersonal.core.tensors import Tensors


class Noise:
    def __init__(self, seed: int | None = None) -> None:
        self._bytes = os.urandom if seed is None else np.random.default_rng(seed).bytes

    def uniform(self, count: int) -> Tensor:
        """Doubles strictly between 0 and 1."""
        bits = np.frombuffer(self._bytes(8 * count), np.uint64) >> np.uint64(12)
        return torch.from_numpy((bits + 0.5) / 2**52)

    def sample(self, count: int, rate: float) -> Tensor:
        """Poisson sampling: each of the positions up to `count`, with the chance `rate`."""
        return (self.uniform(count) < rate).nonzero()[:, 0]

    def seed(self) -> int:
        return int.from_bytes(self._bytes(7))

    def added(self, tensors: Tensors, deviation: float) -> Tensors:
        """With Gaussian noise on each value. It is added in double precision, so rounding to
        single drops the low bits from which Mironov (2012) tells a value from its neighbour."""
        names = sorted(tensors)
        sizes = [tensors[name].numel() for name in names]
        normal = self.uniform(sum(sizes)).mul_(2).sub_(1).erfinv_().mul_(math.sqrt(2) * deviation)
        noise = dict(zip(names, normal.split(sizes), strict=True))
        return {
            name: (tensor.cpu() + noise[name].view(tensor.shape)).to(tensor)
            for name, tensor in tensors.items()
        }
