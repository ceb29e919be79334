"""Which columns are numbers, and whether the file writes 1.5 or 1,5."""

import re
from collections.abc import Iterable
from typing import Literal

import numpy as np

from fedpersonal.datasets.own.cells import TEXT, Cells, factorize

Decimal = Literal["point", "comma"]

# Above this share of numbers, the other cells of a column are taken for mistakes.
MOSTLY = 0.9
SAMPLE = 2_000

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
        self._cells, self.decimal, self._usual = cells, decimal, usual
        ways = (str, str.lower, str.upper)
        self._markers = {"", *(way(marker) for marker in missing for way in ways)}
        self._shown: dict[Decimal, tuple[str, int]] = {}

    def missing(self, column: str) -> np.ndarray:
        texts = self._cells.columns[column]
        found: np.ndarray = np.logical_or.reduce([texts == marker for marker in self._markers])
        return found

    def sample(self, column: str) -> list[str]:
        texts = self._cells.columns[column][~self.missing(column)]
        found: list[str] = texts[:: len(texts) // SAMPLE + 1].tolist()
        return found

    def is_numeric(self, column: str) -> bool:
        sample = self.sample(column)
        return bool(sample) and sum(map(_is_number, sample)) >= MOSTLY * len(sample)

    def parse(self, columns: list[str], remedy: str) -> dict[str, np.ndarray]:
        """NaN where a value is missing. All at once, since one column may show how to read all."""
        plain = {column: self._plain(column) for column in columns}
        for column in columns:
            texts = self._cells.columns[column]
            if plain[column] is None:
                self._note_marks(column, texts.tolist())
            elif "point" not in self._shown and np.strings.count(texts, ".").any():
                self._note_marks(column, texts.tolist(), until="point")
        self.decimal = self.decimal or self._decide(columns)
        as_written = self.decimal != "comma"
        return {
            column: values if values is not None and as_written else self._parse(column, remedy)
            for column, values in plain.items()
        }

    def _plain(self, column: str) -> np.ndarray | None:
        """The quick way, for numbers as a program writes them."""
        texts, missing = self._cells.columns[column], self.missing(column)
        values = np.full(len(texts), np.nan)
        try:
            values[~missing] = texts[~missing].astype(np.float64)
        except ValueError:
            return None
        sound = np.isfinite(values[~missing]).all() and not np.strings.count(texts, "_").any()
        return values if sound else None

    def _note_marks(self, column: str, texts: list[str], until: Decimal | None = None) -> None:
        for row, text in enumerate(texts):
            if "." in text or "," in text:
                ways = [way for way, grammar in _GRAMMARS.items() if grammar.fullmatch(text)]
                if len(ways) == 1:
                    self._shown.setdefault(ways[0], (column, row))
                if until in self._shown:
                    return

    def _decide(self, columns: list[str]) -> Decimal | None:
        cells, shown = self._cells, self._shown
        if len(shown) > 1:
            column, row = shown["point"]
            other = f"{cells.columns[column][row]!r} in {cells.places.name(row)}"
            raise cells.problem(
                *shown["comma"], f"has a decimal comma, but {other} a point; write them alike"
            )
        if shown or self._usual == "comma":
            return next(iter(shown), "comma")
        # Where commas separate the cells, 1.234 is a fraction. After a semicolon it may be 1234.
        for column in columns:
            for mark in ",." if cells.separator == ";" else ",":
                has_mark = np.strings.find(cells.columns[column], mark) >= 0
                for row in np.nonzero(has_mark)[0][:1]:
                    if _is_number(cells.columns[column][row]):
                        raise cells.problem(
                            column,
                            row,
                            "may be a fraction or have thousands; say which mark is the decimal "
                            "one, with --set dataset.decimal=point or dataset.decimal=comma",
                        )
        return None

    def _parse(self, column: str, remedy: str) -> np.ndarray:
        decimal = self.decimal or "point"
        (mark, group), grammar = _MARKS[decimal], _GRAMMARS[decimal]
        distinct, codes = factorize(self._cells.columns[column].astype(TEXT))
        values, wrong = np.full(len(distinct), np.nan), np.zeros(len(distinct), bool)
        for at, text in enumerate(distinct):
            if grammar.fullmatch(text):
                values[at] = float(text.translate(_NOISE).replace(group, "").replace(mark, "."))
            wrong[at] = not np.isfinite(values[at]) and text not in self._markers
        for row in np.nonzero(wrong[codes])[0][:1]:
            raise self._cells.problem(column, row, f"is not a finite number; {remedy}")
        found: np.ndarray = values[codes]
        return found


def _is_number(text: str) -> bool:
    return any(grammar.fullmatch(text) for grammar in (*_GRAMMARS.values(), _INFINITE))
