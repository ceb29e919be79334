"""Dates and times, as seconds. A column is read in one order throughout, or refused."""

import re
from contextlib import suppress
from datetime import UTC, datetime
from functools import lru_cache

import numpy as np

from fedpersonal.config.own import DateOrder
from fedpersonal.datasets.own.cells import Cells, factorize

# After a colon only as in a web server's log: a camera writes its dates with colons too.
_CLOCK = re.compile(
    r"(?:^|[\sT]|(?<=/\d{4}):)(\d\d?):(\d\d)(?::(\d\d(?:[.,]\d+)?))?\s*([ap]m\b)?"
    r"\s*(?:Z\b|UTC|GMT)?(?:([-+])(\d\d):?(\d\d)$)?",
    re.IGNORECASE,
)
_FILLER = re.compile(
    r"\b(mon|tue|wed|thu|fri|sat|sun)[a-z]*\b|(?<=\d)(st|nd|rd|th)\b|\b(at|of)\b", re.IGNORECASE
)
_UNMISTAKABLE = [
    *(f"{day} {year}" for day in ("%d %b", "%d %B", "%b %d", "%B %d") for year in ("%Y", "%y")),
    *("%Y %m %d", "%Y %b %d", "%Y %m", "%m %Y", "%b %Y", "%B %Y"),
]
_FORMATS: dict[DateOrder, list[str]] = {
    "day-first": [*_UNMISTAKABLE, "%d %m %Y", "%d %m %y", "%d%m%Y"],
    "month-first": [*_UNMISTAKABLE, "%m %d %Y", "%m %d %y", "%m%d%Y"],
    "year-first": [*_UNMISTAKABLE, "%y %m %d", "%Y%m%d"],
}
_DOTTED = re.compile(r"\d\d?\. ?\d\d?\. ?\d")
# Numbers that would sort wrongly as such.
_NUMBER_LIKE = re.compile(r"(0?[1-9]|1[0-2])\.(19|20)\d\d|[0-3]\d[0-3]\d(19|20)\d\d")


def are_dates(texts: list[str]) -> bool:
    """Plain numbers are not, even where they could be."""
    parts = [_split(text) for text in texts[:50]]
    written_out = all(len(date.split()) == 3 for date, _ in parts)
    return (
        bool(parts)
        and written_out
        and any(all(_day(d, order) is not None for d, _ in parts) for order in _FORMATS)
    )


def hide_dates(texts: list[str]) -> bool:
    return all(map(_NUMBER_LIKE.fullmatch, texts))


def parse_dates(cells: Cells, column: str, given: DateOrder | None) -> np.ndarray:
    """Times without a zone count as UTC."""
    distinct, codes = factorize(cells.columns[column])
    with suppress(ValueError, OverflowError):
        moments = map(datetime.fromisoformat, distinct)
        return np.asarray(
            np.array([m.replace(tzinfo=m.tzinfo or UTC).timestamp() for m in moments])[codes]
        )
    parts = [_split(text) for text in distinct]
    dated = any(date for date, _ in parts)
    orders = [given] if given else ["day-first"] if all(map(_DOTTED.search, distinct)) else _FORMATS
    readings = {
        order: np.array([_day(date, order) if dated else 0 for date, _ in parts], float)
        + [clock for _, clock in parts]
        for order in orders
    }
    best = min(readings, key=lambda order: np.isnan(readings[order][codes]).sum())
    unread = np.logical_and.reduce([np.isnan(each) for each in readings.values()])
    cells.refuse(column, unread[codes], "is no date; write it as 2024-12-31 23:59")
    cells.refuse(
        column, np.isnan(readings[best])[codes], f"is no {best} date; write all dates alike"
    )
    for other, seconds in readings.items():
        if not np.isnan(seconds).any():
            cells.refuse(
                column,
                (seconds != readings[best])[codes],
                f"may be {best} or {other}; say which, as in --set dataset.dates={best}",
            )
    return np.asarray(readings[best][codes])


def _split(text: str) -> tuple[str, float]:
    """The date's words and numbers, and the seconds since its midnight in UTC."""
    seconds = 0.0
    if found := _CLOCK.search(text):
        hour, minute, second, half, sign, *zone = found.groups()
        hours = int(hour) % 12 + 12 * (half.lower() == "pm") if half else int(hour)
        seconds = 3600 * hours + 60 * int(minute) + float((second or "0").replace(",", "."))
        if sign:
            seconds -= int(f"{sign}1") * (3600 * int(zone[0]) + 60 * int(zone[1]))
        text = f"{text[: found.start()]} {text[found.end() :]}"
    return " ".join(re.findall(r"[^-\s/.,:]+", _FILLER.sub("", text))), seconds


@lru_cache(maxsize=2**16)
def _day(date: str, order: DateOrder) -> float | None:
    for style in _FORMATS[order]:
        with suppress(ValueError):
            return datetime.strptime(date, style).replace(tzinfo=UTC).timestamp()
    return None
