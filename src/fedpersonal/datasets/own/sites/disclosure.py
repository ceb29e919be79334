"""A site's summary of its rows. What may leave the site is decided here alone."""

import math
from collections.abc import Mapping

import numpy as np
import pandas as pd

from fedpersonal.config.own import ColumnType, OwnSettings
from fedpersonal.datasets.own import column_types, split_source
from fedpersonal.datasets.own.evidence import TableEvidence
from fedpersonal.datasets.own.inference import MIN_ROWS_OF_TITLE, NUMBER_REMEDY
from fedpersonal.datasets.own.pictures import PictureSource
from fedpersonal.datasets.own.sites.summary import (
    MIN_ROWS,
    ColumnSummary,
    ImageSummary,
    NumberSummary,
    SiteSummary,
    TableSummary,
    TimeSummary,
)
from fedpersonal.datasets.own.splits import learned_rows
from fedpersonal.datasets.own.statistics import Statistics
from fedpersonal.datasets.own.table_source import TableSource
from fedpersonal.datasets.own.tokens import TokenSource
from fedpersonal.datasets.own.values import places_in
from fedpersonal.errors import BadInputError

MAX_BLOCKS = 32
# A number counts as no further from the bulk of its column than so many times the bulk's range.
REACH = 2
# Whole numbers from 0 up to this, or without large gaps, may prove to be classes or ids.
MAX_CODE = 100


def summarize(settings: OwnSettings, seed: int) -> SiteSummary:
    """Its errors may quote cells, so they must stay at the site."""
    if not settings.site:
        raise BadInputError("dataset.site: a site needs a name")
    source, splits = split_source(settings, seed)
    train, named = learned_rows(splits)
    summary = SiteSummary(users=len(splits), rows=len(train), labels={})
    if isinstance(source, TableSource):
        table = _Table(source.evidence(train, named), settings)
        summary.table, summary.labels = table.summary(), table.labels()
        return summary
    summary.labels = _common(source.label_counts(named))
    if isinstance(source, TokenSource):
        summary.tokens = source.unit
    if isinstance(source, PictureSource):
        levels = source.levels(train)
        bounds = (
            (-_above(-np.min(levels)), _above(np.max(levels))) if levels[MIN_ROWS - 1 :] else None
        )
        summary.images = ImageSummary(shape=source.shape, grey=source.is_grey(train), levels=bounds)
    return summary


def _above(level: float) -> float:
    """The next power of two, or 0."""
    return float(2 ** np.ceil(np.log2(level))) if level > 0 else 0


def _common(counts: pd.Series) -> dict[str, int]:
    """The commonest first, so that their order tells nothing of the rows'."""
    common = counts[counts >= MIN_ROWS].sort_index().sort_values(ascending=False, kind="stable")
    return {str(value): rows for value, rows in common.head(column_types.MAX_IDS).items()}


def _large(sums: Mapping[str, float]) -> dict[str, float]:
    return {name: float(total) for name, total in sums.items() if total >= MIN_ROWS}


class _Table:
    def __init__(self, evidence: TableEvidence, settings: OwnSettings) -> None:
        self._evidence, self._settings, roles = evidence, settings, evidence.roles
        is_input = (
            evidence.time_is_number and not evidence.times_are_dates
        ) or roles.time in roles.keep
        self._columns = [column for column in evidence.texts if column != roles.time or is_input]
        self._types: dict[str, ColumnType] = {
            column: evidence.type(column)
            for column in self._columns
            if evidence.texts[column].sums["filled"] >= MIN_ROWS
        }
        if roles.label in self._types and settings.task:
            self._types[roles.label] = "numbers" if settings.task == "regression" else "categories"
        # Only other sites may have enough values to show that `5 kg` is a number.
        units = {c: column_types.unit_of(evidence.texts[c], min_values=1) for c in self._types}
        self._units = {
            column: units[column]
            for column, kind in self._types.items()
            if kind == "numbers" or (units[column].isalpha() and column not in roles.types)
        }
        self._numbers = evidence.numbers(self._units)

    def summary(self) -> TableSummary:
        evidence, label = self._evidence, self._evidence.roles.label
        order = (
            evidence.label_type and evidence.label_type.ordered and evidence.label_type.categories
        )
        shared = set(places_in(order or [], self.labels(), exact=False, unknown=-1))
        return TableSummary(
            columns=[self._column(column) for column in self._columns if column != label],
            label=self._column(label),
            label_rows=int(evidence.labels.sums["rows"]),
            task=evidence.task() if self._types.get(label) == "numbers" else None,
            order=[name for place, name in enumerate(order or []) if place in shared],
            time=self._time(),
        )

    def labels(self) -> dict[str, int]:
        label, task = self._evidence.roles.label, self._settings.task
        if self._types.get(label) == "numbers":
            are_classes = self._evidence.task() != "regression" or self._are_codes(label)
            if task == "regression" or not are_classes:
                return {}
        return _common(self._evidence.labels.counts)

    def _column(self, column: str) -> ColumnSummary:
        evidence, name = self._evidence, self._evidence.names[column]
        if not (kind := self._types.get(column)):
            return ColumnSummary(name=name)
        texts, roles = evidence.texts[column], evidence.roles
        if kind == "numbers" and column != roles.label and column not in roles.types:
            kind = "ids" if evidence.holds_ids(column) else kind
        if kind == "numbers":
            evidence.check_numbers(column, NUMBER_REMEDY)
        names_values = {
            "numbers": kind == "numbers" and self._are_codes(column),
            "dates": column in roles.keep,
            "text": texts.distinct <= texts.sums["filled"] / MIN_ROWS_OF_TITLE,
        }.get(kind, True)
        named = names_values and column != roles.label
        values = _common(texts.counts if named else texts.counts[texts.counts.index == ""])
        return ColumnSummary(
            name=name,
            type=kind,
            sums=_large({key: own for key, own in texts.sums.items() if key != "distinct"}),
            values=values,
            withheld=len(texts.counts) - len(values),
            numbers=self._number_summary(column),
        )

    def _are_codes(self, column: str) -> bool:
        numbers = self._numbers[column]
        values = numbers.counts.index.to_numpy()
        small = (values >= 0) & (values < max(MAX_CODE, 3 * len(values)))
        return numbers.share("whole") == 1 and bool(small.all())

    def _number_summary(self, column: str) -> NumberSummary | None:
        numbers = self._numbers.get(column)
        if not numbers or numbers.sums["filled"] < MIN_ROWS:
            return None
        values = _without_outliers(numbers)
        blocks = np.array_split(values, min(len(values) // MIN_ROWS, MAX_BLOCKS))
        means = np.array([block.mean() for block in blocks])
        spread = np.ptp(np.quantile(means, [0.25, 0.75])) or values.std() or abs(means[0]) or 1
        step = 10.0 ** math.floor(math.log10(spread / 10))
        return NumberSummary(
            unit=self._units[column],
            whole=int(numbers.sums["whole"]),
            mean=values.mean(),
            deviations=values.var() * len(values),
            blocks=list(zip((means / step).round() * step, map(len, blocks), strict=True)),
            counts_rows=self._evidence.counts_rows(column),
        )

    def _time(self) -> TimeSummary | None:
        evidence, column = self._evidence, self._evidence.roles.time
        if not (column and evidence.times and (self._settings.calendar or self._settings.lags)):
            return None
        sums = evidence.times.sums if evidence.times.sums["filled"] >= MIN_ROWS else {}
        if sums and sums["gaps"] < MIN_ROWS:
            sums = sums | {"gaps": 0, "log gaps": 0}
        name, counts = evidence.names[column], _common(evidence.times.counts)
        return TimeSummary(name=name, are_dates=evidence.times_are_dates, sums=sums, counts=counts)


def _without_outliers(numbers: Statistics) -> np.ndarray:
    """In order. A sum would give away a value that dwarfs the others, or alone differs."""
    counts = numbers.counts.sort_index()
    values = np.repeat(counts.index.to_numpy(), counts)
    few = min(MIN_ROWS - 1, len(values) // 4)
    low, high = values[few], values[-1 - few]
    return np.asarray(values.clip(low - REACH * (high - low), high + REACH * (high - low)))
