"""Simulated users over a set of labelled images."""

from dataclasses import dataclass

import numpy as np
import torch

from fedpersonal.config.datasets import ImageSettings
from fedpersonal.datasets.partitions import Deal, class_shares, spread_evenly, stratified_order
from fedpersonal.datasets.users import User, choose_exclusive, random_for, support_size
from fedpersonal.errors import BadInputError
from fedpersonal.learning.examples import Examples, TrainRows
from fedpersonal.schema import Role, Schema, Task, UserInfo


@dataclass(frozen=True)
class ImageSet:
    """Pixels are uint8, as (image, channel, row, column), from 0 to `white`."""

    pixels: np.ndarray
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


class ImagePopulation:
    """Each role draws from a pool of its own. Test images are also the seen users' test rows."""

    def __init__(self, images: ImageSet, settings: ImageSettings, seed: int) -> None:
        self._images, self._settings, self._seed = images, settings, seed
        self.schema = Schema(Task.CLASSIFICATION, images.pixels.shape[1:], images.classes)
        self.data_hash = images.data_hash
        self.users: list[UserInfo] = []
        self._first: dict[Role, int] = {}
        self._deals: dict[Role, Deal] = {}
        self._exclusive: dict[Role, np.ndarray] = {}
        pools = self._pools()
        for role, count in settings.user_counts.items():
            random = random_for(seed, "partition", role)
            self._first[role] = len(self.users)
            self.users += [UserInfo(f"{role}-{number:03}", role) for number in range(count)]
            shares = class_shares(settings, count, images.classes, random)
            if settings.sc_non_iid:
                counts = spread_evenly(shares, settings.examples_per_user, random)
            else:
                counts = random.multinomial(settings.examples_per_user, shares)
            self._deals[role] = self._deal(pools[role], counts, random, role, "examples_per_user")
            if role is Role.TRAINING:
                own_shares = counts / settings.examples_per_user
                tests = spread_evenly(own_shares, settings.seen_test_examples, random)
                self._seen_tests = self._deal(
                    pools[Role.UNSEEN], tests, random, role, "seen_test_examples"
                )
            self._exclusive[role] = choose_exclusive(
                count, settings.zeta, random_for(seed, "exclusive", role)
            )

    def _pools(self) -> dict[Role, np.ndarray]:
        images = self._images
        (rows,) = np.nonzero(~images.is_test)
        rows = rows[stratified_order(images.labels[rows], random_for(self._seed, "pools"))]
        cut = round(images.validation_share * len(rows))
        return {
            Role.VALIDATION: rows[:cut],
            Role.TRAINING: rows[cut:],
            Role.UNSEEN: np.nonzero(images.is_test)[0],
        }

    def _deal(
        self,
        pool: np.ndarray,
        counts: np.ndarray,
        random: np.random.Generator,
        role: Role,
        key: str,
    ) -> Deal:
        deal = Deal.of(pool, self._images.labels, counts, random)
        if shortage := deal.shortage():
            raise BadInputError(f"dataset.{key}: one of the {role} users {shortage}; lower it")
        return deal

    def rows(self, index: int) -> tuple[np.ndarray, int, np.ndarray]:
        """The images that a user trains on, how many of them are support, and those held out."""
        user = self.users[index]
        number = index - self._first[user.role]
        rows = self._deals[user.role].rows(number)
        labels = self._images.labels[rows]
        rows = rows[stratified_order(labels, random_for(self._seed, "support", user.id))]
        support = support_size(len(rows), self._settings.support)
        if self._settings.sc_non_iid:
            support = max(support, len(np.unique(labels)))
        if user.role is Role.TRAINING:
            return rows, support, self._seen_tests.rows(number)
        return rows[:support], support, rows[support:]

    def load(self, index: int) -> User:
        user, images, settings = self.users[index], self._images, self._settings
        train, support, held_out = self.rows(index)
        rows = np.concatenate([train, held_out])
        pixels = images.pixels[rows].astype(np.float32) / images.white
        labels = images.labels[rows].astype(np.int64)
        if self._exclusive[user.role][index - self._first[user.role]]:
            if settings.augment:
                pixels = Augmentation.draw(images, random_for(self._seed, "camera", user.id))(
                    pixels
                )
            labels = self._label_map(labels, random_for(self._seed, "labels", user.id))[labels]
        examples = Examples(torch.from_numpy((pixels - 0.5) * 4), torch.from_numpy(labels))
        return User(TrainRows(examples[: len(train)], support), examples[len(train) :])

    def _label_map(self, labels: np.ndarray, random: np.random.Generator) -> np.ndarray:
        if self._settings.relabel == "permute":
            return random.permutation(self._images.classes)
        own = np.unique(labels)
        mapping = np.zeros(self._images.classes, np.int64)
        mapping[own] = random.permutation(len(own))
        return mapping
