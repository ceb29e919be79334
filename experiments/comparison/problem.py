"""A table as `fit` splits it, and how predictions of its rows are scored."""

import hashlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.metrics import roc_auc_score

from comparison.catalog import Table
from fedpersonal.config.own import OwnSettings
from fedpersonal.datasets.own import load

# `predict` rounds to six places, so no contender is charged for less.
LEAST_PROBABILITY = 1e-6


@dataclass(frozen=True, eq=False)
class Problem:
    """`y` holds quantities, or places in `classes`. Predictions have a column for each class."""

    table: Table
    seed: int
    rows: pd.DataFrame
    y: np.ndarray
    classes: list[str]
    ordered: bool
    train: np.ndarray
    validation: np.ndarray
    test: np.ndarray

    @property
    def users(self) -> np.ndarray:
        return pd.factorize(self.rows[self.table.user])[0]

    @property
    def fingerprint(self) -> str:
        digest = hashlib.sha256(repr([self.classes, self.table.arguments]).encode())
        cells = pd.util.hash_pandas_object(self.rows).to_numpy()
        for part in (cells, self.train, self.validation, self.test):
            digest.update(part.tobytes() + b"|")
        return digest.hexdigest()[:16]

    def weights(self, at: np.ndarray) -> np.ndarray:
        """Those that make a mean over the rows `at` a mean over their users."""
        users = self.users[at]
        return 1 / np.bincount(users)[users]

    def loss(self, at: np.ndarray, predicted: np.ndarray) -> float:
        if self.classes:
            given = predicted[np.arange(len(at)), self.y[at]]
            losses = -np.log(np.maximum(given, LEAST_PROBABILITY))
        else:
            losses = (predicted - self.y[at]) ** 2
        return float(np.average(losses, weights=self.weights(at)))

    def scores(self, predicted: np.ndarray) -> dict[str, float]:
        """Of the test rows. A user with one class has no AUC."""
        y, users = self.y[self.test], self.users[self.test]
        found = {"loss": self.loss(self.test, predicted)}
        if self.classes:
            right = predicted.argmax(1) == y
            found["accuracy"] = float(np.average(right, weights=self.weights(self.test)))
        if len(self.classes) == 2:
            each = [users == user for user in np.unique(users)]
            aucs = [roc_auc_score(y[own], predicted[own, 1]) for own in each if np.ptp(y[own])]
            found["pooled AUC"] = float(roc_auc_score(y, predicted[:, 1]))
            found["AUC"] = float(np.mean(aucs))
        return found


def pose(table: Table, seed: int, file: Path) -> Problem:
    """Writes the table to `file`, and takes the split and the task from fedpersonal's reading."""
    rows = table.rows(seed)
    rows.to_csv(file, index=False)
    changes = {key.removeprefix("dataset."): value for key, value in table.settings.items()}
    data = load(OwnSettings(path=str(file), **table.arguments, **changes), seed)
    classes, splits = data.book.labels, data.splits.values()
    y = np.asarray(data.targets) if classes else rows[table.label].to_numpy(float)
    if len(y) != len(rows) or (classes and y.min() < 0):
        raise ValueError(f"{file.name} has rows that were not read, or a class in test rows alone")
    parts = (
        np.sort(np.concatenate([getattr(own, part) for own in splits])).astype(np.int64)
        for part in ("train", "validation", "held_out")
    )
    return Problem(table, seed, rows, y, classes, data.book.ordered, *parts)
