"""A table's columns as values, numbers or times. A cell that is none is refused, by its place."""

from functools import partial

import numpy as np

from fedpersonal.config.own import Decimal, OwnSettings
from fedpersonal.datasets.own.column_types import are_mostly_numbers
from fedpersonal.datasets.own.dates import NUMBER_LIKE, SHORT_DATE, read_dates
from fedpersonal.datasets.own.numbers import plain, read_numbers, signs_of
from fedpersonal.datasets.own.statistics import merge, text_statistics
from fedpersonal.datasets.own.table import Table
from fedpersonal.datasets.own.values import Values

# Beside percentages, a bare number below this may be a fraction.
MAX_FRACTION = 2


class Columns:
    """`usual` is the decimal mark of the fit that the table is for, and `decimal` the one found."""

    def __init__(self, table: Table, settings: OwnSettings, usual: Decimal | None = None) -> None:
        self.table, self._settings, self._usual = table, settings, usual
        self.decimal: Decimal | None = None
        self.numbers: dict[str, Values] = {}
        self._values: dict[str, Values] = {}
        self._markers = {case(m) for m in settings.missing for case in (str, str.lower, str.upper)}
        self._markers |= {m + zeros for m in settings.missing for zeros in (".0", ".00", ",0")}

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

    def times(self, column: str, users: Values) -> tuple[np.ndarray, str | None]:
        """Numbers that put the rows in order, and the order that dates were taken to have."""
        values = self.values(column)
        missing = values.map(lambda texts: texts == "")
        self.table.refuse(column, missing, "is no time; fill it in, or remove the row")
        numeric = are_mostly_numbers(merge(text_statistics(users, values)))
        order, short = self._settings.dates, values.distinct.str.fullmatch(SHORT_DATE).all()
        if short and order in ("day-first", "month-first"):
            apart = values.distinct.str.replace(SHORT_DATE, r"\1-\2-\3", regex=True)
            values = values._replace(distinct=apart)
        elif numeric and not values.distinct.str.fullmatch(NUMBER_LIKE).all():
            self.read_numbers({column: None}, "mend it")
            doubt = "as numbers, and not as dates that end in the year"
            return self.numbers[column].map(np.asarray), doubt if short and not order else None
        return read_dates(self.table, column, values, order)
