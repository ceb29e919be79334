"""What is known about a column: sums and counts of values, made for each user and then merged.

Nothing else decides a column's type and inputs, so users need not be on one machine.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.sparse import csr_array

from fedpersonal.datasets.own.dates import are_dates
from fedpersonal.datasets.own.ngrams import NGRAMS_PER_CHARACTER, UNSPACED, WIDTHS
from fedpersonal.datasets.own.numbers import SIGNS, are_numbers, signs_of
from fedpersonal.datasets.own.values import Values, matches

MIN_WORDS_OF_PHRASE = 3


class UserStatistics(NamedTuple):
    """Each user has a row of `sums`, and a row of `counts` with a column for each of `values`."""

    sums: pd.DataFrame
    counts: csr_array
    values: pd.Series


@dataclass(frozen=True)
class Statistics:
    """Over all users. `counts` has the number of rows by value, and may leave values out."""

    sums: dict[str, float]
    counts: pd.Series

    @property
    def distinct(self) -> float:
        """How many values there are, with those that were left out."""
        return len(self.counts) + self.sums.get("withheld", 0)

    def share(self, name: str) -> float:
        """Of the rows that have a value."""
        return self.sums[name] / max(self.sums["filled"], 1)

    def mean_and_deviation(self) -> tuple[float, float]:
        mean = self.share("sum")
        if "deviations" in self.sums:
            return mean, self.share("deviations") ** 0.5
        if self.counts.sum() == self.sums["filled"]:  # squares lose the spread of large numbers
            squares = (self.counts.index.to_numpy() - mean) ** 2
            return mean, float(np.average(squares, weights=self.counts)) ** 0.5
        return mean, max(self.share("squares") - mean**2, 0) ** 0.5


def merge(*parts: UserStatistics) -> Statistics:
    sums = pd.concat([part.sums for part in parts]).sum()
    rows = pd.concat([pd.Series(part.counts.sum(0), part.values) for part in parts])
    counts = rows[rows > 0].groupby(level=0, sort=False).sum()
    return Statistics({str(name): total for name, total in sums.items()}, counts)


def text_statistics(users: Values, values: Values) -> UserStatistics:
    """What the cells look like. A missing one is "", and is counted as a value too."""
    texts = values.distinct
    numbers = are_numbers(texts)
    others, signs = texts.mask(numbers, ""), signs_of(texts)
    # In a script without spaces, a word has about two characters.
    unspaced = others.str.count(f"[{UNSPACED}]").to_numpy()
    spaces = others.str.count(" ").to_numpy() + (unspaced // 2 - 1).clip(0)
    ngrams = NGRAMS_PER_CHARACTER * (others.str.len().to_numpy() + unspaced)
    measures = {
        "filled": texts != "",
        "numbers": numbers,
        "digits": texts.str.isdigit(),
        "padded": matches(texts, r"0\d+"),
        "dates": are_dates(others),
        "spaces": spaces,
        "phrases": spaces + 1 >= MIN_WORDS_OF_PHRASE,
        **{f"over {width}": ngrams > width for width in WIDTHS[:-1]},
        **{sign: signs == sign for sign in SIGNS if sign in signs},
    }
    by_row = {
        name: np.asarray(own)[values.codes if own.any() else []] for name, own in measures.items()
    }
    return _by_user(users, values, by_row)


def number_statistics(users: Values, numbers: Values) -> UserStatistics:
    """Of rows in the order of their file. A missing number is NaN."""
    filled = numbers.map(pd.notna)
    known = numbers.take(filled).map(np.asarray)
    owners, lowest = users.codes[filled], np.full(len(users.distinct), np.inf)
    highest = -lowest
    np.minimum.at(lowest, owners, known)
    np.maximum.at(highest, owners, known)
    measures = {
        "filled": np.ones(len(known)),
        "whole": known == known.round(),
        "rises": np.diff(known, prepend=-np.inf) > 0,
        "sum": known,
        "squares": known**2,
    }
    found = _by_user(users.take(filled), numbers.take(filled), measures)
    found.sums["span"] = (highest - lowest).clip(0)
    return found


def _by_user(users: Values, values: Values, measures: dict[str, np.ndarray]) -> UserStatistics:
    size, ones = len(users.distinct), np.ones(len(users.codes), np.int64)
    counts = csr_array((ones, (users.codes, values.codes)), (size, len(values.distinct)))
    sums = {
        name: np.bincount(users.codes, own, size) if own.any() else np.zeros(size)
        for name, own in measures.items()
    }
    sums |= {"rows": counts.sum(1), "distinct": np.diff(counts.indptr)}
    return UserStatistics(pd.DataFrame(sums, users.distinct), counts, values.distinct)
