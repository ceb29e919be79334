"""Users who each have one stream of tokens, cut into windows."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import replace
from logging import getLogger
from typing import Self

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view

from fedpersonal.config.datasets import SequenceSettings
from fedpersonal.core.examples import Examples, TrainRows
from fedpersonal.datasets.users import (
    FederatedDataset,
    User,
    choose_exclusive,
    random_for,
    support_size,
)
from fedpersonal.errors import BadInputError
from fedpersonal.schema import Role, Schema, Task, UserInfo
from fedpersonal.terminal_text import harmless, some


def fewest_tokens(settings: SequenceSettings) -> int:
    """For a row each of support, query and test, one of validation if asked, and the gaps."""
    rows = 4 + 2 * settings.gap if settings.validation_share else 3 + settings.gap
    return settings.window + 1 + (rows - 1) * settings.step


def long_enough(
    streams: Mapping[str, np.ndarray], settings: SequenceSettings
) -> dict[str, np.ndarray]:
    """The others are left out, with a warning."""
    needed, remedy = fewest_tokens(settings), "a shorter dataset.window needs fewer"
    kept = {name: stream for name, stream in streams.items() if len(stream) >= needed}
    if not kept:
        raise BadInputError(f"dataset: no user has the {needed} tokens that it needs; {remedy}")
    if short := [name for name in streams if name not in kept]:
        note = f"Left out, because they have under {needed} tokens ({remedy}): {some(short)}"
        getLogger("fedpersonal").warning(harmless(note))
    return kept


class SequenceDataset(FederatedDataset):
    """`streams` holds as many users as the settings ask for, each with enough tokens.

    `texts` are what they spell, where a pretrained model could read that in tokens of its own.
    """

    def __init__(
        self,
        streams: Mapping[str, np.ndarray],
        vocabulary: Sequence[str],
        data_hash: str,
        settings: SequenceSettings,
        seed: int,
        texts: Mapping[str, str] | None = None,
    ) -> None:
        self.texts = texts or {}
        self._streams, self._settings, self._seed = streams, settings, seed
        task = Task.NEXT_TOKEN if settings.labels == "every" else Task.LAST_TOKEN
        self.schema = Schema(task, (settings.window,), len(vocabulary), disjoint=not settings.gap)
        self.data_hash = data_hash
        self.codebook = {"labels": list(vocabulary)}
        counts, names = settings.user_counts, list(streams)
        # The same for every seed, so that tuning on one never sees another's unseen users.
        order = random_for(0, "roles").permutation(len(names))
        roles = [role for role, count in counts.items() for _ in range(count)]
        self.users = [self._info(names[at], role) for at, role in zip(order, roles, strict=True)]
        self._exclusive = np.concatenate(
            [
                choose_exclusive(count, settings.zeta, random_for(seed, "exclusive", role))
                for role, count in counts.items()
            ]
        )

    def _info(self, name: str, role: Role) -> UserInfo:
        train, validation, _ = self.rows(name, role)
        return UserInfo(name, role, len(train), len(validation))

    def recoded(self, streams: Mapping[str, np.ndarray], vocabulary: Sequence[str]) -> Self:
        """The same users in the same roles, with other tokens."""
        other = copy.copy(self)
        other._streams = kept = long_enough(streams, self._settings)
        other.schema = replace(self.schema, outputs=len(vocabulary))
        other.codebook = {"labels": list(vocabulary)}
        other.users = [other._info(user.id, user.role) for user in self.users if user.id in kept]
        other._exclusive = self._exclusive[[user.id in kept for user in self.users]]
        return other

    def _windows(self, name: str) -> np.ndarray:
        settings = self._settings
        return sliding_window_view(self._streams[name], settings.window + 1)[:: settings.step]

    def rows(self, name: str, role: Role) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The windows to train, validate and test on. No two parts share a token."""
        settings, gap = self._settings, self._settings.gap
        rows = np.arange(len(self._windows(name)))
        if settings.split == "random":
            rows = random_for(self._seed, "split", name).permutation(rows)
        if role is not Role.TRAINING:
            support = support_size(len(rows) - gap, settings.support)
            return rows[:support], rows[:0], rows[support + gap :]
        tests = support_size(len(rows) - gap, settings.test_share)
        own, test = rows[: len(rows) - tests - gap], rows[-tests:]
        if not settings.validation_share or len(own) < 2 + gap:
            return own, rows[:0], test
        checks = support_size(len(own) - gap, settings.validation_share)
        return own[: len(own) - checks - gap], own[-checks:], test

    def load(self, index: int) -> User:
        user, settings = self.users[index], self._settings
        windows, names = self._windows(user.id), np.arange(self.schema.outputs)
        if self._exclusive[index]:
            names = random_for(self._seed, "labels", user.id).permutation(len(names))

        def examples(rows: np.ndarray, labelled: str | None) -> Examples:
            chosen = windows[rows].astype(np.int64)
            targets = names[chosen[:, 1:] if labelled == "every" else chosen[:, -1]]
            return Examples(torch.from_numpy(chosen[:, :-1].copy()), torch.from_numpy(targets))

        train, validation, test = self.rows(user.id, user.role)
        support = len(train)
        if user.role is Role.TRAINING:
            support = support_size(len(train), settings.support)
        return User(
            TrainRows(examples(train, settings.labels), support),
            examples(test, settings.scored),
            examples(validation, settings.labels) if len(validation) else None,
        )
