"""Dates and times, as seconds."""

import re
import warnings
from datetime import UTC, datetime
from typing import Literal

import numpy as np
from dateutil import parser

from fedpersonal.datasets.own.cells import Cells, factorize

Order = Literal["day-first", "month-first"]

_NUMERIC = re.compile(r"(\d\d?)([-/.])\s?(\d\d?)\2\s?(\d{4}|\d\d)\b")
_LOOKS_LIKE = re.compile(
    r"\d{1,4}([-/.])\s?\d\d?\1\s?\d{1,4}([\sT,]+\d.*)?|\d\d?:\d\d(:\d\d\S*)?( ?[ap]m)?"
    r"|(?=.*\d\d.*).*\b(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\b.*\d\d.*",
    re.IGNORECASE,
)
_DEFAULT = datetime(2000, 1, 1)


def are_dates(texts: list[str]) -> bool:
    return bool(texts) and all(
        _LOOKS_LIKE.fullmatch(text) and _seconds(text, False) is not None for text in texts[:50]
    )


def parse_dates(cells: Cells, column: str, order: Order | None) -> np.ndarray:
    """Times without a zone count as UTC."""
    distinct, codes = factorize(cells.columns[column])

    def first_row(at: int) -> int:
        return int((codes == at).argmax())

    numeric = {
        at: (int(found[1]), int(found[3]), found[2])
        for at, text in enumerate(distinct)
        if (found := _NUMERIC.match(text))
    }
    if order is None:
        if any(first > 12 or mark == "." for first, _, mark in numeric.values()):
            order = "day-first"
        elif any(second > 12 for _, second, _ in numeric.values()):
            order = "month-first"
    for at, (first, second, _) in numeric.items():
        if order is None and first != second:
            raise cells.problem(
                column,
                first_row(at),
                "may have the day or the month first; "
                "say which, with --set dataset.dates=day-first or dataset.dates=month-first",
            )
        if (second if order == "day-first" else first) > 12:
            raise cells.problem(column, first_row(at), f"is no {order} date; write all dates alike")
    seconds = np.empty(len(distinct))
    for at, text in enumerate(distinct):
        if (value := _seconds(text, at in numeric and order == "day-first")) is None:
            raise cells.problem(column, first_row(at), "is no date; write it as 2024-12-31 23:59")
        seconds[at] = value
    found_seconds: np.ndarray = seconds[codes]
    return found_seconds


def _seconds(text: str, day_first: bool) -> float | None:
    try:
        try:
            moment = datetime.fromisoformat(text)  # a hundred times quicker
        except ValueError:
            with warnings.catch_warnings(action="error"):  # as for a zone that it does not know
                moment = parser.parse(text, default=_DEFAULT, dayfirst=day_first)
        return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
    except (ValueError, OverflowError, Warning):
        return None
