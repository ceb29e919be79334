"""Labelled rows, and the ways to draw batches from them."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Examples:
    inputs: Tensor
    targets: Tensor

    def __len__(self) -> int:
        return len(self.targets)

    def __getitem__(self, rows: slice | Tensor) -> "Examples":
        return Examples(self.inputs[rows], self.targets[rows])

    def to(self, device: torch.device) -> "Examples":
        return Examples(self.inputs.to(device), self.targets.to(device))

    def batches(self, size: int, generator: torch.Generator) -> Iterator["Examples"]:
        """One shuffled epoch."""
        if len(self) <= size:
            yield self
            return
        for rows in torch.randperm(len(self), generator=generator).split(size):
            yield self[rows]

    def sample(self, size: int, generator: torch.Generator) -> "Examples":
        """One batch, without replacement."""
        return next(self.batches(size, generator))


@dataclass(frozen=True)
class TrainRows:
    """All that a user may learn from. The first `support_size` rows are its support set."""

    all: Examples
    support_size: int

    @property
    def support(self) -> Examples:
        return self.all[: self.support_size]

    @property
    def query(self) -> Examples:
        return self.all[self.support_size :]

    def to(self, device: torch.device) -> "TrainRows":
        return TrainRows(self.all.to(device), self.support_size)
