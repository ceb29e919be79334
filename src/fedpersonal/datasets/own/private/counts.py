"""Noisy histograms of some columns. All of one user or row together has a length of at most 1."""

from collections.abc import Iterator
from statistics import NormalDist
from typing import Annotated, Literal

import numpy as np
import pandas as pd
import torch
from pydantic import BaseModel, ConfigDict, Field

from fedpersonal.datasets.own.dates import are_dates
from fedpersonal.datasets.own.numbers import are_numbers
from fedpersonal.datasets.own.source import Source
from fedpersonal.datasets.own.splits import Split
from fedpersonal.datasets.own.statistics import MIN_WORDS_OF_PHRASE
from fedpersonal.datasets.own.table import key
from fedpersonal.datasets.own.table_source import TableSource
from fedpersonal.datasets.own.values import matches
from fedpersonal.privacy.noise import Noise
from fedpersonal.schema import Role

KINDS = "word", "phrase", "date", "number", "small whole number", "missing"
MAX_SMALL = 20
# Of one user's values in one column, only so many count: its commonest.
MAX_VALUES = 500


class Histogram(BaseModel):
    """Of a column's KINDS of cells, of its numbers between `edges`, or of its values by name."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    column: str
    of: Literal["kinds", "numbers", "values"]
    edges: Annotated[list[float], Field(max_length=1000)] = []

    @property
    def bins(self) -> list[str]:
        """Values have none that are known beforehand."""
        if self.of == "numbers":
            return [str(at) for at in range(len(self.edges) - 1)]
        return list(KINDS) if self.of == "kinds" else []


# For each histogram, the weight of each bin or value.
Counts = list[dict[str, float]]


def threshold(histograms: int, noise_multiplier: float, delta: float) -> float:
    """What a value that only one user has passes with a chance of `delta` at most, over all of its
    values (Gopi et al. 2020)."""
    spread = -NormalDist().inv_cdf(delta / (histograms * MAX_VALUES))
    return 1 + noise_multiplier * spread


def clean_counts(
    source: Source, splits: dict[str, Split], unit: str, asked: list[Histogram]
) -> list[pd.Series]:
    """Before the noise, of train and validation rows. A site may lack a column."""
    learned = (own for own in splits.values() if own.role is Role.TRAINING)
    rows = np.concatenate([part for own in learned for part in (own.train, own.validation)])
    units, found = source.owner[rows] if unit == "user" else rows, []
    for histogram, bins in zip(asked, _bins(source, asked), strict=True):
        cells = pd.DataFrame({"unit": units, "bin": bins[rows]}).dropna()
        counts = cells.groupby(["unit", "bin"]).size().sort_values(ascending=False, kind="stable")
        counts = counts.groupby(level="unit").head(MAX_VALUES)
        # By roots, a user's rarer values get more of its weight, and so more of them are selected.
        weights = counts**0.5 if histogram.of == "values" else counts
        lengths = np.sqrt((weights**2).groupby(level="unit").transform("sum") * len(asked))
        sums = (weights / lengths).groupby(level="bin").sum()
        found.append(sums if histogram.of == "values" else sums.reindex(histogram.bins).fillna(0))
    return found


def noisy_counts(
    clean: list[pd.Series], asked: list[Histogram], multiplier: float, delta: float, noise: Noise
) -> Counts:
    """A value is named only if its noisy weight is over the threshold."""
    least = threshold(len(asked), multiplier, delta)
    weights = torch.from_numpy(np.concatenate([own.to_numpy(float) for own in clean]))
    noisy = noise.added({"": weights}, multiplier)[""].float().split(list(map(len, clean)))
    return [
        {
            str(name): weight
            for name, weight in zip(own.index, found.tolist(), strict=True)
            if histogram.of != "values" or weight > least
        }
        for histogram, own, found in zip(asked, clean, noisy, strict=True)
    ]


def _bins(source: Source, asked: list[Histogram]) -> Iterator[np.ndarray]:
    """For each histogram and row, with None where the row counts for nothing."""
    if not isinstance(source, TableSource):
        yield from [np.array(source.label_names, object)[source.label]] * len(asked)
        return
    header, time = source.header, key(source.header.time or "")
    here = {key(name) for name in [*header.inputs, header.label, header.time] if name}
    wanted = {key(each.column) for each in asked if each.of == "numbers"} & here - {time}
    read = source.columns.any_numbers(sorted(wanted))
    for histogram in asked:
        if (column := key(histogram.column)) not in here:
            yield np.full(len(source), None)
        elif histogram.of == "values":
            yield source.columns.values(column).map(lambda texts: texts.to_numpy(object))
        elif histogram.of == "kinds":
            yield source.columns.values(column).map(_kinds)
        else:
            numbers = np.asarray(source.time) if column == time else read[column].map(np.asarray)
            places = np.searchsorted(histogram.edges[1:-1], numbers, "right")
            names = np.array([*histogram.bins, None], object)
            yield names[np.where(np.isnan(numbers), -1, places)]


def _kinds(texts: pd.Series) -> np.ndarray:
    """Codes with leading zeros are words."""
    numbers = are_numbers(texts) & ~matches(texts, r"0\d+")
    rules = {
        "missing": texts == "",
        "small whole number": matches(texts, rf"-?(1?\d|{MAX_SMALL})([.,]0+)?"),
        "number": numbers,
        "date": are_dates(texts.mask(numbers, "")),
        "phrase": texts.str.count(" ") + 1 >= MIN_WORDS_OF_PHRASE,
    }
    return np.select([np.asarray(own, bool) for own in rules.values()], list(rules), "word")
