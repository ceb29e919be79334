"""Texts as numbers, and whether a file writes 1.5 or 1,5."""

import string

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from pandas.api.types import is_numeric_dtype

from fedpersonal.config.own import Decimal
from fedpersonal.datasets.own.table import Table
from fedpersonal.datasets.own.values import Values, matches

MAX_NUMBER = 1e100
SIGNS = "$€£¥₹₩₽₺₪%"
# Each way's decimal mark, and its mark between thousands.
_MARKS: dict[Decimal, tuple[str, str]] = {"point": (".", ","), "comma": (",", ".")}
_GRAMMARS = {
    decimal: rf"([-+]?\s*[{SIGNS}]?|[{SIGNS}]\s*-)\s*"
    rf"((\d+|[1-9]\d{{0,2}}([{group} ']\d{{3}})+)([{mark}]\d*)?|[{mark}]\d+)"
    rf"([eE][-+]?\d+)?\s*[{SIGNS}]?"
    for decimal, (mark, group) in _MARKS.items()
}
_TYPOGRAPHY = str.maketrans(
    "\N{MINUS SIGN}\N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}\N{THIN SPACE}’\uff0e\uff0d",
    "-   '.-",
) | {0xFF10 + int(digit): digit for digit in string.digits}


def plain(texts: pd.Series, unit: str | None = None) -> pd.Series:
    """With the keyboard's digits and marks, and without a `unit` such as kg."""
    if not texts.str.isascii().all():
        texts = texts.str.translate(_TYPOGRAPHY)
    return texts.str.removesuffix(unit).str.strip() if unit and unit not in SIGNS else texts


def are_numbers(texts: pd.Series) -> np.ndarray:
    return matches(plain(texts), "|".join([*_GRAMMARS.values(), r"[-+]?(?i:inf(inity)?)"]))


def signs_of(texts: pd.Series) -> np.ndarray:
    """Each one's currency or percent sign, or ""."""
    signs = np.full(len(texts), "")
    if (signed := matches(texts, f".*[{SIGNS}].*")).any():
        signs[signed] = texts[signed].str.replace(f"[^{SIGNS}]", "", regex=True)
    return signs


def read_numbers(
    table: Table, columns: dict[str, Values], given: Decimal | None, usual: Decimal | None
) -> tuple[dict[str, Values], Decimal | None]:
    """The columns with NaN where there is no number, and the decimal mark that they show.

    `given` is the user's word. `usual` serves where the file itself shows neither way. Files with
    different separators come from different programs, and are read apart.
    """
    typed = {column for column in columns if is_numeric_dtype(table.dtypes.get(column, "str"))}
    written = {column: values for column, values in columns.items() if column not in typed}
    separators, groups = np.unique(table.separators, return_inverse=True)
    groups = groups.astype(np.int32)[table.places.file]
    marks = [
        given or _decimal_mark(table, written, groups == group, separator, usual)
        for group, separator in enumerate(separators)
    ]

    def read(column: str, texts: Values) -> Values:
        ways: list[Decimal] = ["point" if column in typed else mark or "point" for mark in marks]
        numbers = np.concatenate([_parse(texts.distinct, way) for way in ways])
        return Values(texts.codes + groups * len(texts.distinct), pd.Series(numbers))

    found = {column: read(column, texts) for column, texts in columns.items()}
    return found, next(filter(None, marks), None)


def _parse(texts: pd.Series, decimal: Decimal) -> np.ndarray:
    mark, group = _MARKS[decimal]
    valid = pa.array(texts.where(matches(texts, _GRAMMARS[decimal])))
    bare = pc.replace_substring_regex(valid, rf"[\s'{SIGNS}{group}]", "")
    numbers = np.asarray(pc.replace_substring(bare, mark, ".").cast(pa.float64()))
    return np.where(abs(numbers) < MAX_NUMBER, numbers, np.nan)


def _decimal_mark(
    table: Table,
    columns: dict[str, Values],
    rows: np.ndarray,
    separator: str,
    usual: Decimal | None,
) -> Decimal | None:
    """One column may show how to read the others."""
    first: dict[str, tuple[str, int]] = {}
    for column, values in columns.items():
        all_text = isinstance(table.dtypes.get(column), pd.StringDtype)
        for way, shows in _evidence(values.distinct, "," if all_text else separator).items():
            if (showing := shows[values.codes] & rows).any():
                first.setdefault(way, (column, int(showing.argmax())))
    if "point" in first and "comma" in first:
        column, row = first["point"]
        other = f"{table.cells[column][row]!r} in {table.places.name(row)}"
        raise table.problem(
            *first["comma"], f"has a decimal comma, but {other} a point; write them alike"
        )
    if "point" in first or "comma" in first:
        return "point" if "point" in first else "comma"
    if "either" not in first:
        return None
    column, row = first["either"]
    if usual and _MARKS[usual][0] in table.cells[column][row]:
        return usual
    raise table.problem(
        column,
        row,
        "may be a fraction or have thousands; say which mark is the decimal one, "
        "with --set dataset.decimal=point or dataset.decimal=comma",
    )


def _evidence(texts: pd.Series, separator: str) -> dict[str, np.ndarray]:
    """Which texts can be read only with a point, only with a comma, or differently with either."""
    point, comma = (matches(texts, grammar) for grammar in _GRAMMARS.values())
    dotted, has_comma = (texts.str.contains(mark, regex=False).to_numpy() for mark in ".,")
    # Where commas separate the cells, 1.234 is a fraction unless a cell shows otherwise.
    # Where cells have types, it may have been stored as a number, unless all are text.
    return {
        "point": point & (~comma | (dotted & (separator == ""))),
        "comma": comma & ~point,
        "either": point & comma & (has_comma | (dotted & (separator != ","))),
    }
