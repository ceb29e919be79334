"""A table as a DataFrame of text, whatever it came from. Nothing is interpreted here."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self
from unicodedata import normalize

import numpy as np
import pandas as pd

from fedpersonal.datasets.own import limits
from fedpersonal.datasets.own.files import Places
from fedpersonal.errors import BadInputError
from fedpersonal.settings import nearest

UNNAMED = "(column {})"


@dataclass(frozen=True)
class Table:
    """The columns of `cells` are called `key(name)`, and `names` has their names as written.

    Each file has one of the `separators`, which is "" unless it is CSV. `dtypes` has the types
    that columns were stored with, where the source has types. JSON `omits_missing` values.
    """

    cells: pd.DataFrame
    names: dict[str, str]
    places: Places
    separators: list[str]
    dtypes: dict[str, Any] = field(default_factory=dict)
    omits_missing: bool = False

    @classmethod
    def of(
        cls,
        columns: Sequence[tuple[str, pd.Series]],
        places: Places,
        separator: str = "",
        dtypes: dict[str, Any] | None = None,
    ) -> Self:
        """An empty column without a name is no column."""
        named = [
            (name.strip() or UNNAMED.format(at), texts)
            for at, (name, texts) in enumerate(columns, 1)
            if name.strip() or (texts != "").any()
        ]
        limits.check_columns(len(named), places.files[0])
        for name, count in Counter(key(name) for name, _ in named).items():
            if count > 1:
                raise BadInputError(
                    f"{places.files[0]}: {count} columns are called `{name}`; rename them"
                )
        cells = {key(name): texts.array for name, texts in named}
        return cls(
            pd.DataFrame(cells, index=pd.RangeIndex(len(places.line)), copy=False),
            {key(name): name for name, _ in named},
            places,
            [separator] * len(places.files),
            {key(name): dtype for name, dtype in (dtypes or {}).items()},
        )

    def __len__(self) -> int:
        return len(self.cells)

    def find(self, name: str) -> str:
        if key(name) not in self.names:
            raise no_column(self.places.files[0], name, self.names.values())
        return key(name)

    @property
    def filled(self) -> np.ndarray:
        """Which rows are not empty."""
        return np.asarray((self.cells != "").any(axis=1))

    def only(self, rows: np.ndarray) -> Self:
        if rows.all():
            return self
        places = replace(self.places, file=self.places.file[rows], line=self.places.line[rows])
        return replace(self, cells=self.cells[rows].reset_index(drop=True), places=places)

    def refuse(self, column: str, wrong: np.ndarray, text: str) -> None:
        """Raises for the first `wrong` row, if there is one."""
        if wrong.any():
            raise self.problem(column, int(wrong.argmax()), text)

    def problem(self, column: str, row: int, text: str) -> BadInputError:
        where = f"{self.places.name(row)}, column `{self.names[column]}`"
        return BadInputError(f"{where}: {self.cells[column][row]!r:.60} {text}")


def key(name: str) -> str:
    return " ".join(normalize("NFC", name).split()).casefold()


def no_column(file: Path, name: str, names: Iterable[str]) -> BadInputError:
    hint = nearest(name, [each.strip()[:40] for each in names] or [""])
    return BadInputError(f"{file} has no column `{name}`; {hint[:600]}")


def joined(tables: Sequence[Table]) -> Table:
    """Several files' tables as one."""
    first, *others = tables
    for other in others:
        for column in sorted(first.names.keys() ^ other.names.keys()):
            has, lacks = (first, other) if column in first.names else (other, first)
            raise BadInputError(
                f"{has.places.files[0]} has the column `{has.names[column]}` and "
                f"{lacks.places.files[0]} has not; give all files the same columns"
            )
    return Table(
        pd.concat([table.cells for table in tables], ignore_index=True),
        first.names,
        Places.of({t.places.files[0]: t.places.line for t in tables}, first.places.unit),
        [table.separators[0] for table in tables],
        {
            column: dtype
            for column, dtype in first.dtypes.items()
            if all(str(other.dtypes.get(column)) == str(dtype) for other in others)
        },
        all(table.omits_missing for table in tables),
    )
