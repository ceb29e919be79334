"""Shakespeare's plays, with a user for each speaking role, predicting the next character."""

import hashlib
from functools import lru_cache
from pathlib import Path

import numpy as np
import torch

from fedpersonal.config.datasets import ShakespeareSettings
from fedpersonal.datasets.files import damaged, data_folder, download, preparing
from fedpersonal.datasets.plays import ALPHABET, CLOSING_LINE, speeches_by_role
from fedpersonal.datasets.users import User, choose_exclusive, random_for, support_size
from fedpersonal.errors import BadInputError
from fedpersonal.learning.examples import Examples, TrainRows
from fedpersonal.schema import Role, Schema, Task, UserInfo

URL = "https://www.gutenberg.org/cache/epub/100/pg100.txt"
FILES = ("shakespeare/pg100.txt",)
SEEN_TEST_SHARE = 0.2
FEWEST_WINDOWS = 3  # one each for support, query and test

_TOKENS = np.zeros(128, np.int64)
_TOKENS[list(ALPHABET.encode())] = np.arange(len(ALPHABET))


def load(settings: ShakespeareSettings, seed: int) -> "RolePopulation":
    speeches, data_hash = read(data_folder() / FILES[0])
    return RolePopulation(speeches, data_hash, settings, seed)


@lru_cache(maxsize=1)
def read(path: Path) -> tuple[dict[str, str], str]:
    if not path.exists():
        with preparing(path.parent):
            # Gutenberg revises this file, so its hash is recorded in each run, not pinned.
            download(URL, path, sha256=None)
    try:
        content = path.read_bytes()
        text = content.decode("utf-8-sig")
    except (OSError, UnicodeDecodeError):
        raise damaged(path, "it cannot be read as UTF-8 text") from None
    if CLOSING_LINE not in text:
        raise damaged(path, "Project Gutenberg's closing line is missing, so it is cut short")
    if not (speeches := speeches_by_role(text)):
        raise damaged(path, "it holds no plays")
    return speeches, hashlib.sha256(content).hexdigest()


class RolePopulation:
    """The roles that speak most, cut in order into windows that do not overlap."""

    def __init__(
        self, speeches: dict[str, str], data_hash: str, settings: ShakespeareSettings, seed: int
    ) -> None:
        self._speeches, self._settings, self._seed = speeches, settings, seed
        self.schema = Schema(Task.NEXT_TOKEN, (settings.window,), len(ALPHABET))
        self.data_hash = data_hash
        counts = settings.user_counts
        wanted, needed = sum(counts.values()), FEWEST_WINDOWS * (settings.window + 1)
        usable = [name for name in speeches if len(self._text(name)) >= needed]
        if len(usable) < wanted:
            raise BadInputError(
                f"dataset: {wanted} users need {needed} characters each, and {len(usable)} roles "
                "have that many; ask for fewer users, a shorter `window` or more `max_characters`"
            )
        longest = sorted(usable, key=lambda name: (-len(speeches[name]), name))[:wanted]
        # The same for every seed, so that tuning on one never sees another's unseen users.
        order = random_for(0, "roles").permutation(wanted)
        roles = [role for role, count in counts.items() for _ in range(count)]
        self.users = [
            UserInfo(longest[at], role, self._train_windows(longest[at], role))
            for at, role in zip(order, roles, strict=True)
        ]
        self._exclusive = np.concatenate(
            [
                choose_exclusive(count, settings.zeta, random_for(seed, "exclusive", role))
                for role, count in counts.items()
            ]
        )

    def _text(self, name: str) -> str:
        return self._speeches[name][: self._settings.max_characters]

    def _train_windows(self, name: str, role: Role) -> int:
        windows = len(self._text(name)) // (self._settings.window + 1)
        if role is Role.TRAINING:
            return windows - support_size(windows, SEEN_TEST_SHARE)
        return support_size(windows, self._settings.support)

    def load(self, index: int) -> User:
        user, span = self.users[index], self._settings.window + 1
        tokens = _TOKENS[np.frombuffer(self._text(user.id).encode(), np.uint8)]
        windows = tokens[: len(tokens) // span * span].reshape(-1, span)
        targets = windows[:, 1:]
        if self._exclusive[index]:
            targets = random_for(self._seed, "labels", user.id).permutation(len(ALPHABET))[targets]
        examples = Examples(torch.from_numpy(windows[:, :-1]), torch.from_numpy(targets))
        train = support = user.train_rows
        if user.role is Role.TRAINING:
            support = support_size(train, self._settings.support)
        return User(TrainRows(examples[:train], support), examples[train:])
