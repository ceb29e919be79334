"""Which of a user's rows are to train, validate and test on. No label has a say."""

from typing import NamedTuple

import numpy as np

from fedpersonal.config.own import OwnSettings
from fedpersonal.datasets.own.source import Source
from fedpersonal.datasets.users import random_for, support_size
from fedpersonal.errors import BadInputError
from fedpersonal.schema import Role


class Split(NamedTuple):
    role: Role
    train: np.ndarray
    validation: np.ndarray
    held_out: np.ndarray


def split_users(source: Source, settings: OwnSettings, seed: int) -> dict[str, Split]:
    """Rows without a label or a user are left out, and so are users with nothing else."""
    rows = np.nonzero(source.labelled)[0]
    if source.time is not None:
        rows = rows[source.time[rows].argsort(kind="stable")]
    by_user = zip(source.users, source.rows_by_user(rows), strict=True)
    users = {user: own for user, own in by_user if user and len(own)}
    if not users:
        raise BadInputError(f"{settings.path}: no row has a label")
    apart = [Role.VALIDATION] * settings.validation_users + [Role.UNSEEN] * settings.unseen_users
    if len(apart) >= len(users):
        raise BadInputError(
            f"dataset: {len(apart)} validation and unseen users leave none of {len(users)} to train"
        )
    # The same for every seed, so that tuning on one never sees another's unseen users.
    drawn = random_for(0, "roles").permutation(len(users))
    roles = dict(zip(drawn.tolist(), apart, strict=False))
    return {
        user: _split(
            source, own, roles.get(at, Role.TRAINING), settings, random_for(seed, "split", user)
        )
        for at, (user, own) in enumerate(users.items())
    }


def _split(
    source: Source, rows: np.ndarray, role: Role, settings: OwnSettings, random: np.random.Generator
) -> Split:
    if source.time is None:
        rows = random.permutation(rows)
    if role is not Role.TRAINING:
        support, query = np.split(rows, [max(support_size(len(rows), settings.support), 1)])
        return Split(role, support, rows[:0], query)
    if source.is_test is None:
        own, test = _cut(rows, settings.test_share)
    else:
        own, test = rows[~source.is_test[rows]], rows[source.is_test[rows]]
    return Split(role, *_cut(own, settings.validation_share), test)


def _cut(rows: np.ndarray, share: float) -> tuple[np.ndarray, np.ndarray]:
    """The last `share` goes, but one row always stays."""
    going = max(support_size(len(rows), share), 0) if share else 0
    return rows[: len(rows) - going], rows[len(rows) - going :]
