"""Simulated users over a set of labelled images."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
import torch

from fedpersonal.config.datasets import ImageSettings
from fedpersonal.core.examples import Examples, TrainRows
from fedpersonal.core.seeding import derive_seed
from fedpersonal.datasets.partitions import (
    Decks,
    ShortageError,
    class_shares,
    deal,
    spread_evenly,
    stratified_order,
)
from fedpersonal.datasets.streams import Random, Streams, split_mix
from fedpersonal.datasets.users import (
    FederatedDataset,
    User,
    UserList,
    choose_exclusive,
    random_for,
    support_size,
)
from fedpersonal.errors import BadInputError
from fedpersonal.schema import NOBODY, NumberedUsers, Role, Schema, Task, UserInfo

# A lazy user who would need more images of a class than there are is drawn again.
MAX_DRAWS = 200
DRAWN_AT_ONCE = 500


class Pixels(Protocol):
    """An array, or a view of files that acts as one."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    def __getitem__(self, images: np.ndarray, /) -> np.ndarray: ...


@dataclass(frozen=True)
class ImageSet:
    """Pixels are uint8, as (image, channel, row, column), from 0 to `white`."""

    pixels: Pixels
    labels: np.ndarray
    is_test: np.ndarray
    classes: int
    white: int
    mirror_keeps_label: bool
    validation_share: float
    data_hash: str


@dataclass(frozen=True)
class Augmentation:
    """One user's own camera: the same mild change to each of its images."""

    mirror: bool
    shift: np.ndarray
    gain: np.ndarray
    offset: float

    @classmethod
    def draw(cls, images: ImageSet, random: np.random.Generator) -> "Augmentation":
        _, channels, height, _ = images.pixels.shape
        reach = max(1, height // 16)
        return cls(
            mirror=images.mirror_keeps_label and random.random() < 0.5,
            shift=random.integers(-reach, reach, 2, endpoint=True),
            gain=random.uniform(0.85, 1.15, (channels, 1, 1)).astype(np.float32),
            offset=random.uniform(-0.1, 0.1),
        )

    def __call__(self, images: np.ndarray) -> np.ndarray:
        for axis, shift in zip((2, 3), self.shift, strict=True):
            images = images.take(np.arange(images.shape[axis]) - shift, axis, mode="clip")
        if self.mirror:
            images = images[..., ::-1]
        changed: np.ndarray = (images * self.gain + self.offset).clip(0, 1)
        return changed


class Share(NamedTuple):
    """One user's images and its names for the classes. Its train rows come first, support first."""

    rows: np.ndarray
    train: int
    validation: int
    support: int
    relabelling: np.ndarray | None


class ImageDataset(FederatedDataset):
    """Each role draws from a pool of its own. Test images are also the seen users' test rows.

    Who has which image is worked out for all users at once, so loading one is a look-up. With
    `lazy`, a training user is drawn anew, from a seed of its own, whenever it is loaded.
    """

    def __init__(self, images: ImageSet, settings: ImageSettings, seed: int) -> None:
        self._images, self._settings, self._seed = images, settings, seed
        self.schema = Schema(Task.CLASSIFICATION, images.pixels.shape[1:], images.classes)
        self.data_hash = images.data_hash
        self.codebook = {"labels": [str(label) for label in range(images.classes)]}
        (rows,) = np.nonzero(~images.is_test)
        rows = rows[stratified_order(images.labels[rows], random_for(seed, "pools"))]
        cut = round(images.validation_share * len(rows))
        self._pools = {
            Role.VALIDATION: rows[:cut],
            Role.TRAINING: rows[cut:],
            Role.UNSEEN: np.nonzero(images.is_test)[0],
        }
        listed: list[UserInfo] = []
        self._shares: list[Share] = []
        for role, count in settings.user_counts.items():
            if settings.lazy and role is Role.TRAINING:
                continue
            for number, share in enumerate(self._partition(role, count)):
                listed.append(UserInfo(f"{role}-{number:03}", role, share.train, share.validation))
                self._shares.append(share)
        self.users, self._numbered = listed, NOBODY
        self._drawn: dict[int, Share] = {}
        if settings.lazy:
            size = settings.examples_per_user
            support = support_size(size, settings.support)
            checks = self._validation_rows(max(support, settings.max_classes or 0))
            self._numbered = NumberedUsers(settings.training_users, size - checks, checks)
            self.users = UserList(self._numbered, listed)
            self._decks = [
                Decks(
                    self._pools[role],
                    images.labels,
                    images.classes,
                    random_for(seed, "decks", role),
                )
                for role in (Role.TRAINING, Role.UNSEEN)
            ]
            self.prefetch([0])  # so that settings that no user can meet are refused now

    def _validation_rows(self, support: int) -> int:
        size = self._settings.examples_per_user
        return min(round(self._settings.validation_share * size), size - support - 1)

    def prefetch(self, indices: Iterable[int]) -> None:
        waiting, self._drawn = [at for at in indices if at < self._numbered.size], {}
        for batch in range(0, len(waiting), DRAWN_AT_ONCE):
            self._drawn |= self._draw(waiting[batch : batch + DRAWN_AT_ONCE])

    def _draw(self, numbers: list[int], attempt: int = 0) -> dict[int, Share]:
        settings, users, (own, tests) = self._settings, len(numbers), self._decks
        if attempt == MAX_DRAWS:
            raise BadInputError(
                "dataset.examples_per_user: training users need more images of a class than its "
                "pool has; lower it, or `seen_test_examples`"
            )
        seed = derive_seed(self._seed, "lazy users", attempt)
        random, size = Streams(split_mix(seed, np.array(numbers))), settings.examples_per_user
        counts = self._class_counts(users, random)
        test_counts = spread_evenly(counts / size, settings.seen_test_examples, random)
        rows = np.hstack([own.deal(counts, random), tests.deal(test_counts, random)])
        supports = self._supports(counts).tolist()
        relabellings: list[np.ndarray | None] = [None] * users
        if settings.zeta is not None:
            each = zip(self._relabellings(counts, random), random.random((users, 1)), strict=True)
            relabellings = [names if chance >= settings.zeta else None for names, (chance,) in each]
        checks, fits = (
            self._numbered.validation_rows,
            own.suffice(counts) & tests.suffice(test_counts),
        )
        shares = {
            number: Share(dealt, size - checks, checks, support, names)
            for number, dealt, support, names in zip(
                numbers, rows, supports, relabellings, strict=True
            )
        }
        again = np.array(numbers)[~fits].tolist()
        return shares | self._draw(again, attempt + 1) if again else shares

    def _share(self, index: int) -> Share:
        index, numbered = range(len(self.users))[index], self._numbered.size
        if index >= numbered:
            return self._shares[index - numbered]
        return self._drawn.get(index) or self._draw([index])[index]

    def _supports(self, counts: np.ndarray) -> np.ndarray:
        settings = self._settings
        classes = np.count_nonzero(counts, axis=1) * settings.sc_non_iid
        supports: np.ndarray = classes.clip(
            support_size(settings.examples_per_user, settings.support)
        )
        return supports

    def _class_counts(self, users: int, random: Random) -> np.ndarray:
        settings = self._settings
        shares = class_shares(settings, users, self._images.classes, random)
        if settings.sc_non_iid:
            return spread_evenly(shares, settings.examples_per_user, random)
        return random.multinomial(settings.examples_per_user, shares)

    def _partition(self, role: Role, users: int) -> Iterator[Share]:
        settings, random = self._settings, random_for(self._seed, "partition", role)
        size = settings.examples_per_user
        counts = self._class_counts(users, random)
        supports = self._supports(counts)

        def dealt(pool: Role, counts: np.ndarray, key: str) -> np.ndarray:
            try:
                return deal(self._pools[pool], self._images.labels, counts, random)
            except ShortageError as error:
                cause = f"dataset.{key}: one of the {role} users {error}; lower it"
                raise BadInputError(cause) from None

        rows = dealt(role, counts, "examples_per_user")
        if role is Role.TRAINING:
            tests = spread_evenly(counts / size, settings.seen_test_examples, random)
            rows = np.hstack([rows, dealt(Role.UNSEEN, tests, "seen_test_examples")])
        exclusive = choose_exclusive(
            users, settings.zeta, random_for(self._seed, "exclusive", role)
        )
        relabellings = self._relabellings(counts, random_for(self._seed, "labels", role))
        for user, support in enumerate(supports.tolist()):
            train, checks = support, 0
            if role is Role.TRAINING:
                checks = self._validation_rows(support)
                train = size - checks
            relabelling = relabellings[user] if exclusive[user] else None
            yield Share(rows[user], train, checks, support, relabelling)

    def _relabellings(self, counts: np.ndarray, random: Random) -> np.ndarray:
        """The classes in a random order, which for `compact` puts a user's own first."""
        last = (counts == 0) & (self._settings.relabel == "compact")
        ranks: np.ndarray = (random.random(counts.shape) + last).argsort(1).argsort(1)
        return ranks.astype(np.int16)

    def rows(self, index: int) -> tuple[np.ndarray, int, np.ndarray]:
        """The images that a user trains on, how many of them are support, and those held out."""
        rows, train, checks, support, _ = self._share(index)
        return rows[:train], support, rows[train + checks :]

    def load(self, index: int) -> User:
        images, (rows, train, checks, support, relabelling) = self._images, self._share(index)
        pixels, labels = images.pixels[rows] * np.float32(1 / images.white), images.labels[rows]
        if relabelling is not None:
            labels = relabelling[labels]
            if self._settings.augment:
                camera = random_for(self._seed, "camera", self.users[index].id)
                pixels = Augmentation.draw(images, camera)(pixels)
        pixels, labels = (pixels - 0.5) * 4, labels.astype(np.int64)

        def part(start: int, end: int | None) -> Examples:
            return Examples(
                torch.from_numpy(pixels[start:end]), torch.from_numpy(labels[start:end])
            )

        validation = part(train, train + checks) if checks else None
        return User(TrainRows(part(0, train), support), part(train + checks, None), validation)
