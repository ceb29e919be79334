"""Splitting by groups, such as conversations: a group's rows are in one part, for all users."""

import numpy as np
import pandas as pd

from fedpersonal.config.own import OwnSettings
from fedpersonal.core.seeding import derive_seed
from fedpersonal.datasets.own.lags import TEST, TRAIN, VALIDATION
from fedpersonal.datasets.own.source import Source
from fedpersonal.datasets.own.values import Values
from fedpersonal.errors import BadInputError

# By chance alone, a part may get this much more or less than its share of the rows.
TOLERANCE = 0.15


def parts_by_group(
    source: Source, named: Values, rows: np.ndarray, settings: OwnSettings, seed: int
) -> np.ndarray:
    """Each row's part. Sites cannot compare their groups, so a group's name decides if it can."""
    kept = 1 - settings.test_share
    ends = np.array([kept * (1 - settings.validation_share), kept])
    codes, key = named.codes, f"{derive_seed(seed, 'groups'):016x}"[-16:]
    draws = pd.util.hash_array(named.distinct.to_numpy(object), hash_key=key) / 2**64
    drawn = ends.searchsorted(draws.clip(max=np.nextafter(1, 0)), "right")[codes]
    if settings.privacy_unit:  # all else below depends on other users' groups
        return np.asarray(drawn)
    shares = np.diff(ends, prepend=0, append=1)
    time = 0 if source.time is None else source.time[rows]
    table = pd.DataFrame({"user": source.owner[rows], "time": time})
    groups = table.groupby(codes[rows]).agg(
        user=("user", "min"), other=("user", "max"), time=("time", "mean"), rows=("time", "size")
    )
    if len(groups) < (needed := np.count_nonzero(shares)):
        if settings.site:  # the other sites may have the rest
            return np.asarray(drawn)
        raise BadInputError(
            f"--group: `{settings.group}` has {len(groups)} value(s), and the split needs {needed}"
        )
    # Where each user has several groups of its own, such as sessions, each user's are split.
    own = (groups.user == groups.other).all() and groups.user.value_counts().median() >= needed
    found = np.bincount(drawn[rows], minlength=3) / len(rows)
    will_do = not own and source.time is None and (abs(found - shares) <= TOLERANCE * shares).all()
    if settings.site:
        will_do = (pd.Series(drawn[rows]).groupby(table.user * own).nunique() >= needed).all()
    if will_do:
        return np.asarray(drawn)
    groups = groups.assign(user=groups.user * own, draw=draws[groups.index])
    groups = groups.sort_values(["user", "time", "draw"])
    parts = np.full(len(draws), TEST)
    parts[groups.index] = _in_order(groups, ends, shares > 0)
    return np.asarray(parts[codes])


def _in_order(groups: pd.DataFrame, ends: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """By where a group's middle row falls, except that each wanted part gets a group if it can."""
    users, rows = groups.user.to_numpy(), groups.rows
    by_user = rows.groupby(users)
    middles = (by_user.cumsum() - rows / 2) / by_user.transform("sum")
    count, place = by_user.transform("size"), by_user.cumcount()
    to_train, to_keep = ((middles < end).groupby(users).transform("sum") for end in ends)
    to_keep = to_keep.clip(lower=1 + wanted[VALIDATION]).clip(upper=count - wanted[TEST])
    to_train = to_train.clip(upper=to_keep - wanted[VALIDATION]).clip(lower=1)
    if not wanted[VALIDATION]:
        to_train = to_keep.clip(lower=1)
    return np.select([place < to_train, place < to_keep], [TRAIN, VALIDATION], TEST)
