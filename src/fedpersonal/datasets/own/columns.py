"""What each column of a table is worth to a network."""

import re
from collections import Counter

import numpy as np

from fedpersonal.datasets.own.codebook import Column, Scaling

MAX_CATEGORIES = 100
# Of a column's values, the share that must count up, or differ, for it to only name the rows.
NEARLY_ALL = 0.9
# A counter may restart now and then, but not as often as the minutes of an hour do.
SELDOM_RESTARTED = 0.99
MIN_TO_TELL = 20
_CODE = re.compile(r"0\d+")


def are_codes(texts: list[str]) -> bool:
    """Such as postcodes, which are no quantities."""
    return any(map(_CODE.fullmatch, texts)) and all(map(str.isdigit, texts))


def counts_rows(values: np.ndarray, owner: np.ndarray) -> bool:
    """Whether the values run 1, 2, 3 through the table or through each user, in any order.

    Rows that were recorded together often share their label, so a counter gives it away.
    """
    known = ~np.isnan(values)
    values, owner = values[known], owner[known]
    if (values % 1).any():
        return False
    order = np.lexsort((values, owner))
    within_users = np.diff(values[order])[np.diff(owner[order]) == 0]
    ways = (within_users, NEARLY_ALL), (np.diff(np.sort(values)), NEARLY_ALL)
    rising = len(values) >= MIN_TO_TELL and (np.diff(values) > 0).all()  # some rows removed
    return bool(rising) or any(
        len(steps) >= MIN_TO_TELL and (steps == 1).mean() >= share
        for steps, share in (*ways, (np.diff(values), SELDOM_RESTARTED))
    )


def numeric_column(name: str, train: np.ndarray) -> Column | str:
    """Or why it is left out."""
    known = train[~np.isnan(train)]
    if not len(known):
        return "it is empty"
    gaps = len(known) < len(train)
    if known.min() == known.max() and not gaps:
        return "it is constant"
    low, center, high = np.quantile(known, [0.25, 0.5, 0.75])
    scale = high - low or np.abs(known - center).mean() or 1.0
    return Column(name=name, scaling=Scaling(center=center, scale=scale), flags_missing=gaps)


def categorical_column(name: str, train: list[str]) -> Column | str:
    counts = Counter(train)
    if len(counts) == 1:
        return "it is constant" if train[0] else "it is empty"
    known = len(train) - counts[""]
    if known >= MIN_TO_TELL and len(counts) >= NEARLY_ALL * known:
        return "nearly every row has another text, as with ids"
    commonest = sorted(counts, key=lambda text: (-counts[text], text))[:MAX_CATEGORIES]
    return Column(name=name, categories=sorted(commonest))


def encode(columns: list[Column], values: list[np.ndarray], rows: np.ndarray) -> np.ndarray:
    """`values` has a numeric column's numbers, and another's places in its categories or -1."""
    inputs = np.zeros((len(rows), sum(column.width for column in columns)), np.float32)
    start = 0
    for column, all_values in zip(columns, values, strict=True):
        own = all_values[rows]
        if column.scaling:
            missing = np.isnan(own)
            inputs[:, start] = np.where(missing, 0, own)
            if column.flags_missing:
                inputs[:, start + 1] = missing
        else:
            (known,) = np.nonzero(own >= 0)
            inputs[known, start + own[known]] = 1
        start += column.width
    return inputs
