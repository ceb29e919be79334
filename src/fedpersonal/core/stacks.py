"""Many users as one tensor program: every tensor gains a first axis, with a place for each user.

No user's loss depends on another's weights, so the gradient of the sum is everyone's own. Hence
each update rule runs on a stack as it is written for one user. Users with fewer rows are padded;
a batch of nothing but padding has a zero gradient, and SGD stands still on it.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import cast

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from fedpersonal.core.examples import (
    Augmentation,
    Examples,
    Randomness,
    TrainRows,
    noise_like,
    send,
)
from fedpersonal.core.learner import F, Learner
from fedpersonal.core.network import Network
from fedpersonal.core.sequential import Dropout
from fedpersonal.core.tensors import Tensors
from fedpersonal.schema import Task


@dataclass(frozen=True)
class StackedExamples(Examples):
    """The first `sizes[user]` rows are real. `sizes` stays on the CPU."""

    sizes: Tensor

    @classmethod
    def of(cls, users: Sequence[Examples]) -> "StackedExamples":
        inputs, targets = [user.inputs for user in users], [user.targets for user in users]
        sizes = [each.shape[0] for each in targets]
        join = torch.stack if min(sizes) == max(sizes) else _padded
        return cls(join(inputs), join(targets), torch.tensor(sizes))

    def __len__(self) -> int:
        return self.targets.shape[1]

    def take(self, rows: Tensor, sizes: Tensor) -> "StackedExamples":
        starts = torch.arange(len(rows))[:, None] * len(self)
        places = send((starts + rows).flatten(), self.inputs.device)
        inputs, targets = (
            each.flatten(0, 1).index_select(0, places).unflatten(0, rows.shape)
            for each in (self.inputs, self.targets)
        )
        return StackedExamples(inputs, targets, sizes)

    def between(self, starts: Tensor, ends: Tensor) -> "StackedExamples":
        rows = starts[:, None] + torch.arange(int((ends - starts).max()))
        return self.take(rows.clamp(max=len(self) - 1), ends - starts)

    def batches(self, size: int, generator: Randomness) -> Iterator[Examples]:
        assert isinstance(generator, list)
        if len(self) <= size:
            yield self
            return
        orders = [
            torch.randperm(count, generator=own) if count > size else torch.arange(count)
            for count, own in zip(self.counts, generator, strict=True)
        ]
        order = torch.stack(orders) if self._is_full else _padded(orders)
        for step, rows in enumerate(order.split(size, dim=1)):
            yield self.take(rows, (self.sizes - step * size).clamp(0, size))

    def mean(self, values: Tensor) -> Tensor:
        if self._is_full:
            return values.flatten(1).mean(1)
        by_row = values.reshape(len(self.sizes), len(self), -1).mean(2)
        shares = self.real.to(values.dtype) / self.sizes[:, None].clamp(min=1)
        return (by_row * send(shares, values.device)).sum(1)

    @property
    def _is_full(self) -> bool:
        return min(self.counts) == len(self)

    @property
    def real(self) -> Tensor:
        return torch.arange(len(self)) < self.sizes[:, None]

    @property
    def present(self) -> float | Tensor:
        return 1.0 if min(self.counts) else send(self.sizes > 0, self.inputs.device).int()

    def noise(self, generator: Randomness) -> Tensor:
        return noise_like(self.inputs, generator, self.counts)

    def augmented(self, change: Augmentation, generator: Randomness) -> Examples:
        assert isinstance(generator, list)
        users = zip(self.by_user(), generator, strict=True)
        changed = [change(rows.inputs, own) for rows, own in users]
        return self.with_inputs(_padded(changed))

    @property
    def counts(self) -> list[int]:
        return self.sizes.tolist()

    def by_user(self) -> list[Examples]:
        users = zip(self.inputs, self.targets, self.counts, strict=True)
        return [Examples(inputs[:size], targets[:size]) for inputs, targets, size in users]


@dataclass(frozen=True)
class StackedRows(TrainRows):
    all: StackedExamples
    support_sizes: Tensor

    @classmethod
    def of(cls, users: Sequence[TrainRows]) -> "StackedRows":
        sizes = [user.support_size for user in users]
        return cls(StackedExamples.of([u.all for u in users]), max(sizes), torch.tensor(sizes))

    @property
    def support(self) -> Examples:
        return self.all.between(torch.zeros_like(self.support_sizes), self.support_sizes)

    @property
    def query(self) -> Examples:
        return self.all.between(self.support_sizes, self.all.sizes)


class StackedLearner(Learner):
    """`generators` are those of its users' dropout. The encoder and the head share that list."""

    row_axis = 1

    def __init__(self, network: Network, task: Task) -> None:
        super().__init__(network, task)
        self.generators: list[torch.Generator] = []

    def per_user(self, function: F) -> F:
        return cast(F, torch.vmap(function))

    def _dropout(self, rows: Examples | None) -> Dropout:
        def dropped(values: Tensor, share: float) -> Tensor:
            """Each user draws what torch's dropout would draw for it alone, on a CPU."""
            if rows is None:
                raise LookupError("dropout in a stack needs `learner.loss`")
            kept = values.new_zeros(values.shape)
            for own, count, generator in zip(kept, rows.counts, self.generators, strict=True):
                if count:
                    own[:count].bernoulli_(1 - share, generator=generator)
            return values * kept.div_(1 - share)

        return dropped

    def stacked(self, weights: Tensors, users: int) -> Tensors:
        """On a CPU, dense weights are laid out as their gradients will be, for a quicker step."""
        dense = [name for name in self.network.dense if name in weights and weights[name].is_cpu]
        by_columns = {name: weights[name].T.contiguous().T for name in dense}
        return stack_weights(weights | by_columns, users)


def _padded(parts: list[Tensor]) -> Tensor:
    return pad_sequence(parts, batch_first=True)


def stack_weights(weights: Tensors, users: int) -> Tensors:
    """Views, not copies: a user's own tensors come to be only as it steps."""
    return {name: tensor.expand(users, *tensor.shape) for name, tensor in weights.items()}


def stack_states(first: Tensors, states: Sequence[Tensors]) -> Tensors:
    """Users' personal tensors. One who has not trained yet has those of `first`."""
    names, each = sorted({name for own in states for name in own}), [first | own for own in states]
    if lacking := [name for name in names for own in each if name not in own]:
        raise LookupError(f"only some of the users have `{lacking[0]}`; give it in `init`")
    return {name: torch.stack([own[name] for own in each]) for name in names}
