"""What a row's time itself gives: a trend, and of a date its weekday, season and hour."""

from collections import Counter
from collections.abc import Callable

import numpy as np
import pandas as pd

from fedpersonal.datasets.own.codebook import HARMONICS, Time
from fedpersonal.datasets.own.features import Feature, standard_scaling
from fedpersonal.datasets.own.statistics import Statistics

DAY, YEAR = 86_400, 31_556_952
# In fewer months a season is only the trend again, unless they are spread over a year or more.
MIN_MONTHS, MIN_DEVIATION = 6, YEAR / 4
# The trend is about straight within so many standard deviations, and flattens beyond.
STRAIGHT = 4


def time_statistics(owner: np.ndarray, times: np.ndarray, are_dates: bool) -> Statistics:
    """`counts` are of rows by month, by weekday and by hour."""
    order = np.lexsort((times, owner))
    gaps = np.diff(times[order])[np.diff(owner[order]) == 0]
    sums = {
        "filled": len(times),
        "sum": times.sum(),
        "squares": np.square(times).sum(),
        "gaps": (gaps > 0).sum(),
        "log gaps": np.log(gaps[gaps > 0]).sum(),
    }
    counts: dict[str, int] = {}
    if are_dates:
        dates = pd.DatetimeIndex(times.astype("datetime64[s]"))
        # The weekday of a monthly or yearly figure means nothing.
        weekdays = dates.day_of_week[~dates.is_month_start & ~dates.is_month_end]
        for part, own in {"month": dates.month, "weekday": weekdays, "hour": dates.hour}.items():
            counts |= {f"{part} {value}": rows for value, rows in own.value_counts().items()}
    return Statistics({name: float(own) for name, own in sums.items()}, pd.Series(counts))


def time_of(name: str, times: Statistics, are_dates: bool, calendar: bool, trend: bool) -> Time:
    """Only what varies is an input."""
    plain = Statistics(times.sums, pd.Series())
    deviation = plain.mean_and_deviation()[1]
    values = Counter(value.split()[0] for value in times.counts.index)
    varying = {
        "trend": trend and (times.sums["gaps"] > 0 or deviation > 1e-6 * abs(times.share("sum"))),
        "weekday": values["weekday"] > 1,
        "season": values["month"] >= (2 if deviation >= MIN_DEVIATION else MIN_MONTHS),
        "hour": values["hour"] > 1,
    }
    return Time(
        name=name,
        are_dates=are_dates,
        scaling=standard_scaling(plain),
        gap=np.exp(times.sums["log gaps"] / max(times.sums["gaps"], 1)),
        parts=[part for part, varies in varying.items() if varies and calendar],
    )


def calendar_feature(time: Time, times: np.ndarray) -> Feature:
    def trend(own: np.ndarray) -> np.ndarray:
        return np.asarray(STRAIGHT * np.arcsinh(time.scaling.standard(own) / STRAIGHT))

    parts: dict[str, Callable[[np.ndarray], np.ndarray]] = {
        "trend": trend,
        "weekday": lambda own: (own // DAY + 3) % 7 == np.arange(7),  # 1970 began on a Thursday
        "season": lambda own: _waves(own % YEAR / YEAR),
        "hour": lambda own: _waves(own % DAY / DAY),
    }
    return Feature(
        lambda rows: np.hstack([parts[part](times[rows, None]) for part in time.parts]), {}
    )


def _waves(phases: np.ndarray) -> np.ndarray:
    angles = 2 * np.pi * phases * np.arange(1, HARMONICS + 1)
    return np.hstack([np.sin(angles), np.cos(angles)])
