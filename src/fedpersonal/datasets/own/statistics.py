"""What is known about a column: sums and counts of values, made for each user and then merged.

Nothing else decides a column's type and inputs, so users need not be on one machine.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa

from fedpersonal.datasets.own.dates import are_dates
from fedpersonal.datasets.own.numbers import SIGNS, are_numbers, signs_of
from fedpersonal.datasets.own.values import Values, matches


class UserStatistics(NamedTuple):
    """`sums` has a row for each user. `counts` has the number of rows by user and value."""

    sums: pd.DataFrame
    counts: pd.Series


@dataclass(frozen=True)
class Statistics:
    """Over all users. `counts` has the number of rows by value, and may leave values out."""

    sums: dict[str, float]
    counts: pd.Series

    def share(self, name: str) -> float:
        """Of the rows that have a value."""
        return self.sums[name] / max(self.sums["filled"], 1)

    def mean_and_deviation(self) -> tuple[float, float]:
        mean = self.share("sum")
        return mean, max(self.share("squares") - mean**2, 0) ** 0.5


def merge(*parts: UserStatistics) -> Statistics:
    sums = pd.concat([part.sums for part in parts]).sum()
    counts = pd.concat([part.counts for part in parts]).groupby(level="value", sort=False).sum()
    return Statistics({str(name): total for name, total in sums.items()}, counts)


def text_statistics(users: Values, values: Values) -> UserStatistics:
    """What the cells look like. A missing one is "", and is counted as a value too."""
    texts = values.distinct
    numbers = are_numbers(texts)
    others, signs = texts.mask(numbers, ""), signs_of(texts)
    measures = {
        "filled": texts != "",
        "numbers": numbers,
        "digits": texts.str.isdigit(),
        "padded": matches(texts, r"0\d+"),
        "dates": are_dates(others),
        "spaces": others.str.count(" "),
        **{sign: signs == sign for sign in SIGNS if sign in signs},
    }
    by_row = {name: np.asarray(own)[values.codes] for name, own in measures.items()}
    return _by_user(users, values, by_row)


def number_statistics(users: Values, numbers: np.ndarray) -> UserStatistics:
    """Of rows in the order of their file. A missing number is NaN."""
    filled = ~np.isnan(numbers)
    known = numbers[filled]
    measures = {
        "filled": np.ones(len(known)),
        "whole": known == known.round(),
        "rises": np.diff(known, prepend=-np.inf) > 0,
        "sum": known,
        "squares": known**2,
    }
    return _by_user(users.take(filled), Values.of(pd.Series(known)), measures)


def _by_user(users: Values, values: Values, measures: dict[str, np.ndarray]) -> UserStatistics:
    size, width = len(users.distinct), max(len(values.distinct), 1)
    counted = pa.array(users.codes.astype(np.int64) * width + values.codes).value_counts()
    pairs, rows = (np.asarray(part) for part in counted.flatten())
    codes: Sequence[np.ndarray] = np.divmod(pairs, width)
    levels = [users.distinct, values.distinct]
    index = pd.MultiIndex(levels, codes, names=["user", "value"], verify_integrity=False)
    sums = {name: np.bincount(users.codes, own, size) for name, own in measures.items()}
    sums["rows"] = np.bincount(users.codes, minlength=size)
    sums["distinct"] = np.bincount(codes[0], minlength=size)
    return UserStatistics(pd.DataFrame(sums, users.distinct), pd.Series(rows, index))
