"""The one data model: users with a role, and their rows split by what they may be used for."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedpersonal.core.examples import Examples, TrainRows
from fedpersonal.core.inputs import blank_row
from fedpersonal.core.seeding import derive_seed
from fedpersonal.schema import NOBODY, NumberedUsers, Role, Schema, UserInfo


@dataclass(frozen=True)
class User:
    """`held_out` are a validation user's validation rows, and any other user's test rows.

    A training user may have `validation` rows of its own, on which nobody trains.
    """

    train: TrainRows
    held_out: Examples
    validation: Examples | None = None

    def to(self, device: torch.device) -> "User":
        validation = None if self.validation is None else self.validation.to(device)
        return User(self.train.to(device), self.held_out.to(device), validation)

    def with_validation_rows_to_train(self) -> "User":
        if self.validation is None:
            return self
        rows = Examples.joined([self.train.all, self.validation])
        return User(TrainRows(rows, self.train.support_size), self.held_out)


class UserList(Sequence[UserInfo]):
    """The `numbered` users, and then those who are `listed`."""

    def __init__(self, numbered: NumberedUsers, listed: Sequence[UserInfo]) -> None:
        self.numbered, self.listed = numbered, listed

    @classmethod
    def of(cls, users: Sequence[UserInfo]) -> "UserList":
        return users if isinstance(users, UserList) else cls(NOBODY, users)

    def __len__(self) -> int:
        return len(self.numbered) + len(self.listed)

    def __getitem__(self, at: Any) -> Any:
        numbered = self.numbered
        if isinstance(at := range(len(self))[at], range):
            return [self[each] for each in at]
        return (
            numbered.info(numbered[at]) if at < len(numbered) else self.listed[at - len(numbered)]
        )

    @cached_property
    def _positions(self) -> dict[str, int]:
        return {user.id: at for at, user in enumerate(self.listed, len(self.numbered))}

    def position(self, user: str) -> int:
        number = None if user in self._positions else self.numbered.number(user)
        return self._positions[user] if number is None else number

    @property
    def training_ids(self) -> Sequence[str]:
        return self.numbered or [user.id for user in self.listed if user.role is Role.TRAINING]


class FederatedDataset(ABC):
    """All users of a data set. Rows are made when asked for, so many users cost little.

    A run is resumed only on data with the same `data_hash`.
    """

    schema: Schema
    users: Sequence[UserInfo]

    @abstractmethod
    def load(self, index: int) -> User:
        """The rows of `users[index]`."""

    def prefetch(self, indices: Iterable[int]) -> None:  # noqa: B027
        """These users will be loaded next, in case that is quicker to prepare for all at once."""

    @cached_property
    def data_hash(self) -> str:
        return ""

    @cached_property
    def codebook(self) -> dict[str, Any]:
        """As JSON, what the numbers in the rows stand for."""
        return {}

    def example(self) -> Tensor:
        """One row's inputs, on which to try a network."""
        for user in map(self.load, range(len(self.users))):
            for rows in filter(None, (user.train.all, user.validation, user.held_out)):
                return rows.inputs[:1]
        return blank_row(self.schema)


def random_for(seed: int, purpose: str, *keys: int | str) -> np.random.Generator:
    return np.random.default_rng(derive_seed(seed, purpose, *keys))


def choose_exclusive(users: int, zeta: float | None, random: np.random.Generator) -> np.ndarray:
    """Mark round((1 - zeta) * users) users as mutually exclusive.

    The paper's Definition 2.2, not its Algorithm 1, whose first line has it backwards.
    """
    return random.permutation(users) < (0 if zeta is None else round((1 - zeta) * users))


def support_size(rows: int, support: float) -> int:
    """The share of the rows, but at least one on each side."""
    return min(max(round(support * rows), 1), rows - 1)
