"""Sums in which each unit, a user or a row, has a part of length at most 1."""

from collections.abc import Iterable, Sequence
from typing import Protocol

import torch
from torch import Tensor

from fedpersonal.core.tensors import Tensors

# Some units' vectors, cut into blocks with the axes unit and value. A block may be sparse.
Blocks = Sequence[Tensor]
# Of a request, the length of the sum; and of its result, the sum.
SIZE, SUM = "privacy/size", "sum"


class PrivateSums(Protocol):
    """Each value of a sum has noise of the size `deviation`."""

    deviation: float

    def next(self, shared: Tensors, size: int) -> Tensor:
        """One more noisy sum, of so many values."""


def squared_lengths(blocks: Blocks) -> Tensor:
    total = torch.zeros(len(blocks[0]), dtype=torch.float64)
    for block in blocks:
        if block.is_sparse:
            whole = block.coalesce()
            total.index_add_(0, whole.indices()[0], whole.values().double().square())
        else:
            total += block.double().square().sum(1)
    return total


def clipped_sum(parts: Iterable[Blocks], size: int) -> Tensor:
    """A unit whose vector is not finite counts for nothing, since an error would tell of it."""
    total = torch.zeros(size, dtype=torch.float64)
    for part in parts:
        blocks = [block.coalesce() if block.is_sparse else block for block in part]
        factors = squared_lengths(blocks).clamp(min=1).rsqrt().nan_to_num(0)
        for block, own in zip(blocks, total.split([b.shape[1] for b in blocks]), strict=True):
            if block.is_sparse:
                units, places = block.indices()
                own.index_add_(0, places, block.values().nan_to_num().double() * factors[units])
            else:
                own += factors @ block.nan_to_num().double()
    return total
