"""All that a table's codebook is inferred from: of one table here, or merged from several sites."""

from abc import ABC, abstractmethod
from functools import cached_property

import numpy as np

from fedpersonal.config.own import ColumnType, TaskName
from fedpersonal.datasets.own import column_types
from fedpersonal.datasets.own.calendars import time_statistics
from fedpersonal.datasets.own.codebook import LabelType
from fedpersonal.datasets.own.columns import Columns, Times
from fedpersonal.datasets.own.labels import label_type
from fedpersonal.datasets.own.roles import Roles
from fedpersonal.datasets.own.source import check_classes
from fedpersonal.datasets.own.statistics import (
    Statistics,
    merge,
    number_statistics,
    text_statistics,
)
from fedpersonal.datasets.own.values import Values


class Evidence(ABC):
    """Columns go by their keys in `names`. `texts` has those that may be inputs, and the label.

    All is of train rows, but `labels`, which names the classes. `origin` names the data in errors.
    """

    origin: str
    names: dict[str, str]
    roles: Roles
    texts: dict[str, Statistics]
    labels: Statistics
    label_type: LabelType | None
    times: Statistics | None
    times_are_dates: bool
    time_is_number: bool

    def type(self, column: str) -> ColumnType:
        given = self.roles.types.get(column)
        return given or column_types.type_of_texts(self.names[column], self.texts[column])

    def unit(self, column: str) -> str:
        return column_types.unit_of(self.texts[column])

    def check_classes(self, names: list[str]) -> None:
        check_classes(names, self.origin)

    @abstractmethod
    def numbers(self, units: dict[str, str]) -> dict[str, Statistics]:
        """Of these columns, each with its unit. The methods below are for such columns."""

    @abstractmethod
    def check_numbers(self, column: str, remedy: str) -> None:
        """Raises if a cell is neither a number nor missing."""

    @abstractmethod
    def counts_rows(self, column: str) -> bool: ...

    @abstractmethod
    def holds_ids(self, column: str) -> bool: ...

    @abstractmethod
    def task(self) -> TaskName: ...


class TableEvidence(Evidence):
    def __init__(
        self,
        columns: Columns,
        roles: Roles,
        users: Values,
        times: Times | None,
        train: np.ndarray,
        named: np.ndarray,
    ) -> None:
        self._columns, self._users, self._train = columns, users, train
        self._numbers: dict[str, Statistics] = {}
        table = columns.table
        self.origin, self.names, self.roles = str(table.places.files[0]), table.names, roles
        # In the order of their names, so that their order in the file changes nothing.
        used = sorted(self.names.keys() - roles.no_inputs)
        self.texts = {column: self._text_statistics(column, train) for column in used}
        self._named, self.label_type = named, label_type(table.dtypes.get(roles.label))
        self.times_are_dates = bool(times and times.are_dates)
        self.time_is_number = roles.time in columns.numbers
        self.times = (
            time_statistics(users.codes[train], times.values[train], times.are_dates)
            if times
            else None
        )

    @cached_property
    def labels(self) -> Statistics:  # type: ignore[override]
        return self._text_statistics(self.roles.label, self._named)

    def _text_statistics(self, column: str, rows: np.ndarray) -> Statistics:
        values = self._columns.values(column)
        return merge(text_statistics(self._users.take(rows), values.take(rows)))

    def numbers(self, units: dict[str, str]) -> dict[str, Statistics]:
        self._columns.read_numbers(dict(units))
        users, read = self._users.take(self._train), self._columns.numbers
        self._numbers = {
            c: merge(number_statistics(users, read[c].take(self._train))) for c in units
        }
        return self._numbers

    def check_numbers(self, column: str, remedy: str) -> None:
        self._columns.check_numbers(column, remedy)

    def counts_rows(self, column: str) -> bool:
        rows = len(self._columns.table)
        return column_types.counts_rows(self.names[column], self._numbers[column], rows)

    def holds_ids(self, column: str) -> bool:
        return column_types.are_ids(self.names[column], self._numbers[column], self.texts[column])

    def task(self) -> TaskName:
        return column_types.task_of(self._numbers[self.roles.label])
