"""What the settings say of a table's columns."""

from typing import NamedTuple, Self

import pandas as pd

from fedpersonal.config.own import ColumnType, OwnSettings
from fedpersonal.datasets.own.table import Table, key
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
        required = [settings.label, settings.user, settings.time, settings.group]
        if not settings.site:  # which may lack columns that other sites have
            required += [*settings.drop, *settings.keep, *settings.exact, *settings.categorical]
            required += settings.types
        for name in filter(None, required):
            table.find(name)
        stored = {c for c, kind in table.dtypes.items() if isinstance(kind, pd.CategoricalDtype)}
        roles = cls.named(settings, stored)
        label, user, time = roles[:3]
        if label in (user, time, *roles.drop) or (user and user == time):
            twice = table.names[label if label in (user, time, *roles.drop) else user or ""]
            raise BadInputError(f"`{twice}` is given to two of --user, --label, --time and --drop")
        if label == roles.group:
            raise BadInputError(f"`{table.names[label]}` is given to both --label and --group")
        return roles

    @classmethod
    def named(cls, settings: OwnSettings, categorical: set[str]) -> Self:
        user, time, group = (
            key(name) if name else None for name in (settings.user, settings.time, settings.group)
        )
        drop, keep, exact, given = (
            set(map(key, names))
            for names in (settings.drop, settings.keep, settings.exact, settings.categorical)
        )
        types: dict[str, ColumnType] = dict.fromkeys(categorical | given, "categories")
        types |= {key(name): kind for name, kind in settings.types.items()}
        return cls(key(settings.label or ""), user, time, group, drop, keep, exact, types)

    @property
    def no_inputs(self) -> set[str | None]:
        return {self.user, *self.drop} | {self.group} - {self.time}
