"""The one data model: users with a role, and their rows split by what they may be used for."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch

from fedpersonal.core.examples import Examples, TrainRows
from fedpersonal.core.seeding import derive_seed
from fedpersonal.schema import Schema, UserInfo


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


class FederatedDataset(Protocol):
    """All users of a data set. Rows are made when asked for, so many users cost little."""

    @property
    def schema(self) -> Schema: ...

    @property
    def data_hash(self) -> str: ...

    @property
    def users(self) -> Sequence[UserInfo]: ...

    @property
    def codebook(self) -> dict[str, Any]:
        """As JSON, what the numbers in the rows stand for."""

    def load(self, index: int) -> User: ...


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
