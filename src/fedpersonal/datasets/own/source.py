"""Someone's rows as they were read, before anything has been learned from them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import ClassVar

import numpy as np

from fedpersonal.datasets.own import limits
from fedpersonal.datasets.own.cells import factorize
from fedpersonal.datasets.own.codebook import Codebook
from fedpersonal.datasets.own.files import Places
from fedpersonal.errors import BadInputError

Encoder = Callable[[np.ndarray], np.ndarray]


class Source(ABC):
    """`owner` and `label` give each row's place in `users` and `label_names`.

    A label of "" is missing. Rows are split by `time` if there is one, unless the files
    themselves say which `is_test`.
    """

    kind: ClassVar[str]
    time: np.ndarray | None = None
    is_test: np.ndarray | None = None
    # False for a table that lacks its column of users.
    names_users = True
    # The files beside the data that are of another kind.
    skipped: Sequence[Path] = ()

    def __init__(self, places: Places, users: np.ndarray, labels: np.ndarray) -> None:
        self.places = places
        self.users, self.owner = factorize(users)
        self.label_names, self.label = factorize(labels)

    def __len__(self) -> int:
        return len(self.owner)

    @property
    def labelled(self) -> np.ndarray:
        found: np.ndarray = np.array([bool(name) for name in self.label_names])[self.label]
        return found

    def rows_by_user(self, rows: np.ndarray) -> list[np.ndarray]:
        """Each user's share of `rows`, in their order."""
        owners = self.owner[rows]
        ends = np.bincount(owners, minlength=len(self.users)).cumsum()
        return np.split(rows[owners.argsort(kind="stable")], ends[:-1])

    @abstractmethod
    def codebook(self, train: np.ndarray, named: np.ndarray) -> Codebook:
        """Learned from the `train` rows. The labels are those of the `named` rows."""

    @abstractmethod
    def encoder(self, codebook: Codebook) -> Encoder:
        """From rows' numbers to a network's inputs."""

    def unknown_values(self, codebook: Codebook) -> dict[str, np.ndarray]:
        """By column, which rows have a category that the codebook lacks."""
        return {}

    def targets(self, codebook: Codebook) -> np.ndarray:
        found: np.ndarray = codebook.numbers_of(self.label_names)[self.label]
        return found

    def classes(self, rows: np.ndarray) -> list[str]:
        names = [self.label_names[code] for code in np.unique(self.label[rows])]
        remedy = "check --label, or give --set dataset.task=regression for a quantity"
        limits.check(len(names), limits.CLASSES, "the number of classes", remedy)
        if len(names) < 2:
            raise BadInputError(
                f"{self.places.files[0]}: every training row has the label {names[0]!r}, "
                "so there is nothing to learn"
            )
        return names
