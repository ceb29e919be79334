"""MAML's regression task (Finn et al. 2017): each user is a sine wave."""

import math

import torch

from fedpersonal.config.datasets import SinusoidSettings
from fedpersonal.core.examples import Examples, TrainRows
from fedpersonal.datasets.users import FederatedDataset, User, random_for, support_size
from fedpersonal.schema import Role, Schema, Task, UserInfo

FILES = ()
TEST_POINTS = 100


def load(settings: SinusoidSettings, seed: int) -> "Waves":
    return Waves(settings, seed)


class Waves(FederatedDataset):
    schema, data_hash = Schema(Task.REGRESSION, (1,), 1), "sinusoid"

    def __init__(self, settings: SinusoidSettings, seed: int) -> None:
        self._settings, self._seed, size = settings, seed, settings.examples_per_user
        checks = min(round(settings.validation_share * size), size - 2)
        rows = dict.fromkeys(Role, (settings.shots, 0)) | {Role.TRAINING: (size - checks, checks)}
        self.users = [
            UserInfo(f"{role}-{number:05}", role, *rows[role])
            for role, count in settings.user_counts.items()
            for number in range(count)
        ]

    def load(self, index: int) -> User:
        user = self.users[index]
        train, own = user.train_rows, user.train_rows + user.validation_rows
        random = random_for(self._seed, "wave", user.id)
        amplitude, phase = random.uniform(0.1, 5), random.uniform(0, math.pi)
        inputs = torch.from_numpy(random.uniform(-5, 5, (own + TEST_POINTS, 1))).float()
        rows = Examples(inputs, amplitude * (inputs[:, 0] - phase).sin())
        trains = user.role is Role.TRAINING
        support = support_size(train, self._settings.support) if trains else train
        return User(TrainRows(rows[:train], support), rows[own:], rows[train:own] or None)
