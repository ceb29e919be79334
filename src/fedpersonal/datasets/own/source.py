"""Someone's rows as they were read, before anything has been learned from them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import ClassVar, Literal

import numpy as np
import pandas as pd
from pydantic import BaseModel

from fedpersonal.config.own import OwnSettings
from fedpersonal.datasets.own import limits
from fedpersonal.datasets.own.codebook import Codebook
from fedpersonal.datasets.own.files import Places
from fedpersonal.datasets.own.history import History
from fedpersonal.datasets.own.values import Values, factorize
from fedpersonal.errors import BadInputError

Encoder = Callable[[np.ndarray], np.ndarray]


class Header(BaseModel):
    """The form of some data, which no user's or row's presence changes.

    Of tokens and images, the `label` is the key under which they are declared.
    """

    kind: Literal["table", "images", "tokens"]
    label: str
    inputs: list[str] = []
    time: str | None = None
    times_are_dates: bool = False
    shape: tuple[int, ...] = ()


class Source(ABC):
    """`owner` and `label` give each row's place in `users` and `label_names`.

    A label of "" is missing. Rows are split by `time` if there is one, unless the files
    themselves say which `is_test`. Rows of one of the `groups` stay together. In data for a
    finished fit, a missing time is NaN, and `history` has the labels that the fit stored.
    """

    kind: ClassVar[str]
    time: np.ndarray | None = None
    groups: Values | None = None
    history: History | None = None
    is_test: np.ndarray | None = None
    # False for a table that lacks its column of users.
    names_users = True
    # A site's name, if nothing else names its users.
    only_user: str | None = None
    # The files beside the data that are of another kind.
    skipped: Sequence[Path] = ()
    # How the files were read, where that was a guess.
    notes: Sequence[str] = ()
    data_hash = ""

    def __init__(self, places: Places, users: Iterable[str], labels: Iterable[str]) -> None:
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

    def label_counts(self, rows: np.ndarray) -> pd.Series:
        counts = np.bincount(self.label[rows], minlength=len(self.label_names))
        return pd.Series(counts, self.label_names)[counts > 0]

    @property
    def header(self) -> Header:
        raise NotImplementedError

    def row_keys(self) -> np.ndarray:
        """A hash of each row that depends on no other row."""
        raise BadInputError(
            "privacy.unit: a token is also the input of those after it, so no single one can be "
            "protected; set privacy.unit=user"
        )

    def adopt(self, agreed: Codebook) -> Codebook:
        """This site's copy of the codebook that all sites code their rows by."""
        return agreed.model_copy(update={"only_user": self.only_user})

    @abstractmethod
    def codebook(self, train: np.ndarray, named: np.ndarray) -> tuple[Codebook, list[str]]:
        """Learned from the `train` rows, with notes. The labels are those of the `named` rows."""

    @abstractmethod
    def encoder(self, codebook: Codebook) -> Encoder:
        """From rows' numbers to a network's inputs."""

    def row_notes(self, codebook: Codebook) -> dict[str, np.ndarray]:
        """For each way in which a row can be unlike those of the fit, which rows are."""
        return {}

    def targets(self, codebook: Codebook) -> np.ndarray:
        found: np.ndarray = codebook.numbers_of(self.label_names)[self.label]
        return found


def only_user(settings: OwnSettings, fitted: Codebook | None) -> str | None:
    """A site is one user, unless a column or a folder's files name several."""
    if settings.user or settings.partitioner:
        return None
    if fitted:
        return fitted.only_user
    return None if Path(settings.path).is_dir() else settings.site


def check_classes(names: list[str], file: object) -> None:
    remedy = "check --label, or give --set dataset.task=regression for a quantity"
    limits.check(len(names), limits.MAX_CLASSES, "the number of classes", remedy)
    if len(names) < 2:
        raise BadInputError(
            f"{file}: every training row has the label {names[0]!r}, so there is nothing to learn"
        )
