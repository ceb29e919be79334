"""A table's codebook, from the merged statistics of its train rows."""

from typing import Any

from fedpersonal.config.own import ColumnType, OwnSettings
from fedpersonal.datasets.own import column_types, features, labels
from fedpersonal.datasets.own.calendars import time_of
from fedpersonal.datasets.own.codebook import Codebook, Column, LagInputs
from fedpersonal.datasets.own.evidence import Evidence
from fedpersonal.datasets.own.statistics import Statistics
from fedpersonal.datasets.own.values import look_alike, places_in, spellings
from fedpersonal.errors import BadInputError
from fedpersonal.schema import Task
from fedpersonal.terminal_text import some

# Days, visits and years lie below this. Time stamps lie above, and are no quantity.
MAX_TIME_AS_INPUT = 10_000
# Texts that recur so often, as the titles of films do, also name things.
MIN_ROWS_OF_TITLE = 10
MAX_CLASSES_OF_LAGS = 10
_REMEDY = "mend it, list it in dataset.missing, or "
NUMBER_REMEDY = f"{_REMEDY}give the column a type in dataset.types"


class Inference:
    """`notes` tell of the guesses that the codebook does not show."""

    def __init__(self, evidence: Evidence, settings: OwnSettings) -> None:
        self._evidence, self._settings = evidence, settings
        self._roles, self._names, self._texts = evidence.roles, evidence.names, evidence.texts
        self._numbers: dict[str, Statistics] = {}
        self.notes: list[str] = []

    def codebook(self) -> Codebook:
        roles, names, task = self._roles, self._names, self._settings.task
        types = {column: self._evidence.type(column) for column in self._texts}
        if roles.time and not self._evidence.time_is_number and roles.time not in roles.keep:
            types.pop(roles.time, None)
        label_type = types.pop(roles.label)
        quantity = task == "regression" or (task is None and label_type == "numbers")
        numeric = [column for column, kind in types.items() if kind == "numbers"]
        numeric += [roles.label] * quantity
        units = {column: self._evidence.unit(column) for column in numeric}
        self._numbers = self._evidence.numbers(units)
        found: dict[str, Column | str] = dict.fromkeys(roles.drop, "as asked")
        for column, kind in types.items():
            types[column], found[column] = self._input(column, kind, units.get(column, ""))
        kept = [own for own in found.values() if isinstance(own, Column)]
        kept += [own for column, kind in types.items() for own in self._titles(column, kind)]
        book = Codebook(
            kind="table",
            input_shape=(),
            columns=kept,
            types={names[column]: types[column] for column in names if column in types},
            dropped={names[c]: why for c in names if isinstance(why := found.get(c), str)},
            **self._outputs(units.get(roles.label)),
        )
        self._add_time(book)
        book.input_shape = (sum(own.width for own in book.inputs),)
        if not book.inputs:
            why = "".join(f"; `{name}`: {reason}" for name, reason in book.dropped.items())
            origin = self._evidence.origin
            raise BadInputError(f"{origin} has no column left to learn from{why[:600]}")
        return book

    def _input(self, column: str, kind: ColumnType, unit: str) -> tuple[ColumnType, Column | str]:
        """The column's type, and its inputs or why it has none."""
        name, texts, roles = self._names[column], self._texts[column], self._roles
        may_drop, evidence = column not in roles.keep, self._evidence
        if kind == "numbers":
            numbers, guessed = self._numbers[column], column not in roles.types
            if may_drop and guessed:
                if evidence.counts_rows(column):
                    return "ids", "it counts the rows, which can give the label away"
                if column == roles.time and abs(numbers.share("sum")) > MAX_TIME_AS_INPUT:
                    return "dates", "it holds time stamps, which only order the rows"
            if not (guessed and evidence.holds_ids(column)):
                evidence.check_numbers(column, NUMBER_REMEDY)
                return kind, features.numeric_column(name, numbers, texts.sums["rows"], unit)
            kind = "ids"
        if may_drop and kind == "dates":
            return kind, "it holds dates; to split by them, give it to --time"
        sparse = self._settings.sparse
        reads_text = sparse or self._settings.ngrams or self._settings.chosen_encoder
        if kind == "text" and reads_text and texts.distinct > 1:
            return kind, features.text_column(name, texts, sparse)
        if may_drop and column_types.are_all_different(texts):
            return kind, "nearly every row has another value"
        return kind, self._categorical(column)

    def _categorical(self, column: str) -> Column | str:
        texts, exact = self._texts[column], column in self._roles.exact
        names = self._categories(column, texts)
        name, withheld = self._names[column], texts.distinct > len(texts.counts)
        return features.categorical_column(name, names, exact, self._settings.sparse, withheld)

    def _titles(self, column: str, kind: ColumnType) -> list[Column]:
        texts = self._texts[column]
        recur = 1 < texts.distinct <= texts.sums["filled"] / MIN_ROWS_OF_TITLE
        found = kind == "text" and self._settings.sparse and recur and self._categorical(column)
        return [found] if isinstance(found, Column) else []

    def _categories(self, column: str, texts: Statistics) -> list[str]:
        """The commonest first."""
        name, groups = self._names[column], spellings(texts.counts, column in self._roles.exact)
        if merged := [" = ".join(own) for own in groups.values() if own[1:]]:
            self.notes.append(
                f"in `{name}`, these count as one: {some(merged)} "
                "(to keep them apart, name the column in dataset.exact)"
            )
        if len(groups) <= column_types.MAX_CATEGORIES and (alike := look_alike(sorted(groups))):
            self.notes.append(f"in `{name}`, these look alike, and are kept apart: {some(alike)}")
        return list(groups)

    def _outputs(self, unit: str | None) -> dict[str, Any]:
        """The label has a `unit` if it was read as numbers."""
        label, evidence, task = self._roles.label, self._evidence, self._settings.task
        if unit is not None:
            numbers = self._numbers[label]
            task = task or evidence.task()
            # Among classes, a word that only test rows have is a label that training never saw.
            if task == "regression" or numbers.sums["filled"] < self._texts[label].sums["filled"]:
                evidence.check_numbers(label, f"{_REMEDY}set dataset.task=classification")
            if task == "regression":
                target = features.standard_scaling(numbers)
                return {"task": Task.REGRESSION, "target": target, "target_unit": unit}
        names = self._categories(label, evidence.labels)
        names = sorted(names if label in self._roles.exact else labels.whole(names))
        evidence.check_classes(names)
        stored = evidence.label_type
        ordered = task == "ordinal" or bool(task is None and stored and stored.ordered)
        return {
            "task": Task.CLASSIFICATION,
            "labels": labels.in_order(names, stored) if ordered else names,
            "ordered": ordered,
            "label_type": stored,
        }

    def _add_time(self, book: Codebook) -> None:
        evidence, roles, settings = self._evidence, self._roles, self._settings
        if not (roles.time and evidence.times and (settings.calendar or settings.lags)):
            return
        name = self._names[roles.time]
        book.time = time_of(
            name,
            evidence.times,
            evidence.times_are_dates,
            calendar=settings.calendar and roles.time not in roles.drop,
            trend=not any(column.scaling for column in book.columns if column.name == name),
        )
        if book.time.parts and name in book.dropped:
            del book.dropped[name], book.types[name]
        if settings.lags:
            book.lags = self._lags(book)

    def _lags(self, book: Codebook) -> LagInputs:
        label, count = self._roles.label, len(book.labels)
        classes: list[int] = []
        if count > 2:
            exact = label in self._roles.exact
            commonest = list(spellings(self._evidence.labels.counts, exact))[:MAX_CLASSES_OF_LAGS]
            classes = sorted(places_in(book.labels, commonest, exact, -1).tolist())
        return LagInputs(
            name=f"earlier {self._names[label]}",
            count=self._settings.lags,
            classes=classes,
            width=len(classes) + (count <= 2 or book.ordered),
            names_last=self._settings.sparse and count > MAX_CLASSES_OF_LAGS,
        )
