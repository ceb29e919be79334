"""Which columns are numbers, and whether the file writes 1.5 or 1,5."""

import re
from collections.abc import Iterable
from contextlib import suppress

import numpy as np

from fedpersonal.config.own import Decimal
from fedpersonal.datasets.own.cells import Cells, factorize

# Above this share of numbers, the other cells of a column are taken for mistakes.
MOSTLY = 0.9
# So they are beside this many distinct numbers, if those are most of the distinct cells.
MANY = 10
SAMPLE = 2_000
LARGEST = 1e100

_SPACES = " '\N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}\N{THIN SPACE}’"
_UNIT = r"\s*[$€£¥%]?\s*"
_NOISE = str.maketrans({"\N{MINUS SIGN}": "-"} | dict.fromkeys(f"{_SPACES}$€£¥%"))
_MARKS: dict[Decimal, tuple[str, str]] = {"point": (".", ","), "comma": (",", ".")}
_GRAMMARS = {
    decimal: re.compile(
        rf"[-+\N{{MINUS SIGN}}]?{_UNIT}-?"
        rf"((\d+|[1-9]\d{{0,2}}([{group}{_SPACES}]\d{{3}})+)([{mark}]\d*)?|[{mark}]\d+)"
        rf"([eE][-+]?\d+)?{_UNIT}",
        re.ASCII,
    )
    for decimal, (mark, group) in _MARKS.items()
}
_INFINITE = re.compile(r"[-+]?inf(inity)?", re.IGNORECASE)


class Numbers:
    """`decimal` is the user's word. `usual` serves where the file itself shows neither way."""

    def __init__(
        self, cells: Cells, missing: Iterable[str], decimal: Decimal | None, usual: Decimal | None
    ) -> None:
        self._cells, self._given, self._usual = cells, decimal, usual
        self.decimal = decimal
        ways = (str, str.lower, str.upper, "{}.0".format)
        self._markers = {"", *(way(marker) for marker in missing for way in ways)}
        self._missing: dict[str, np.ndarray] = {}

    def missing(self, column: str) -> np.ndarray:
        if column not in self._missing:
            texts = self._cells.columns[column].tolist()
            self._missing[column] = np.fromiter(map(self._markers.__contains__, texts), bool)
        return self._missing[column]

    def sample(self, column: str) -> list[str]:
        texts = self._cells.columns[column][~self.missing(column)]
        found: list[str] = texts[:: len(texts) // SAMPLE + 1].tolist()
        return found

    def is_numeric(self, column: str) -> bool:
        sample = self.sample(column)
        numbers = list(filter(_is_number, sample))
        varied = len(set(numbers)) >= max(MANY, len(set(sample)) / 2)
        return bool(sample) and (varied or len(numbers) >= MOSTLY * len(sample))

    def parse(self, remedies: dict[str, str]) -> dict[str, np.ndarray]:
        """These columns, with NaN where a value is missing. One may show how to read the others.

        Files with different separators come from different programs, and are read apart.
        """
        cells = self._cells
        found = {column: np.empty(len(cells)) for column in remedies}
        for separator in sorted(set(cells.separators)):
            own, rows = cells.of_files(separator), cells.separated_by(separator)
            missing = {column: self.missing(column)[rows] for column in remedies}
            plain = {column: _plain(own.columns[column], missing[column]) for column in remedies}
            decimal = self._given or self._decide(own, separator, plain)
            for column, values in plain.items():
                if values is None or decimal == "comma":
                    values = _parse(
                        own, column, missing[column], decimal or "point", remedies[column]
                    )
                found[column][rows] = values
            self.decimal = self.decimal or decimal
        return found

    def _decide(
        self, cells: Cells, separator: str, plain: dict[str, np.ndarray | None]
    ) -> Decimal | None:
        first: dict[tuple[Decimal, ...], tuple[str, int]] = {}
        for column, values in plain.items():
            for row, text in enumerate(cells.columns[column].tolist()):
                if values is not None and ("point",) in first:
                    break
                if "." in text or "," in text:
                    ways = tuple(way for way, rule in _GRAMMARS.items() if rule.fullmatch(text))
                    # Where commas or JSON separate the cells, 1.234 is a fraction.
                    if len(ways) == 2 and "." in text and separator in (",", ""):
                        continue
                    first.setdefault(ways, (column, row))
        point, comma = first.get(("point",)), first.get(("comma",))
        if point and comma:
            other = f"{cells.columns[point[0]][point[1]]!r} in {cells.places.name(point[1])}"
            raise cells.problem(
                *comma, f"has a decimal comma, but {other} a point; write them alike"
            )
        if point or comma:
            return "point" if point else "comma"
        if unclear := first.get(("point", "comma")):
            mark = _MARKS[self._usual][0] if self._usual else None
            if mark and mark in cells.columns[unclear[0]][unclear[1]]:
                return self._usual
            raise cells.problem(
                *unclear,
                "may be a fraction or have thousands; say which mark is the decimal one, "
                "with --set dataset.decimal=point or dataset.decimal=comma",
            )
        return None


def _plain(texts: np.ndarray, missing: np.ndarray) -> np.ndarray | None:
    """The quick way, for numbers as a program writes them."""
    values = np.full(len(texts), np.nan)
    try:
        values[~missing] = texts[~missing].astype(np.float64)
    except ValueError:
        return None
    sound = (abs(values[~missing]) < LARGEST).all() and not np.strings.count(texts, "_").any()
    return values if sound else None


def _parse(
    cells: Cells, column: str, missing: np.ndarray, decimal: Decimal, remedy: str
) -> np.ndarray:
    (mark, group), grammar = _MARKS[decimal], _GRAMMARS[decimal]
    distinct, codes = factorize(cells.columns[column])
    values = np.full(len(distinct), np.nan)
    for at, text in enumerate(distinct):
        if grammar.fullmatch(text):
            with suppress(ValueError):
                values[at] = float(text.translate(_NOISE).replace(group, "").replace(mark, "."))
    cells.refuse(
        column, ~(abs(values) < LARGEST)[codes] & ~missing, f"is not a finite number; {remedy}"
    )
    return np.where(missing, np.nan, values[codes])


def _is_number(text: str) -> bool:
    return any(grammar.fullmatch(text) for grammar in (*_GRAMMARS.values(), _INFINITE))
