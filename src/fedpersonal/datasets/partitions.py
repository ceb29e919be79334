"""Dealing a pool of labelled rows to users."""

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


class ShortageError(ValueError):
    """A user wants more rows of a class than there are."""


def shuffled_decks(
    pool: np.ndarray, labels: np.ndarray, classes: int, random: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """The pool's rows, class after class, and how many each class has."""
    shuffled = random.permutation(pool)
    decks = shuffled[labels[shuffled].argsort(kind="stable")].astype(np.int32)
    return decks, np.bincount(labels[pool], minlength=classes)


class Decks:
    """Deals to one user alone, who cuts each deck at a random place instead of waiting its turn.

    There is a deck for each class of each of the `pools`, in their order.
    """

    def __init__(
        self, pools: list[np.ndarray], labels: np.ndarray, classes: int, random: np.random.Generator
    ) -> None:
        parts = zip(*(shuffled_decks(pool, labels, classes, random) for pool in pools), strict=True)
        self._rows, self.sizes = map(np.concatenate, parts)
        self._decks, self._starts = np.arange(len(self.sizes)), self.sizes.cumsum() - self.sizes
        self._pools = self._decks // classes

    def deal(self, counts: np.ndarray, random: np.random.Generator) -> np.ndarray:
        """So many rows of each deck. Those of a pool are together, and in the order of `deal`."""
        deck = self._decks.repeat(counts)
        rank = np.arange(len(deck)) - (counts.cumsum() - counts)[deck]
        chances = random.random(len(counts) + len(deck))
        cuts = (chances[: len(counts)] * self.sizes).astype(np.int64)
        rows: np.ndarray = self._rows[self._starts[deck] + (cuts[deck] + rank) % self.sizes[deck]]
        return rows[np.lexsort((chances[len(counts) :], rank / counts[deck], self._pools[deck]))]


def deal(
    pool: np.ndarray, labels: np.ndarray, counts: np.ndarray, random: np.random.Generator
) -> np.ndarray:
    """Each user's rows, given how many it has of each class. All users have as many in all.

    Users take turns at one shuffled deck per class, which starts over when it runs out. So no
    user gets a row twice, and users share rows only where the pool is too small for all. A
    user's rows start with one of each class, and keep the classes' shares after.
    """
    users, classes = counts.shape
    if not users:
        return np.empty((0, 0), np.int32)
    decks, sizes = shuffled_decks(pool, labels, classes, random)
    wanted = counts.max(0)
    for short in np.nonzero(wanted > sizes)[0]:
        raise ShortageError(
            f"needs {wanted[short]} images of class {short}, and its pool has {sizes[short]}"
        )
    label = np.tile(np.arange(classes), users).repeat(counts.ravel()).reshape(users, -1)

    def of_label(table: np.ndarray) -> np.ndarray:
        return np.take_along_axis(table, label, 1)

    rank = np.arange(label.shape[1]) - of_label(counts.cumsum(1) - counts)
    turn = of_label(counts.cumsum(0) - counts) + rank
    rows = decks[(sizes.cumsum() - sizes)[label] + turn % sizes[label]]
    order = np.lexsort((random.random(label.shape), rank / of_label(counts)))
    return np.take_along_axis(rows, order, 1)


def stratified_order(labels: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """An order that starts with one row of each class, and keeps the classes' shares after."""
    place = np.empty(len(labels))
    for label in np.unique(labels):
        (rows,) = np.nonzero(labels == label)
        place[rows] = random.permutation(len(rows)) / len(rows)
    return np.lexsort((random.random(len(labels)), place))
