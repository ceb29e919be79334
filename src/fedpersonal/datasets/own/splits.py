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
    newcomers = _only_in_test(source, users)
    apart = [Role.VALIDATION] * settings.validation_users + [Role.UNSEEN] * settings.unseen_users
    if len(apart) + len(newcomers) >= len(users):
        raise BadInputError(
            f"dataset: {len(apart) + len(newcomers)} validation and unseen users leave none of "
            f"{len(users)} to train"
        )
    # The same for every seed, so that tuning on one never sees another's unseen users.
    drawn = random_for(0, "roles").permutation(len(users)).tolist()
    roles = dict(zip((at for at in drawn if at not in newcomers), apart, strict=False))
    roles |= dict.fromkeys(newcomers, Role.UNSEEN)
    is_test = source.is_test
    if is_test is not None and is_test[rows].sum() == sum(newcomers.values()):
        is_test = None  # the files split the users, and no user's rows
    return {
        user: _split(
            random_for(seed, "split", user).permutation(own) if source.time is None else own,
            roles.get(at, Role.TRAINING),
            is_test,
            settings,
        )
        for at, (user, own) in enumerate(users.items())
    }


def _only_in_test(source: Source, users: dict[str, np.ndarray]) -> dict[int, int]:
    """The places of users whom the files give only test rows, each with their number."""
    if source.is_test is None:
        return {}
    return {at: len(own) for at, own in enumerate(users.values()) if source.is_test[own].all()}


def _split(
    rows: np.ndarray, role: Role, is_test: np.ndarray | None, settings: OwnSettings
) -> Split:
    if role is not Role.TRAINING:
        support, query = np.split(rows, [max(support_size(len(rows), settings.support), 1)])
        return Split(role, support, rows[:0], query)
    if is_test is None:
        own, test = _cut(rows, settings.test_share)
    else:
        own, test = rows[~is_test[rows]], rows[is_test[rows]]
    return Split(role, *_cut(own, settings.validation_share), test)


def _cut(rows: np.ndarray, share: float) -> tuple[np.ndarray, np.ndarray]:
    """The last `share` goes, but one row always stays."""
    going = max(support_size(len(rows), share), 0) if share else 0
    return rows[: len(rows) - going], rows[len(rows) - going :]
