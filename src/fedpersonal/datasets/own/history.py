"""Users' labels with their times. A fit stores them, so that later rows can have lags."""

import json
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
import pandas as pd
import torch

from fedpersonal.storage import load_tensors, save_tensors


@dataclass(frozen=True)
class History:
    """`owner` is each row's place in `users`. A `label` is a class's number, or standardized."""

    users: list[str]
    owner: np.ndarray
    time: np.ndarray
    label: np.ndarray

    @classmethod
    def read(cls, path: Path, remedy: str) -> Self:
        arrays = {name: tensor.numpy() for name, tensor in load_tensors(path, remedy)[0].items()}
        return cls(json.loads(arrays.pop("users").tobytes()), **arrays)

    def write(self, path: Path) -> None:
        # As a tensor, the names are under the file's checksum too.
        users = np.frombuffer(json.dumps(self.users).encode(), np.uint8)
        arrays = {"users": users, "owner": self.owner, "time": self.time, "label": self.label}
        save_tensors(path, {name: torch.tensor(own) for name, own in arrays.items()}, {})

    def take(self, rows: np.ndarray) -> "History":
        return History(self.users, self.owner[rows], self.time[rows], self.label[rows])

    def of_users(self, users: Collection[str]) -> "History":
        """Their rows alone, with `users` in the given order."""
        owner = pd.Index(list(users)).get_indexer(pd.Index(self.users))[self.owner]
        return History(list(users), owner.astype(np.int32), self.time, self.label).take(owner >= 0)

    def is_in(self, other: "History") -> np.ndarray:
        """Which rows `other` has too. Of three equal rows, only two are if it has two."""
        ours, theirs = self._numbered(), other.of_users(self.users)._numbered()
        found = ours.merge(theirs, how="left", indicator=True)["_merge"]
        return np.asarray(found == "both")

    def _numbered(self) -> pd.DataFrame:
        rows = pd.DataFrame({"owner": self.owner, "time": self.time, "label": self.label})
        return rows.assign(copy=rows.groupby(list(rows), sort=False).cumcount())

    def joined(self, other: "History") -> "History":
        """This one's rows, and then all of the other's."""
        users = list(dict.fromkeys(self.users + other.users))
        owner = np.append(self.owner, other.of_users(users).owner)
        time, label = np.append(self.time, other.time), np.append(self.label, other.label)
        return History(users, owner, time, label)
