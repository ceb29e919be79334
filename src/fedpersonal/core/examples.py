"""Labelled rows, and the ways to draw batches from them."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

# One user's generator, or one for each user of a stack.
Randomness = torch.Generator | list[torch.Generator]
Augmentation = Callable[[Tensor, torch.Generator], Tensor]


@dataclass(frozen=True)
class Examples:
    inputs: Tensor
    targets: Tensor

    @staticmethod
    def joined(parts: Sequence["Examples"]) -> "Examples":
        return Examples(torch.cat([p.inputs for p in parts]), torch.cat([p.targets for p in parts]))

    def __len__(self) -> int:
        return self.targets.shape[0]

    def __getitem__(self, rows: slice | Tensor) -> "Examples":
        if isinstance(rows, Tensor):
            rows = send(rows, self.inputs.device)
        return Examples(self.inputs[rows], self.targets[rows])

    def to(self, device: torch.device) -> Self:
        if self.inputs.device == device == self.targets.device:
            return self
        return replace(self, inputs=send(self.inputs, device), targets=send(self.targets, device))

    def clone(self) -> Self:
        return replace(self, inputs=self.inputs.clone(), targets=self.targets.clone())

    def with_inputs(self, inputs: Tensor) -> Self:
        """The same targets with other values for each row, such as its features."""
        return replace(self, inputs=inputs)

    def batches(self, size: int, generator: Randomness) -> Iterator["Examples"]:
        """One shuffled epoch."""
        assert isinstance(generator, torch.Generator)
        if len(self) <= size:
            yield self
            return
        for rows in torch.randperm(len(self), generator=generator).split(size):
            rows = send(rows, self.inputs.device)
            yield Examples(self.inputs.index_select(0, rows), self.targets.index_select(0, rows))

    def sample(self, size: int, generator: Randomness) -> "Examples":
        """One batch, without replacement."""
        return next(self.batches(size, generator))

    def mean(self, values: Tensor) -> Tensor:
        """Of values that have a first axis for these rows."""
        return values.mean()

    @property
    def real(self) -> Tensor:
        """On the CPU, whether each row is a user's own and no padding."""
        return torch.ones(len(self), dtype=torch.bool)

    @property
    def present(self) -> float | Tensor:
        """What this batch counts for in a mean over batches."""
        return 1.0

    def noise(self, generator: Randomness) -> Tensor:
        """Standard normal values, one for each input value."""
        return noise_like(self.inputs, generator)

    def augmented(self, change: Augmentation, generator: Randomness) -> "Examples":
        """With each user's inputs changed by draws from its own generator."""
        assert isinstance(generator, torch.Generator)
        return self.with_inputs(change(self.inputs, generator))

    @property
    def counts(self) -> list[int]:
        """How many rows each user has."""
        return [len(self)]

    def by_user(self) -> list["Examples"]:
        return [self]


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

    def to(self, device: torch.device) -> Self:
        return replace(self, all=self.all.to(device))

    def with_inputs(self, inputs: Tensor) -> Self:
        return replace(self, all=self.all.with_inputs(inputs))


def noise_like(like: Tensor, generator: Randomness, rows: list[int] | None = None) -> Tensor:
    """Drawn on the CPU, so that a seed means the same noise on every device.

    In a stack each user draws what it would draw alone, for its first `rows` if they are given.
    """
    noise = torch.zeros(like.shape, dtype=like.dtype)
    if isinstance(generator, torch.Generator):
        noise.normal_(generator=generator)
    else:
        for user, (part, own) in enumerate(zip(noise, generator, strict=True)):
            (part[: rows[user]] if rows else part).normal_(generator=own)
    return send(noise, like.device)


def send(tensor: Tensor, device: torch.device) -> Tensor:
    """To a GPU without waiting for the work that is queued there."""
    return tensor.to(device, non_blocking=device.type != "cpu")
