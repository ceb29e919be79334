"""Dealing a pool of labelled rows to users."""

from dataclasses import dataclass

import numpy as np

from fedpersonal.config.datasets import ImageSettings
from fedpersonal.errors import BadInputError


def class_shares(
    settings: ImageSettings, users: int, classes: int, random: np.random.Generator
) -> np.ndarray:
    """For each user, the share of its rows that each class should have."""
    if settings.concentration is not None:
        return random.dirichlet(np.full(classes, settings.concentration), users)
    if settings.max_classes is None:
        return np.full((users, classes), 1 / classes)
    if settings.max_classes > classes:
        raise BadInputError(f"dataset.max_classes: {settings.name} has only {classes} classes")
    counts = random.integers(2, settings.max_classes, (users, 1), endpoint=True)
    ranks = random.permuted(np.tile(np.arange(classes), (users, 1)), axis=1)
    shares: np.ndarray = (ranks < counts) / counts
    return shares


def spread_evenly(shares: np.ndarray, rows: int, random: np.random.Generator) -> np.ndarray:
    """Whole numbers that sum to `rows`, each within one of its share. Chance breaks ties."""
    exact = shares * rows
    counts = np.floor(exact).astype(np.int32)
    claims = np.where(shares > 0, exact - counts + random.random(exact.shape) * 1e-9, -1)
    place = (-claims).argsort(-1).argsort(-1)
    spread: np.ndarray = counts + (place < rows - counts.sum(-1, keepdims=True))
    return spread


@dataclass(frozen=True)
class Deal:
    """Users take turns at one shuffled deck per class, which starts over when it runs out.

    So no user gets a row twice, and users share rows only where the pool is too small for all.
    """

    decks: list[np.ndarray]
    counts: np.ndarray
    starts: np.ndarray

    @classmethod
    def of(
        cls, pool: np.ndarray, labels: np.ndarray, counts: np.ndarray, random: np.random.Generator
    ) -> "Deal":
        decks = [
            random.permutation(pool[labels[pool] == label]) for label in range(counts.shape[1])
        ]
        return cls(decks, counts, counts.cumsum(0) - counts)

    def shortage(self) -> str | None:
        for label, deck in enumerate(self.decks):
            wanted = self.counts[:, label].max(initial=0)
            if wanted > len(deck):
                return f"needs {wanted} images of class {label}, and its pool has {len(deck)}"
        return None

    def rows(self, user: int) -> np.ndarray:
        counts, starts = self.counts[user], self.starts[user]
        return np.concatenate(
            [
                self.decks[label].take(starts[label] + np.arange(counts[label]), mode="wrap")
                for label in counts.nonzero()[0]
            ]
        )


def stratified_order(labels: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """An order that starts with one row of each class, and keeps the classes' shares after."""
    place = np.empty(len(labels))
    for label in np.unique(labels):
        (rows,) = np.nonzero(labels == label)
        place[rows] = random.permutation(len(rows)) / len(rows)
    return np.lexsort((random.random(len(labels)), place))
