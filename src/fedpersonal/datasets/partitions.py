"""Dealing a pool of labelled rows to users."""

import numpy as np

from fedpersonal.config.datasets import ImageSettings
from fedpersonal.datasets.streams import Random, Streams
from fedpersonal.errors import BadInputError


def class_shares(settings: ImageSettings, users: int, classes: int, random: Random) -> np.ndarray:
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


def spread_evenly(shares: np.ndarray, rows: int, random: Random) -> np.ndarray:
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
    """Deals as `deal` does, but each user cuts each deck at random instead of waiting its turn."""

    def __init__(
        self, pool: np.ndarray, labels: np.ndarray, classes: int, random: np.random.Generator
    ) -> None:
        self._decks, self._sizes = shuffled_decks(pool, labels, classes, random)

    def suffice(self, counts: np.ndarray) -> np.ndarray:
        return np.asarray((counts <= self._sizes).all(1))

    def deal(self, counts: np.ndarray, random: Streams) -> np.ndarray:
        cuts = (random.random(counts.shape) * self._sizes).astype(np.int64)
        return _take(self._decks, self._sizes, counts, cuts, random)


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
    return _take(decks, sizes, counts, counts.cumsum(0) - counts, random)


def _take(
    decks: np.ndarray, sizes: np.ndarray, counts: np.ndarray, firsts: np.ndarray, random: Random
) -> np.ndarray:
    """Each user takes its rows of a class from its own first place in that deck."""
    users, classes = counts.shape
    label = np.tile(np.arange(classes), users).repeat(counts.ravel()).reshape(users, -1)
    everyone = np.arange(users)[:, None]

    def of_label(table: np.ndarray) -> np.ndarray:
        found: np.ndarray = table[everyone, label]
        return found

    rank = np.arange(label.shape[1]) - of_label(counts.cumsum(1) - counts)
    turn = of_label(firsts) + rank
    rows = decks[(sizes.cumsum() - sizes)[label] + turn % sizes[label]]
    order = np.lexsort((random.random(label.shape), rank / of_label(counts)))
    dealt: np.ndarray = rows[everyone, order]
    return dealt


def stratified_order(labels: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """An order that starts with one row of each class, and keeps the classes' shares after."""
    place = np.empty(len(labels))
    for label in np.unique(labels):
        (rows,) = np.nonzero(labels == label)
        place[rows] = random.permutation(len(rows)) / len(rows)
    return np.lexsort((random.random(len(labels)), place))
