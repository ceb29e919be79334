"""A column as its distinct values, and which spellings stand for one category."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from decimal import Context
from typing import Any, NamedTuple, Self
from unicodedata import normalize

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

_NUMBER = re.compile(r"[-+]?(\d+(\.\d*|,\d\d?)?|\.\d+)(e[-+]?\d\d?)?", re.ASCII)
_TRUTH = {"false": "0", "true": "1"}
_TYPOGRAPHY = str.maketrans("’‘\N{EN DASH}\N{MINUS SIGN}", "''--", "\u200b\ufeff\xad")
_EVERY_DIGIT = Context(prec=999)


class Values(NamedTuple):
    """Row i has `distinct[codes[i]]`, so that work on a value is done once."""

    codes: np.ndarray
    distinct: pd.Series

    @classmethod
    def of(cls, values: pd.Series) -> Self:
        codes, distinct = pd.factorize(values, use_na_sentinel=False)
        return cls(codes.astype(np.int32), pd.Series(distinct))

    def map(self, function: Callable[[pd.Series], Any]) -> np.ndarray:
        """`function` of the distinct values, for each row."""
        return np.asarray(np.asarray(function(self.distinct))[self.codes])

    def by_row(self) -> pd.Series:
        return self.distinct.take(self.codes)

    def take(self, rows: np.ndarray) -> Self:
        return self._replace(codes=self.codes[rows])


def matches(texts: pd.Series, pattern: str) -> np.ndarray:
    """Which match in whole. By Arrow, since pandas would leave such patterns to Python's `re`."""
    return np.asarray(pc.match_substring_regex(pa.array(texts), f"^(?:{pattern})$"), bool)


def factorize(texts: Iterable[str]) -> tuple[list[str], np.ndarray]:
    """The distinct texts in order, and each row's place among them."""
    codes, distinct = pd.factorize(pd.Series(texts, dtype="str"), sort=True)
    return distinct.tolist(), codes


def meaning(text: str) -> str:
    """The same for `Rome` and `ROME`, for `1` and `1.00`, and for `true` and `1`."""
    if text.isascii() and text.isdigit():  # as most ids are
        return text.lstrip("0") or "0"
    plain = " ".join(normalize("NFKC", text).casefold().translate(_TYPOGRAPHY).split())
    if _NUMBER.fullmatch(plain):
        return f"{_EVERY_DIGIT.create_decimal(plain.replace(',', '.')).normalize(_EVERY_DIGIT):f}"
    return _TRUTH.get(plain, plain)


def likeness(text: str) -> str:
    """The same for texts that may be slips for one another, though they may also be meant."""
    return meaning(text.rstrip("."))


def look_alike(names: Sequence[str]) -> list[str]:
    counts = Counter(map(likeness, names))
    return [name for name in names if counts[likeness(name)] > 1]


def spellings(counts: pd.Series, exact: bool) -> dict[str, list[str]]:
    """Each category under its commonest spelling, with all its spellings. The commonest first."""
    rows = dict(zip(counts.index.tolist(), counts.tolist(), strict=True))
    groups: dict[str, list[str]] = {}
    for text in sorted(rows, key=lambda text: (-rows[text], text)):
        groups.setdefault(text if exact else meaning(text), []).append(text)
    ordered = sorted(groups.values(), key=lambda own: (-sum(map(rows.__getitem__, own)), own[0]))
    return {own[0]: own for own in ordered}


def places_in(names: Sequence[str], texts: Iterable[str], exact: bool, unknown: int) -> np.ndarray:
    """Where each text stands among `names`: as it is written, or else by its meaning."""
    written = {name: place for place, name in enumerate(names)}
    meant = {} if exact else {meaning(name): place for name, place in written.items()}

    def place(text: str) -> int:
        found = written.get(text, written.get(normalize("NFKC", text)))
        return meant.get(meaning(text), unknown) if found is None else found

    return np.fromiter(map(place, texts), np.int64)
