"""Dates and times, as seconds. A column is read in one order throughout, or refused."""

from collections.abc import Iterable
from functools import partial

import numpy as np
import pandas as pd

from fedpersonal.config.own import DateOrder
from fedpersonal.datasets.own.table import Table
from fedpersonal.datasets.own.values import Values, matches

# A camera writes its dates with colons too, and a web server's log has one before the hour.
_CLOCK = (
    r"^(?P<before>|.*?(?:[\st]|[/a-z]\d{4}:))"
    r"(?P<clock>\d\d?:\d\d(?::\d\d(?:[.,]\d+)?)?\s*(?:[ap]\.?m\b\.?)?\s*(?:z\b|utc|gmt)?"
    r"(?:[-+]\d\d(?::?\d\d)?$)?)(?P<after>.*)$"
)
_FILLER = r"\b(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*|at|of)\b|(\d)(?:st|nd|rd|th|t)\b"
_CLOCKS = [
    clock.format(seconds) + zone
    for clock in ("%H:%M{}", "%I:%M{}%p")
    for seconds in (":%S", "", ":%S.%f")
    for zone in ("", "%z")
]
_UNMISTAKABLE = [
    *(f"{day} {year}" for day in ("%d %b", "%d %B", "%b %d", "%B %d") for year in ("%Y", "%y")),
    *("%Y %m %d", "%Y %b %d", "%Y %B %d", "%Y %m", "%m %Y", "%b %Y", "%B %Y", "%G w%V %u"),
]
_DAYS: dict[DateOrder, list[str]] = {
    "day-first": ["%d %m %Y", "%d %m %y", "%d%m%Y", *_UNMISTAKABLE],
    "month-first": ["%m %d %Y", "%m %d %y", "%m%d%Y", *_UNMISTAKABLE],
    "year-first": ["%y %m %d", "%Y%m%d", *_UNMISTAKABLE],
}
_WRITTEN_OUT = r"(\d\d?|\d{4}|[a-z]{3,9}) (\d\d?|[a-z]{3,9}) \d{1,4}"
# Numbers that would sort wrongly as such.
NUMBER_LIKE = r"(0?[1-9]|1[0-2])\.(19|20)\d\d|[0-3]\d[0-3]\d(19|20)\d\d"
# As 311224, perhaps without its first zero. Such a number may as well start with its year.
SHORT_DATE = r"^(0?[1-9]|[12]\d|3[01])(0[1-9]|[12]\d|3[01])(\d\d)$"


def are_dates(texts: pd.Series) -> np.ndarray:
    """With a day, a month and a year. Plain numbers are not, even where they could be."""
    found = np.zeros(len(texts), bool)
    possible = matches(texts, r"\D{0,24}\d{1,4}\D.{2,40}")
    if not possible.any():
        return found
    # Time stamps are many, and their days few.
    stamped = matches(texts, r"\d{4}-\d\d-\d\d[ T]\d\d:\d\d(:\d\d(\.\d+)?)?(Z|[-+]\d\d:\d\d)?")
    shorter = Values.of(texts.mask(stamped, texts.str.slice(0, 10))[possible])
    days, _ = _split(shorter.distinct)
    formats = dict.fromkeys(each for own in _DAYS.values() for each in own)
    seconds = days.map(lambda own: _seconds(own.where(own.str.fullmatch(_WRITTEN_OUT)), formats))
    found[possible] = ~np.isnan(seconds)[shorter.codes]
    return found


def are_compact_dates(texts: pd.Series) -> bool:
    """As 20241231."""
    possible = texts.str.fullmatch(r"(19|20)\d{6}").all()
    return bool(possible) and not np.isnan(_seconds(texts, ["%Y%m%d"])).any()


def unix_seconds(numbers: np.ndarray) -> np.ndarray | None:
    """If they may be seconds since 1970, or thousandths, millionths or billionths of them."""
    low, high = np.nanmin(numbers), np.nanmax(numbers)
    units = (unit for unit in (1, 1e3, 1e6, 1e9) if 3e8 <= low / unit <= high / unit < 2**32)
    return next((numbers / unit for unit in units), None)


def read_dates(
    table: Table, column: str, values: Values, given: DateOrder | None, usual: DateOrder | None
) -> tuple[np.ndarray, DateOrder | None]:
    """With their order, where another would have been possible. No zone counts as UTC.

    `given` is the user's word. `usual`, a fit's, serves where the dates allow several orders.
    """
    texts = values.distinct
    if texts.str.match(r"\d{4}").all() and not np.isnan(iso := _seconds(texts, ["ISO8601"])).any():
        return iso[values.codes], None
    days, clocks = _split(texts)
    time = clocks.map(partial(_seconds, formats=_CLOCKS)) - _seconds(pd.Series(["0"]), ["%H"])
    if (days.distinct == "").all():
        table.refuse(column, np.isnan(time)[values.codes], "is no time; write it as 23:59")
        return time[values.codes], None
    dotted = texts.str.contains(r"(?:^|\D)\d\d?\. ?\d\d?\. ?\d").all()
    orders: list[DateOrder] = [given] if given else ["day-first"] if dotted else list(_DAYS)
    readings = {
        order: (days.map(partial(_seconds, formats=_DAYS[order])) + time)[values.codes]
        for order in orders
    }
    unread = {order: np.isnan(seconds) for order, seconds in readings.items()}
    if usual and usual in orders and not unread[usual].any():
        return readings[usual], None
    best = min(orders, key=lambda order: unread[order].sum())
    table.refuse(column, np.all([*unread.values()], 0), "is no date; write it as 2024-12-31 23:59")
    table.refuse(column, unread[best], f"is no {best} date; write all dates alike")
    for other in (order for order in orders if not unread[order].any()):
        doubt = f"may be {best} or {other}; say which, as in --set dataset.dates={best}"
        table.refuse(column, readings[other] != readings[best], doubt)
    return readings[best], best if dotted or any(map(np.any, unread.values())) else None


def _split(texts: pd.Series) -> tuple[Values, Values]:
    """Each one's day, as words with spaces between them, and its time of day."""
    texts = texts.str.lower().str.replace("[\xa0\u202f]", " ", regex=True)
    clocks = texts.str.replace(_CLOCK, r"\2", regex=True).where(texts.str.match(_CLOCK), "0:00")
    clocks = clocks.str.replace(r"\s|z|utc|gmt|\.(m)\.?", r"\1", regex=True).str.replace(",", ".")
    days = Values.of(texts.str.replace(_CLOCK, r"\1 \3", regex=True))
    words = days.distinct.str.replace(_FILLER, r"\1", regex=True).str.replace("sept ", "sep ")
    words = words.str.replace(r"^(\d\d?)([a-z]{3})(\d)", r"\1 \2 \3", regex=True)  # as SAS writes
    words = words.str.replace(r"[-\s/.,:年月日]+", " ", regex=True).str.strip()
    weeks = words.str.replace(r"( w\d\d)$", r"\1 1", regex=True)
    return days._replace(distinct=weeks), Values.of(clocks)


def _seconds(texts: pd.Series, formats: Iterable[str]) -> np.ndarray:
    """By the first format that fits each, or NaN."""
    seconds = np.full(len(texts), np.nan)
    readable = texts.str.contains(r"\d").to_numpy()  # pandas would read `now` and `today`
    for each in formats:
        if (left := readable & np.isnan(seconds)).any():
            moments = pd.to_datetime(texts[left], format=each, errors="coerce", utc=True)
            seconds[left] = (moments - pd.Timestamp(0, unit="s", tz="UTC")).dt.total_seconds()
    return seconds
