"""Users who are worked on at once: one alone, or several as a stack."""

from dataclasses import dataclass

import torch

from fedpersonal.clients.node import Node
from fedpersonal.core.examples import Examples, Randomness, TrainRows
from fedpersonal.core.learner import Learner, Tensors
from fedpersonal.core.seeding import derive_seed
from fedpersonal.core.stacks import StackedExamples, StackedRows, stack_weights
from fedpersonal.datasets.users import User


@dataclass(frozen=True)
class Group:
    """One user, whose tensors have no axis for users."""

    node: Node
    users: dict[str, User]

    @property
    def learner(self) -> Learner:
        return self.node.learner

    def train_rows(self) -> TrainRows:
        (user,) = self.users.values()
        return user.train.to(self.node.device)

    def held_out(self) -> Examples:
        (user,) = self.users.values()
        return user.held_out.to(self.node.device)

    def weights(self, shared: Tensors) -> Tensors:
        return self.learner.working_copy(shared)

    def by_user(self, tensors: Tensors) -> Tensors:
        """With a first axis for users."""
        return {name: tensor.detach()[None] for name, tensor in tensors.items()}

    def models(self, weights: Tensors) -> dict[str, Tensors]:
        """Each user's own `state_dict`."""
        stacked = self.by_user({name: weights[name] for name in self.node.learner.names})
        return {
            user: {name: each[at].clone() for name, each in stacked.items()}
            for at, user in enumerate(self.users)
        }

    def generator(self, seed: int, purpose: str, *keys: int) -> Randomness:
        """Also seeds the global generator, from which a network's dropout draws."""
        (name,) = self.users
        seed_globally(derive_seed(seed, f"{purpose} dropout", *keys, name), self.node.device)
        return _generator(seed, purpose, *keys, name)


class Stack(Group):
    @property
    def learner(self) -> Learner:
        assert self.node.stacking.learner is not None
        return self.node.stacking.learner

    def train_rows(self) -> TrainRows:
        return StackedRows.of([user.train for user in self.users.values()]).to(self.node.device)

    def held_out(self) -> Examples:
        rows = [user.held_out for user in self.users.values()]
        return StackedExamples.of(rows).to(self.node.device)

    def weights(self, shared: Tensors) -> Tensors:
        return self.learner.working_copy(stack_weights(shared, len(self.users)))

    def by_user(self, tensors: Tensors) -> Tensors:
        return {name: tensor.detach() for name, tensor in tensors.items()}

    def generator(self, seed: int, purpose: str, *keys: int) -> Randomness:
        return [_generator(seed, purpose, *keys, name) for name in self.users]


def form_groups(node: Node, users: dict[str, User]) -> list[Group]:
    names = list(users)
    return [
        (Stack if len(group) > 1 else Group)(node, {names[at]: users[names[at]] for at in group})
        for group in node.stacking.groups([len(user.train.all) for user in users.values()])
    ]


def seed_globally(seed: int, device: torch.device) -> None:
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.manual_seed(seed)


def _generator(seed: int, purpose: str, *keys: int | str) -> torch.Generator:
    return torch.Generator().manual_seed(derive_seed(seed, purpose, *keys))
