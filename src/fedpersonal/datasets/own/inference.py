"""A table's codebook, from the merged statistics of its train rows."""

from typing import Any

import numpy as np

from fedpersonal.config.own import ColumnType, OwnSettings, TaskName
from fedpersonal.datasets.own import column_types, features, labels
from fedpersonal.datasets.own.codebook import Codebook, Column
from fedpersonal.datasets.own.columns import Columns
from fedpersonal.datasets.own.roles import Roles
from fedpersonal.datasets.own.source import check_classes
from fedpersonal.datasets.own.statistics import (
    Statistics,
    merge,
    number_statistics,
    text_statistics,
)
from fedpersonal.datasets.own.values import Values, look_alike, spellings
from fedpersonal.errors import BadInputError
from fedpersonal.schema import Task
from fedpersonal.terminal_text import some

# Days, visits and years lie below this. Time stamps lie above, and only order the rows.
MAX_TIME_AS_INPUT = 10_000
# Texts that recur so often, as the titles of films do, also name things.
MIN_ROWS_OF_TITLE = 10
_REMEDY = "mend it, list it in dataset.missing, or "


class Inference:
    """`notes` tell of the guesses that the codebook does not show."""

    def __init__(
        self,
        columns: Columns,
        roles: Roles,
        users: Values,
        train: np.ndarray,
        settings: OwnSettings,
    ) -> None:
        self._settings = settings
        self._columns, self._roles, self._names = columns, roles, columns.table.names
        self._users, self._train = users, train
        self.notes: list[str] = []
        # In the order of their names, so that their order in the file changes nothing.
        used = sorted(self._names.keys() - {roles.user} - roles.drop)
        self._texts = {column: self._text_statistics(column, train) for column in used}

    def codebook(self, task: TaskName | None, named: np.ndarray) -> Codebook:
        """The classes are those of the `named` rows."""
        roles, names = self._roles, self._names
        types = {
            column: roles.types.get(column) or column_types.type_of_texts(names[column], texts)
            for column, texts in self._texts.items()
        }
        if roles.time and roles.time not in self._columns.numbers.keys() | roles.keep:
            types.pop(roles.time, None)
        label_type = types.pop(roles.label)
        quantity = task == "regression" or (task is None and label_type == "numbers")
        numeric = [column for column, kind in types.items() if kind == "numbers"]
        numeric += [roles.label] * quantity
        units = {column: column_types.unit_of(self._texts[column]) for column in numeric}
        self._columns.read_numbers(dict(units))
        found: dict[str, Column | str] = dict.fromkeys(roles.drop, "as asked")
        for column, kind in types.items():
            types[column], found[column] = self._input(column, kind, units.get(column, ""))
        kept = [own for own in found.values() if isinstance(own, Column)]
        kept += [own for column, kind in types.items() for own in self._titles(column, kind)]
        dropped = {names[c]: why for c in names if isinstance(why := found.get(c), str)}
        if not kept:
            why = "".join(f"; `{name}`: {reason}" for name, reason in dropped.items())
            file = self._columns.table.places.files[0]
            raise BadInputError(f"{file} has no column left to learn from{why[:600]}")
        return Codebook(
            kind="table",
            input_shape=(sum(column.width for column in kept),),
            columns=kept,
            types={names[column]: types[column] for column in names if column in types},
            dropped=dropped,
            decimal=self._columns.decimal,
            **self._outputs(task, named, units.get(roles.label)),
        )

    def _text_statistics(self, column: str, rows: np.ndarray) -> Statistics:
        values = self._columns.values(column)
        return merge(text_statistics(self._users.take(rows), values.take(rows)))

    def _number_statistics(self, column: str) -> Statistics:
        numbers = self._columns.numbers[column].take(self._train)
        return merge(number_statistics(self._users.take(self._train), numbers))

    def _input(self, column: str, kind: ColumnType, unit: str) -> tuple[ColumnType, Column | str]:
        """The column's type, and its inputs or why it has none."""
        name, texts, roles = self._names[column], self._texts[column], self._roles
        may_drop = column not in roles.keep
        if kind == "numbers":
            numbers, guessed = self._number_statistics(column), column not in roles.types
            if may_drop and guessed:
                if column_types.counts_rows(name, numbers, len(self._columns.table)):
                    return "ids", "it counts the rows, which can give the label away"
                if column == roles.time and abs(numbers.share("sum")) > MAX_TIME_AS_INPUT:
                    return "dates", "it holds time stamps, which only order the rows"
            if not (guessed and column_types.are_ids(name, numbers, texts)):
                self._columns.check_numbers(
                    column, f"{_REMEDY}give the column a type in dataset.types"
                )
                return kind, features.numeric_column(name, numbers, texts.sums["rows"], unit)
            kind = "ids"
        if may_drop and kind == "dates":
            return kind, "it holds dates; to split by them, give it to --time"
        sparse = self._settings.sparse
        if kind == "text" and (sparse or self._settings.ngrams) and len(texts.counts) > 1:
            return kind, features.text_column(name, texts, sparse)
        if may_drop and column_types.are_all_different(texts):
            return kind, "nearly every row has another value"
        return kind, self._categorical(column)

    def _categorical(self, column: str) -> Column | str:
        names, exact = self._categories(column, self._texts[column]), column in self._roles.exact
        return features.categorical_column(self._names[column], names, exact, self._settings.sparse)

    def _titles(self, column: str, kind: ColumnType) -> list[Column]:
        texts = self._texts[column]
        recur = 1 < len(texts.counts) <= texts.sums["filled"] / MIN_ROWS_OF_TITLE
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

    def _outputs(
        self, task: TaskName | None, named: np.ndarray, unit: str | None
    ) -> dict[str, Any]:
        """The label has a `unit` if it was read as numbers."""
        label, table = self._roles.label, self._columns.table
        if unit is not None:
            numbers = self._number_statistics(label)
            task = task or column_types.task_of(numbers)
            # Among classes, a word that only test rows have is a label that training never saw.
            if task == "regression" or numbers.sums["filled"] < self._texts[label].sums["filled"]:
                self._columns.check_numbers(label, f"{_REMEDY}set dataset.task=classification")
            if task == "regression":
                target = features.standard_scaling(numbers)
                return {"task": Task.REGRESSION, "target": target, "target_unit": unit}
        names = self._categories(label, self._text_statistics(label, named))
        names = sorted(names if label in self._roles.exact else labels.whole(names))
        check_classes(names, table.places.files[0])
        stored = labels.label_type(table.dtypes.get(label))
        ordered = task == "ordinal" or bool(task is None and stored and stored.ordered)
        return {
            "task": Task.CLASSIFICATION,
            "labels": labels.in_order(names, stored) if ordered else names,
            "ordered": ordered,
            "label_type": stored,
        }
