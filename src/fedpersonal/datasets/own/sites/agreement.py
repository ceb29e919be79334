"""One codebook from the sites' summaries. No data is read here, and no error quotes a cell."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TypeVar

import pandas as pd

from fedpersonal.config.own import ColumnType, OwnSettings, TaskName
from fedpersonal.datasets.own import column_types
from fedpersonal.datasets.own.codebook import Codebook, LabelType
from fedpersonal.datasets.own.columns import MAX_FRACTION
from fedpersonal.datasets.own.embedding import with_encoder
from fedpersonal.datasets.own.evidence import Evidence
from fedpersonal.datasets.own.inference import Inference
from fedpersonal.datasets.own.pictures import image_codebook
from fedpersonal.datasets.own.roles import Roles
from fedpersonal.datasets.own.sites.summary import MIN_ROWS, ColumnSummary, SiteSummary
from fedpersonal.datasets.own.statistics import Statistics
from fedpersonal.datasets.own.table import key
from fedpersonal.datasets.own.tokens import token_codebook
from fedpersonal.datasets.own.values import meaning, places_in
from fedpersonal.errors import BadInputError
from fedpersonal.terminal_text import some

T = TypeVar("T")
# A column with more categories than this may well name things that are each site's own.
MAX_TERMS = 5
# Means that differ by this factor suggest centimetres beside millimetres.
UNIT_RATIO = 8


def agree(
    summaries: Mapping[str, SiteSummary], settings: OwnSettings
) -> tuple[Codebook, list[str]]:
    """With notes for the organizer. `summaries` go by the sites' names, whose order has no say."""
    book, notes = _agreed(dict(sorted(summaries.items())), settings)
    return with_encoder(book, settings), notes


def _agreed(sites: dict[str, SiteSummary], settings: OwnSettings) -> tuple[Codebook, list[str]]:
    alike({name: own.kind for name, own in sites.items()}, "the data", "give all one kind")
    labels = _added(own.labels for own in sites.values())
    if all(own.table for own in sites.values()):
        evidence = MergedEvidence(sites, labels, settings)
        inference = Inference(evidence, settings)
        book = inference.codebook()
        return book, evidence.notes + inference.notes
    _check_labels(labels, "class" if any(own.images for own in sites.values()) else "token")
    if images := {name: own.images for name, own in sites.items() if own.images}:
        shapes = {
            name: "{} channel(s) of {} by {}".format(*own.shape) for name, own in images.items()
        }
        alike(shapes, "an image", "give all one size")
        grey, shape = all(own.grey for own in images.values()), next(iter(images.values())).shape
        levels = [level for own in images.values() for level in own.levels or ()]
        return image_codebook(sorted(labels.index), grey, shape, levels, "the sites"), []
    units = {name: own.tokens for name, own in sites.items() if own.tokens}
    unit = alike(units, "what a token is", "say which, as in --set dataset.tokens=lines")
    return token_codebook(labels, unit, settings), []


def alike(by_site: Mapping[str, T], what: str, remedy: str) -> T:
    (site, first), *others = by_site.items()
    for other, own in others:
        if own != first:
            raise BadInputError(
                f"{what} differs: it is {first} at the site `{site}`, and {own} at the site "
                f"`{other}`; {remedy}"
            )
    return first


def _check_labels(labels: pd.Series, what: str) -> None:
    if len(set(map(meaning, labels.index))) < 2:
        raise BadInputError(
            f"a {what} counts only if one site has it in {MIN_ROWS} rows, and fewer than two do; "
            "check --label, or give the sites more rows"
        )


def _summed(parts: Iterable[Mapping[str, float]]) -> dict[str, float]:
    """What no part has is 0."""
    total: dict[str, float] = defaultdict(int)
    for part in parts:
        for name, value in part.items():
            total[name] += value
    return total


def _added(parts: Iterable[Mapping[str, int]]) -> pd.Series:
    counts = _summed(parts)
    return pd.Series(list(counts.values()), pd.Index(list(counts), dtype="str"), dtype=int)


class MergedEvidence(Evidence):
    """What needs the single values to tell, each site has judged, and the sites' rows vote on."""

    origin = "the sites' data"

    def __init__(
        self, sites: dict[str, SiteSummary], labels: pd.Series, settings: OwnSettings
    ) -> None:
        self._rows = {site: own.rows for site, own in sites.items()}
        self._labels = {site: own.labels for site, own in sites.items()}
        self._tables = {site: own.table for site, own in sites.items() if own.table}
        self._settings, first = settings, next(iter(self._tables.values()))
        label = key(first.label.name)
        self._columns: dict[str, dict[str, ColumnSummary]] = defaultdict(dict)
        for site, table in self._tables.items():
            for column, own in {
                **{key(c.name): c for c in table.columns},
                label: table.label,
            }.items():
                self._columns[column][site] = own
        self.names = {c: next(iter(own.values())).name for c, own in sorted(self._columns.items())}
        self._merge_times()
        self.time_is_number = key(self._settings.time or "") in self._columns
        self.roles = Roles.named(self._settings.model_copy(update={"label": label}), set())
        used = sorted(self._columns.keys() - self.roles.no_inputs)
        self.texts = {column: self._texts(column) for column in used}
        self.labels, self.label_type = Statistics({}, labels), self._label_type(labels)
        self.notes = [
            f"`{self.names[column]}` counts as missing at {some(lacking)}"
            for column in self.texts
            if (lacking := [site for site in sites if site not in self._columns[column]])
        ]
        self.notes += [note for column in self.texts for note in self._unlike(column)]
        given = [*settings.keep, *settings.exact, *settings.categorical, *settings.types]
        if unknown := [name for name in given if key(name) not in self.names]:
            self.notes.append(f"the settings name columns that no site gives: {some(unknown)}")

    def _unlike(self, column: str) -> Iterator[str]:
        """Of sites whose values are so unlike the others' that they may write them differently."""
        told, name = self._told(column), self.names[column]
        is_label = column == self.roles.label
        values = {
            site: {meaning(v): v for v in (self._labels[site] if is_label else own.values) if v}
            for site, own in told.items()
            if own.type == "categories" and (is_label or len(own.values) <= MAX_TERMS)
        }
        values = {site: own for site, own in values.items() if len(own) > 1}
        for site, own in values.items():
            others = {value for other in values.keys() - {site} for value in values[other]}
            if others and others.isdisjoint(own):
                yield (
                    f"in `{name}`, {site} has {some(sorted(own.values()))}, which no other site "
                    "has; if others have other words for these, write them alike"
                )
        # Only a mean that is well above 0 tells of the unit.
        apart = {
            site: numbers.mean
            for site, own in told.items()
            if own.type == "numbers" and (numbers := own.numbers) and not numbers.counts_rows
            if numbers.mean > math.sqrt(numbers.deviations / numbers.rows)
        }
        if apart and max(apart.values()) > UNIT_RATIO * min(apart.values()):
            low, high = min(apart, key=apart.__getitem__), max(apart, key=apart.__getitem__)
            yield (
                f"`{name}` is about {apart[low]:,.6g} at {low} and {apart[high]:,.6g} at {high}; "
                "if that is another unit, write it alike"
            )

    def _merge_times(self) -> None:
        times = {site: own.time for site, own in self._tables.items()}
        names = {site: f"`{key(own.name)}`" if own else "not given" for site, own in times.items()}
        alike(names, "the column of times", "give all the same --time")
        found = {site: own for site, own in times.items() if own}
        self.times, self.times_are_dates = None, False
        if found:
            name = next(iter(found.values())).name
            self.names.setdefault(key(name), name)
            self._settings = self._settings.model_copy(update={"time": name})
            kinds = {site: "dates" if own.are_dates else "numbers" for site, own in found.items()}
            self.times_are_dates = alike(kinds, f"the column `{name}`", "write it alike") == "dates"
            if (sums := _summed(own.sums for own in found.values()))["filled"]:
                self.times = Statistics(sums, _added(own.counts for own in found.values()))

    def _label_type(self, labels: pd.Series) -> LabelType | None:
        for table in self._tables.values():
            if table.order and (places_in(table.order, labels.index, False, -1) >= 0).all():
                return LabelType(dtype="str", categories=table.order, ordered=True)
        return None

    def _told(self, column: str) -> dict[str, ColumnSummary]:
        """Of the sites that have enough values."""
        return {site: own for site, own in self._columns[column].items() if own.type}

    def _texts(self, column: str) -> Statistics:
        told = self._told(column)
        sums = _summed(own.sums for own in told.values())
        sums["rows"] = sum(self._rows.values())
        sums["withheld"] = sum(own.withheld for own in told.values())
        counts = _added(own.values for own in told.values())
        if missing := int(sums["rows"] - sums["filled"]):
            counts[""] = missing
        return Statistics(sums, counts)

    def _most(self, column: str, holds: Callable[[str], bool]) -> bool:
        votes: Counter[bool] = Counter()
        for site in self._told(column):
            votes[holds(site)] += self._rows[site]
        return votes[True] > votes[False]

    def type(self, column: str) -> ColumnType:
        told, name, is_label = self._told(column), self.names[column], column == self.roles.label
        if is_label and self._settings.task:
            return "numbers" if self._settings.task == "regression" else "categories"
        if given := self.roles.types.get(column):
            return given
        kinds = {own.type for own in told.values()}
        if all(own.numbers for own in told.values()) and kinds & {"numbers", "ids"}:
            return "numbers"
        if "numbers" in kinds:
            one = next(site for site, own in told.items() if own.type == "numbers")
            other = next(site for site, own in told.items() if not own.numbers)
            held = {"dates": "dates", "ids": "ids"}.get(str(told[other].type), "text")
            setting = "task=classification" if is_label else f"types.{name}=categories"
            remedy = f"write it alike, or give --set dataset.{setting}"
            alike({one: "numbers", other: held}, f"the column `{name}`", remedy)
        found = column_types.type_of_texts(name, self.texts[column])
        return "ids" if found == "numbers" else found

    def unit(self, column: str) -> str:
        numbers = {site: own.numbers for site, own in self._told(column).items() if own.numbers}
        units = {site: f"in {own.unit}" for site, own in numbers.items() if own.unit}
        if "in %" in units.values():
            small = (
                s for s, own in numbers.items() if not own.unit and abs(own.mean) < MAX_FRACTION
            )
            units |= dict.fromkeys(small, "in fractions")
        what = f"the column `{self.names[column]}`"
        return alike(units, what, "write it alike").removeprefix("in ") if units else ""

    def numbers(self, units: dict[str, str]) -> dict[str, Statistics]:
        return {column: self._numbers(column) for column in units}

    def _numbers(self, column: str) -> Statistics:
        parts = [own.numbers for own in self._told(column).values() if own.numbers]
        rows, total = sum(own.rows for own in parts), sum(own.rows * own.mean for own in parts)
        if column == self.roles.label and not rows:
            raise BadInputError(f"no site has {MIN_ROWS} train rows with a label")
        sums = {
            "filled": rows,
            "whole": sum(own.whole for own in parts),
            "sum": total,
            "deviations": sum(o.deviations + o.rows * (o.mean - total / rows) ** 2 for o in parts),
        }
        blocks = [block for own in parts for block in own.blocks]
        sizes = pd.Series([size for _, size in blocks], [mean for mean, _ in blocks], dtype=int)
        return Statistics(sums, sizes.groupby(level=0).sum())

    def check_numbers(self, column: str, remedy: str) -> None:
        """Each site checks its own cells."""

    def counts_rows(self, column: str) -> bool:
        told = self._told(column).values()
        return bool(told) and all(own.numbers and own.numbers.counts_rows for own in told)

    def holds_ids(self, column: str) -> bool:
        return self._most(column, lambda site: self._columns[column][site].type == "ids")

    def task(self) -> TaskName:
        tasks = {site: table.task for site, table in self._tables.items()}
        meant = pd.Series([meaning(name) for name in self.labels.counts.index], dtype=object)
        classes = pd.to_numeric(meant, errors="coerce").dropna()
        if self._most(self.roles.label, lambda site: tasks[site] == "regression"):
            return "regression"
        # A count with a long tail looks like a few classes at a small site.
        named = self.labels.counts.sum() / sum(own.label_rows for own in self._tables.values())
        distinct = max(own.withheld for own in self._columns[self.roles.label].values())
        if distinct > max(classes.nunique(), 2) and named < column_types.MOSTLY:
            self.notes.append(
                "the label is taken for a quantity, since many of its values are rare at every "
                "site (for classes, --set dataset.task=classification)"
            )
            return "regression"
        # A site may have too few of the classes to see that they are ordered.
        whole = float((classes % 1 == 0).all()) * MIN_ROWS * len(classes)
        sums = {"filled": MIN_ROWS * len(classes), "whole": whole}
        task = column_types.task_of(Statistics(sums, pd.Series(MIN_ROWS, classes.unique())))
        return "classification" if task == "regression" and whole else task

    def check_classes(self, names: list[str]) -> None:
        _check_labels(self.labels.counts, "class")
        super().check_classes(names)
