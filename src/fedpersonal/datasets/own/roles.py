"""What each column of a table is for, as far as its text and the user's word tell."""

from typing import NamedTuple, Self

from fedpersonal.config.own import OwnSettings
from fedpersonal.datasets.own.cells import Cells
from fedpersonal.datasets.own.dates import are_dates
from fedpersonal.datasets.own.numbers import Numbers
from fedpersonal.errors import BadInputError


class Roles(NamedTuple):
    """The settings' columns, as keys of the table."""

    label: str
    user: str | None
    time: str | None
    drop: set[str]
    keep: set[str]
    categorical: set[str]

    @classmethod
    def of(cls, cells: Cells, settings: OwnSettings) -> Self:
        label = cells.find(settings.label or "")
        user, time = (cells.find(name) if name else None for name in (settings.user, settings.time))
        drop, keep, categorical = (
            set(map(cells.find, names))
            for names in (settings.drop, settings.keep, settings.categorical)
        )
        if label in (user, time, *drop) or (user and user == time):
            twice = cells.names[label if label in (user, time, *drop) else user or ""]
            raise BadInputError(f"`{twice}` is given to two of --user, --label, --time and --drop")
        return cls(label, user, time, drop, keep, categorical)


def sort_columns(
    cells: Cells, numbers: Numbers, roles: Roles
) -> tuple[dict[str, str], list[str], list[str]]:
    """Those that are dropped, with why; the features; and those of them that are numbers."""
    dropped, features, numeric = {}, [], []
    for column in cells.columns:
        sample = numbers.sample(column)
        nothing = not sample and cells.names[column].startswith("(column ")
        if nothing or column in (roles.label, roles.user, roles.time):
            continue
        if column in roles.drop:
            dropped[column] = "as asked"
        elif column not in roles.keep | roles.categorical and are_dates(sample):
            dropped[column] = "it holds dates; to split by them, give it to --time"
        else:
            features.append(column)
            if column not in roles.categorical and numbers.is_numeric(column):
                numeric.append(column)
    return dropped, features, numeric
