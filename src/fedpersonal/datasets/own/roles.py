"""What the settings say of a table's columns."""

from typing import NamedTuple, Self

import pandas as pd

from fedpersonal.config.own import ColumnType, OwnSettings
from fedpersonal.datasets.own.table import Table
from fedpersonal.errors import BadInputError


class Roles(NamedTuple):
    """The settings' columns, as keys of the table. A DataFrame's categories count as a setting."""

    label: str
    user: str | None
    time: str | None
    group: str | None
    drop: set[str]
    keep: set[str]
    exact: set[str]
    types: dict[str, ColumnType]

    @classmethod
    def of(cls, table: Table, settings: OwnSettings) -> Self:
        label = table.find(settings.label or "")
        user, time, group = (
            table.find(name) if name else None
            for name in (settings.user, settings.time, settings.group)
        )
        drop, keep, exact, categorical = (
            set(map(table.find, names))
            for names in (settings.drop, settings.keep, settings.exact, settings.categorical)
        )
        if label in (user, time, *drop) or (user and user == time):
            twice = table.names[label if label in (user, time, *drop) else user or ""]
            raise BadInputError(f"`{twice}` is given to two of --user, --label, --time and --drop")
        if label == group:
            raise BadInputError(f"`{table.names[label]}` is given to both --label and --group")
        categorical |= {
            c for c, kind in table.dtypes.items() if isinstance(kind, pd.CategoricalDtype)
        }
        types: dict[str, ColumnType] = dict.fromkeys(categorical, "categories")
        types |= {table.find(name): kind for name, kind in settings.types.items()}
        return cls(label, user, time, group, drop, keep, exact, types)

    @property
    def no_inputs(self) -> set[str | None]:
        return {self.user, *self.drop} | {self.group} - {self.time}
