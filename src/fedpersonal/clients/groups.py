"""Running a step over a request's users: one by one, or several at once as a stack."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import nn

from fedpersonal.core.examples import Examples, Randomness, TrainRows
from fedpersonal.core.learner import Learner
from fedpersonal.core.seeding import derive_seed, derive_seeds
from fedpersonal.core.stacking import Stacking
from fedpersonal.core.stacks import (
    StackedExamples,
    StackedLearner,
    StackedRows,
    stack_states,
)
from fedpersonal.core.tensors import Tensors
from fedpersonal.datasets.users import User

# Rows of users that are loaded together, so that a request for thousands stays small.
ROWS_AT_ONCE = 2**14


@dataclass(frozen=True)
class Group:
    """The users who take a step together. Here there is one, so tensors have no axis for users."""

    learner: Learner
    users: dict[str, User]

    @property
    def device(self) -> torch.device:
        return self.learner.network.example.device

    def train_rows(self) -> TrainRows:
        (user,) = self.users.values()
        return user.train.to(self.device)

    def held_out(self) -> Examples:
        (user,) = self.users.values()
        return user.held_out.to(self.device)

    def weights(self, shared: Tensors, states: Sequence[Tensors] = ()) -> Tensors:
        """`states` has each user's personal tensors, where users have any."""
        return shared | states[0] if states else shared

    def by_user(self, tensors: Tensors) -> Tensors:
        """With a first axis for users."""
        return {name: tensor.detach()[None] for name, tensor in tensors.items()}

    def generator(self, seed: int, purpose: str, *keys: int) -> Randomness:
        """Also seeds the global generator, from which a network's dropout draws."""
        (name,) = self.users
        seed_globally(derive_seed(seed, f"{purpose} dropout", *keys, name), self.device)
        return _generator(derive_seed(seed, purpose, *keys, name))


class Stack(Group):
    learner: StackedLearner

    def train_rows(self) -> TrainRows:
        return StackedRows.of([user.train for user in self.users.values()]).to(self.device)

    def held_out(self) -> Examples:
        return StackedExamples.of([user.held_out for user in self.users.values()]).to(self.device)

    def weights(self, shared: Tensors, states: Sequence[Tensors] = ()) -> Tensors:
        return self.learner.stacked(shared, len(self.users)) | stack_states(shared, states)

    def by_user(self, tensors: Tensors) -> Tensors:
        return {name: tensor.detach() for name, tensor in tensors.items()}

    def generator(self, seed: int, purpose: str, *keys: int) -> Randomness:
        def for_all(use: str) -> list[torch.Generator]:
            return list(map(_generator, derive_seeds(seed, use, keys, self.users)))

        if any(isinstance(layer, nn.Dropout) for layer in self.learner.network.layers):
            self.learner.generators[:] = for_all(f"{purpose} dropout")
        return for_all(purpose)


def for_each_user(
    users: Iterable[tuple[str, User]],
    step: Callable[[Group], None],
    learner: Learner,
    stacking: Stacking,
    on_error: Callable[[Group, Exception], None],
) -> None:
    """A stack that fails is taken apart, so that one user's fault costs the others nothing."""

    def succeeds(group: Group) -> bool:
        try:
            step(group)
        except Exception as error:
            on_error(group, error)
            return False
        return True

    stacked = StackedLearner(learner.network, learner.task)
    for loaded in _in_parts(users, ROWS_AT_ONCE if stacking.max_users > 1 else 0):
        for positions in stacking.groups([len(user.train.all) for _, user in loaded]):
            own = dict(loaded[at] for at in positions)
            if len(own) == 1 or not succeeds(Stack(stacked, own)):
                for name, user in own.items():
                    succeeds(Group(learner, {name: user}))


def _in_parts(users: Iterable[tuple[str, User]], size: int) -> Iterator[list[tuple[str, User]]]:
    part, rows = [], 0
    for name, user in users:
        part.append((name, user))
        if not size or (rows := rows + len(user.train.all) + len(user.held_out)) >= size:
            yield part
            part, rows = [], 0
    yield part


def seed_globally(seed: int, device: torch.device) -> None:
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.manual_seed(seed)


def _generator(seed: int) -> torch.Generator:
    return torch.Generator().manual_seed(seed)
