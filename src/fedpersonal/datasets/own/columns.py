"""A table's columns as values, numbers or times. A cell that is none is refused, by its place."""

from functools import partial
from typing import NamedTuple

import numpy as np

from fedpersonal.config.own import DateOrder, Decimal, OwnSettings
from fedpersonal.datasets.own.codebook import Codebook
from fedpersonal.datasets.own.column_types import are_mostly_numbers
from fedpersonal.datasets.own.dates import (
    NUMBER_LIKE,
    SHORT_DATE,
    are_compact_dates,
    read_dates,
    unix_seconds,
)
from fedpersonal.datasets.own.numbers import are_numbers, plain, read_numbers, signs_of
from fedpersonal.datasets.own.statistics import merge, text_statistics
from fedpersonal.datasets.own.table import Table
from fedpersonal.datasets.own.values import Values

# Beside percentages, a bare number below this may be a fraction.
MAX_FRACTION = 2


class Times(NamedTuple):
    """Numbers that put the rows in order. `guess` says how they were read, where that was one."""

    values: np.ndarray
    are_dates: bool
    order: DateOrder | None = None
    guess: str | None = None


def missing_markers(settings: OwnSettings) -> set[str]:
    markers = {case(m) for m in settings.missing for case in (str, str.lower, str.upper)}
    return markers | {m + zeros for m in settings.missing for zeros in (".0", ".00", ",0")}


class Columns:
    """`usual` is the decimal mark of the fit that the table is for, and `decimal` the one found."""

    def __init__(self, table: Table, settings: OwnSettings, usual: Decimal | None = None) -> None:
        self.table, self._settings, self._usual = table, settings, usual
        self.decimal: Decimal | None = None
        self.numbers: dict[str, Values] = {}
        self._values: dict[str, Values] = {}
        self._markers = missing_markers(settings)

    def values(self, column: str) -> Values:
        """A missing one is ""."""
        if column not in self._values:
            texts = self.table.cells[column]
            self._values[column] = Values.of(texts.mask(texts.isin(self._markers), ""))
        return self._values[column]

    def read_numbers(self, units: dict[str, str | None], remedy: str | None = None) -> None:
        """Adds these columns to `numbers`, with NaN where there is none. A `remedy` checks them.

        A column's unit is None where a fit did not record it.
        """
        bare = {
            column: values._replace(distinct=plain(values.distinct, unit))
            for column, unit in units.items()
            for values in [self.values(column)]
        }
        found, decimal = read_numbers(self.table, bare, self._settings.decimal, self._usual)
        self.numbers |= found
        self.decimal = decimal or self.decimal
        for column, numbers in found.items():
            if remedy:
                self.check_numbers(column, remedy)
            self._check_signs(column, numbers, units[column])

    def any_numbers(self, columns: list[str]) -> dict[str, Values]:
        """With NaN for any other cell, and no check. The numeric columns show the decimal mark."""
        given = {
            c: own._replace(distinct=plain(own.distinct))
            for c in columns
            for own in [self.values(c)]
        }
        numeric = {c: own for c, own in given.items() if own.map(are_numbers).mean() > 0.5}
        mark = read_numbers(self.table, numeric, self._settings.decimal, None)[1]
        return read_numbers(self.table, given, mark or self._settings.decimal or "point", None)[0]

    def check_numbers(self, column: str, remedy: str) -> None:
        filled = self.values(column).map(lambda texts: texts != "")
        unread = self.numbers[column].map(np.isnan) & filled
        self.table.refuse(column, unread, f"is not a finite number; {remedy}")

    def _check_signs(self, column: str, numbers: Values, unit: str | None) -> None:
        """70% is 70, so 0.7 beside it would be misread. So would euros beside dollars."""
        refuse, signs = partial(self.table.refuse, column), self.values(column).map(signs_of)
        signed = signs != ""
        if usual := unit or next(iter(signs[signed]), ""):
            alike = f"where the column has {usual}; write its numbers alike"
            refuse(signed & (signs != usual), f"has another unit, {alike}")
            if usual == "%":
                small = numbers.map(lambda own: (abs(own) < MAX_FRACTION) & (own != 0))
                refuse(small & ~signed, f"may be a fraction or a percentage, {alike}")

    def check_percentages(self, column: str, unit: str | None, center: float) -> None:
        """Against a fit whose numbers had no sign, and lay around `center`."""
        if unit == "" and abs(center) < MAX_FRACTION:
            self.table.refuse(
                column,
                self.values(column).map(signs_of) == "%",
                "is a percentage, where the fit had plain numbers; write it as those were",
            )

    def times(self, column: str, users: Values) -> Times:
        values = self.values(column)
        missing = values.map(lambda texts: texts == "")
        self.table.refuse(column, missing, "is no time; fill it in, or remove the row")
        numeric = are_mostly_numbers(merge(text_statistics(users, values)))
        # Where times only order the rows, numbers do that as well as dates.
        wants_dates = self._settings.calendar or bool(self._settings.lags)
        return self._times(column, values, numeric, wants_dates, None)

    def fitted_times(self, column: str, fitted: Codebook) -> np.ndarray:
        """On the fit's scale. A missing one is NaN."""
        assert fitted.time
        values = self.values(column)
        filled = values.map(lambda texts: texts != "")
        if not filled.any():
            return np.full(len(filled), np.nan)
        if not fitted.time.are_dates:
            return self._numeric_times(column)
        texts = values.distinct.replace("", values.distinct[values.codes[filled.argmax()]])
        numeric = bool(are_numbers(texts).all())
        times = self._times(column, values._replace(distinct=texts), numeric, True, fitted.dates)
        if not times.are_dates:
            self.table.refuse(column, filled, "is no date, as the fit's were; write 2024-12-31")
        return np.where(filled, times.values, np.nan)

    def _times(
        self, column: str, values: Values, numeric: bool, wants_dates: bool, usual: DateOrder | None
    ) -> Times:
        texts = values.distinct
        order, short = self._settings.dates, texts.str.fullmatch(SHORT_DATE).all()
        if short and (order or usual) in ("day-first", "month-first"):
            values = values._replace(
                distinct=texts.str.replace(SHORT_DATE, r"\1-\2-\3", regex=True)
            )
        elif numeric and not (
            texts.str.fullmatch(NUMBER_LIKE).all() or (wants_dates and are_compact_dates(texts))
        ):
            numbers = self._numeric_times(column)
            if wants_dates and (seconds := unix_seconds(numbers)) is not None:
                return Times(seconds, True, guess="as Unix time")
            doubt = "as numbers, and not as dates that end in the year (see dataset.dates)"
            return Times(numbers, False, guess=doubt if short and not order else None)
        seconds, found = read_dates(self.table, column, values, order, usual)
        return Times(seconds, True, found, found and f"{found} (see dataset.dates)")

    def _numeric_times(self, column: str) -> np.ndarray:
        if column not in self.numbers:
            self.read_numbers({column: None}, "mend it")
        return self.numbers[column].map(np.asarray)
