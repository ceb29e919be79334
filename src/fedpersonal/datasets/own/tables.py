"""A table, or a folder of them, as users' rows."""

import re
from functools import partial
from pathlib import Path
from unicodedata import normalize

import numpy as np

from fedpersonal.config.own import OwnSettings
from fedpersonal.datasets.own import columns
from fedpersonal.datasets.own.cells import TEXT, Cells, factorize, key, read_cells
from fedpersonal.datasets.own.codebook import Codebook, Column, Scaling
from fedpersonal.datasets.own.dates import hide_dates, parse_dates
from fedpersonal.datasets.own.files import user_of
from fedpersonal.datasets.own.numbers import Numbers
from fedpersonal.datasets.own.partitioners import partition
from fedpersonal.datasets.own.roles import Roles, sort_columns
from fedpersonal.datasets.own.source import Encoder, Source
from fedpersonal.errors import BadInputError
from fedpersonal.schema import Task

# Whole numbers with more values than this are a quantity, unless they count from 0 or 1.
MAX_NUMBERED_CLASSES = 20
_MEND_CELL = (
    "mend it, list it in dataset.missing, or name the column in --drop or dataset.categorical"
)


def read_table(files: list[Path], settings: OwnSettings, fitted: Codebook | None) -> "TableSource":
    if fitted:
        needed = [column.name for column in fitted.columns]
        return TableSource(read_cells(files, needed), settings, fitted)
    if not settings.label:
        raise BadInputError(f"{files[0]} is a table; name the column to predict with --label")
    if not (settings.user or settings.partitioner or Path(settings.path).is_dir()):
        raise BadInputError(f"{files[0]}: name the column that tells users apart with --user")
    needed = list(filter(None, [settings.label, settings.user]))
    return TableSource(read_cells(files, needed), settings, None)


class TableSource(Source):
    """With a `fitted` codebook, only its columns are read, and the labels need not be there."""

    kind = "table"

    def __init__(self, cells: Cells, settings: OwnSettings, fitted: Codebook | None) -> None:
        self._cells, self._settings = cells, settings
        usual = fitted.decimal if fitted else None
        self._numbers = Numbers(cells, settings.missing, settings.decimal, usual)
        label = key(settings.label or "") if fitted else cells.find(settings.label or "")
        self._label = label if label in cells.columns else None
        labels = self._texts(label) if self._label else np.full(len(cells), "", TEXT)
        super().__init__(cells.places, self._users(fitted is not None), _whole(labels))
        if fitted:
            self._add_absent(fitted)
            numeric = [cells.find(column.name) for column in fitted.columns if column.scaling]
            self._values = self._numbers.parse(dict.fromkeys(numeric, "mend it"))
        else:
            self._read_columns(label)

    def _users(self, may_lack: bool) -> np.ndarray:
        cells, settings = self._cells, self._settings
        if settings.partitioner:
            return partition(cells, settings.partitioner)
        if settings.user is None:
            owners = [user_of(file, Path(settings.path)) for file in cells.places.files]
            return np.array(owners, TEXT).take(cells.places.file)
        if may_lack and key(settings.user) not in cells.columns:
            self.names_users = False
            return np.full(len(cells), "", TEXT)
        users = cells.columns[column := cells.find(settings.user)]
        if not may_lack:
            cells.refuse(column, users == "", "names no user; fill it in, or remove the row")
        return users

    def _add_absent(self, fitted: Codebook) -> None:
        """JSON leaves out the key of a missing value, perhaps in every row."""
        cells = self._cells
        for column in fitted.columns if set(cells.separators) == {""} else ():
            if column.flags_missing or "" in column.categories:
                cells.columns.setdefault(key(column.name), np.full(len(cells), "", TEXT))
                cells.names.setdefault(key(column.name), column.name)

    def _texts(self, column: str) -> np.ndarray:
        texts = self._cells.columns[column].copy()
        texts[self._numbers.missing(column)] = ""
        return texts

    def _categories(self, column: str) -> np.ndarray:
        """Without differences that cannot be seen, such as no-break spaces."""
        distinct, codes = factorize(self._texts(column))
        return np.array([normalize("NFKC", text) for text in distinct], TEXT).take(codes)

    def _read_columns(self, label: str) -> None:
        cells, numbers = self._cells, self._numbers
        roles = Roles.of(cells, self._settings)
        self._dropped, self._features, numeric = sort_columns(cells, numbers, roles)
        remedies, task, time = dict.fromkeys(numeric, _MEND_CELL), self._settings.task, roles.time
        quantity = numbers.is_numeric(label) and not columns.are_codes(numbers.sample(label))
        if task == "regression" or (task is None and quantity):
            remedies[label] = (
                "mend it, list it in dataset.missing, or set dataset.task=classification"
            )
        if time and numbers.is_numeric(time) and not hide_dates(numbers.sample(time)):
            remedies[time] = "mend it"
        self._values = numbers.parse(remedies)
        if time:
            cells.refuse(time, numbers.missing(time), "is no time; fill it in, or remove the row")
            order = self._settings.dates
            self.time = self._values[time] if time in remedies else parse_dates(cells, time, order)
        for column in numeric:
            if column not in roles.keep and columns.counts_rows(self._values[column], self.owner):
                self._features.remove(column)
                self._dropped[column] = (
                    "it counts the rows, which can give the label away (see dataset.keep)"
                )
            elif columns.are_codes(numbers.sample(column)):
                del self._values[column]

    def codebook(self, train: np.ndarray, named: np.ndarray) -> Codebook:
        names, kept, dropped = self._cells.names, [], dict(self._dropped)
        for column in sorted(self._features):  # so that their order in the file changes nothing
            if column in self._values:
                found = columns.numeric_column(names[column], self._values[column][train])
            else:
                found = columns.categorical_column(
                    names[column], self._categories(column)[train].tolist()
                )
            if isinstance(found, Column):
                kept.append(found)
            else:
                dropped[column] = found
        reasons = {names[column]: dropped[column] for column in names if column in dropped}
        if not kept:
            why = "".join(f"; `{name}`: {reason}" for name, reason in reasons.items())
            raise BadInputError(
                f"{self.places.files[0]} has no column left to learn from{why[:600]}"
            )
        target = self._target(train)
        return Codebook(
            kind="table",
            task=Task.REGRESSION if target else Task.CLASSIFICATION,
            input_shape=(sum(column.width for column in kept),),
            labels=[] if target else self.classes(named),
            target=target,
            columns=kept,
            dropped=reasons,
            decimal=self._numbers.decimal,
        )

    def _target(self, train: np.ndarray) -> Scaling | None:
        """None for classes."""
        if self._label not in self._values:
            return None
        values = self._values[self._label][train]
        distinct = np.unique(values)
        numbered = distinct[0] in (0, 1) and (np.diff(distinct) == 1).all()
        whole = not (distinct % 1).any() and (numbered or len(distinct) <= MAX_NUMBERED_CLASSES)
        repeating = len(values) >= 2 * len(distinct)
        if self._settings.task is None and ((whole and repeating) or len(distinct) <= 2):
            return None
        return Scaling(center=values.mean(), scale=values.std() or 1.0)

    def encoder(self, codebook: Codebook) -> Encoder:
        values = []
        for column in codebook.columns:
            name = self._cells.find(column.name)
            if column.scaling:
                standard = column.scaling.standard(self._values[name])
                values.append(np.arcsinh(standard).astype(np.float32))
            else:
                values.append(self._places(column))
        return partial(columns.encode, codebook.columns, values)

    def _places(self, column: Column) -> np.ndarray:
        """Each row's among the categories, or -1. A spreadsheet may have made `true` TRUE."""
        places = {text: place for place, text in enumerate(column.categories)}
        folded = {text.casefold(): place for text, place in places.items()}
        distinct, codes = factorize(self._categories(self._cells.find(column.name)))
        found = [places.get(text, folded.get(text.casefold(), -1)) for text in distinct]
        return np.asarray(np.array(found, np.int32)[codes])

    def unknown_values(self, codebook: Codebook) -> dict[str, np.ndarray]:
        return {c.name: self._places(c) < 0 for c in codebook.columns if c.categories}

    def targets(self, codebook: Codebook) -> np.ndarray:
        if codebook.target is None:
            return super().targets(codebook)
        assert self._label is not None
        if self._label not in self._values:
            self._values |= self._numbers.parse({self._label: "mend it"})
        return codebook.target.standard(self._values[self._label]).astype(np.float32)


def _whole(labels: np.ndarray) -> np.ndarray:
    """Where a program has written the class 1 as 1.0, they are one class."""
    distinct, codes = factorize(labels)
    found = [re.fullmatch(r"(-?\d+|)([.,]0)?", text) for text in distinct]
    return np.array([each[1] for each in found if each], TEXT).take(codes) if all(found) else labels
