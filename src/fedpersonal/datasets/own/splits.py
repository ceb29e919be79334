"""Which of a user's rows are to train, validate and test on. No label has a say."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from fedpersonal.config.own import OwnSettings
from fedpersonal.datasets.own.groups import parts_by_group
from fedpersonal.datasets.own.lags import TEST, TRAIN, VALIDATION
from fedpersonal.datasets.own.source import Source
from fedpersonal.datasets.own.values import Values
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
    # One train row would decide whether all of its user's other rows are learned from.
    newcomers = {} if settings.privacy_unit == "row" else _only_in_test(source, users)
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
    apart_only = is_test is not None and is_test[rows].sum() == sum(newcomers.values())
    if apart_only and not settings.privacy_unit:
        is_test = None  # the files split the users, and no user's rows
    groups = source.groups
    if settings.privacy_unit == "row" and not groups:  # or one more row would reshuffle the rest
        groups = Values.of(pd.Series(source.row_keys().astype(str)))
    parts = parts_by_group(source, groups, rows, settings, seed) if groups else None
    # Without lags, rows are split as they always were.
    time = source.time if settings.lags and source.kind == "table" else None
    splits = {}
    for at, (user, own) in enumerate(users.items()):
        role = roles.get(at, Role.TRAINING)
        own = random_for(seed, "split", user).permutation(own) if source.time is None else own
        if parts is None:
            splits[user] = _split(own, role, is_test, time, settings)
        else:
            splits[user] = _split_groups(own, role, parts[own], settings)
    return splits


def learned_rows(splits: dict[str, Split]) -> tuple[np.ndarray, np.ndarray]:
    """Those that a codebook is learned from, and those that name its classes."""
    train = np.concatenate([own.train for own in splits.values() if own.role is Role.TRAINING])
    named = [part for own in splits.values() for part in (own.train, own.validation)]
    return np.sort(train), np.concatenate(named)


def parts_of(splits: dict[str, Split], rows: int) -> np.ndarray:
    """Each row's part. One that is not used counts as a test row."""
    parts = np.full(rows, TEST, np.int8)
    for own in splits.values():
        parts[own.train], parts[own.validation] = TRAIN, VALIDATION
        parts[own.held_out] = VALIDATION if own.role is Role.VALIDATION else TEST
    return parts


def _only_in_test(source: Source, users: dict[str, np.ndarray]) -> dict[int, int]:
    """The places of users whom the files give only test rows, each with their number."""
    if source.is_test is None:
        return {}
    return {at: len(own) for at, own in enumerate(users.values()) if source.is_test[own].all()}


def _split(
    rows: np.ndarray,
    role: Role,
    is_test: np.ndarray | None,
    time: np.ndarray | None,
    settings: OwnSettings,
) -> Split:
    if role is not Role.TRAINING:
        support, query = _cut_at(rows, max(support_size(len(rows), settings.support), 1), time)
        return Split(role, support, rows[:0], query)
    # Under privacy, no other user's files decide whether this one's rows are cut.
    if is_test is None or (settings.privacy_unit and not is_test[rows].any()):
        own, test = _cut(rows, settings.test_share, time)
    else:
        own, test = rows[~is_test[rows]], rows[is_test[rows]]
    return Split(role, *_cut(own, settings.validation_share, time), test)


def _split_groups(rows: np.ndarray, role: Role, parts: np.ndarray, settings: OwnSettings) -> Split:
    train, validation, test = (rows[parts == part] for part in (TRAIN, VALIDATION, TEST))
    if role is Role.TRAINING:
        return Split(role, train, validation, test)
    support = train[: max(support_size(len(rows), settings.support), 1)]
    return Split(role, support, rows[:0], validation if role is Role.VALIDATION else test)


def _cut(rows: np.ndarray, share: float, time: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
    """The last `share` goes, but one row always stays."""
    going = max(support_size(len(rows), share), 0) if share else 0
    return _cut_at(rows, len(rows) - going, time)


def _cut_at(rows: np.ndarray, at: int, time: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
    """At the nearest change of time, if at least half as many rows then stay."""
    if time is not None and at < len(rows):
        times = time[rows]
        ends = (int(times.searchsorted(times[at], side)) for side in ("left", "right"))
        possible = [end for end in ends if at / 2 <= end < len(rows)]
        at = min(possible, key=lambda end: abs(end - at), default=at)
    return rows[:at], rows[at:]
