"""A table, or a folder of them, as users' rows."""

from functools import partial
from pathlib import Path

import numpy as np

from fedpersonal.config.own import OwnSettings
from fedpersonal.datasets.own import columns
from fedpersonal.datasets.own.cells import TEXT, Cells, factorize, key, read_cells
from fedpersonal.datasets.own.codebook import Codebook, Column, Scaling
from fedpersonal.datasets.own.dates import are_dates, parse_dates
from fedpersonal.datasets.own.numbers import Numbers
from fedpersonal.datasets.own.partitioners import partition
from fedpersonal.datasets.own.reading import user_of
from fedpersonal.datasets.own.source import Encoder, Source
from fedpersonal.errors import BadInputError
from fedpersonal.schema import Task

# Whole numbers with more values than this are a quantity, unless they count from 0 or 1.
MOST_NUMBERED_CLASSES = 20
_MEND_CELL = "mend it, or name the column in --drop or in --set dataset.categorical=[...]"


def read_table(files: list[Path], settings: OwnSettings, fitted: Codebook | None) -> "TableSource":
    if fitted:
        needed = [column.name for column in fitted.columns]
        return TableSource(read_cells(files, needed), settings, fitted)
    if not settings.label:
        raise BadInputError(f"{files[0]} is a table; name the column to predict with --label")
    if not (settings.user or settings.partitioner or Path(settings.path).is_dir()):
        raise BadInputError(f"{files[0]}: name the column that tells users apart with --user")
    return TableSource(
        read_cells(files, list(filter(None, [settings.label, settings.user]))), settings, None
    )


class TableSource(Source):
    """With a `fitted` codebook, only its columns are read, and the labels need not be there."""

    kind = "table"

    def __init__(self, cells: Cells, settings: OwnSettings, fitted: Codebook | None) -> None:
        self._cells, self._settings = cells, settings
        self._numbers = Numbers(
            cells, settings.missing, settings.decimal, fitted.decimal if fitted else None
        )
        label = key(settings.label or "") if fitted else cells.find(settings.label or "")
        self._label = label if label in cells.columns else None
        labels = self._texts(label) if self._label else np.full(len(cells), "", TEXT)
        super().__init__(cells.places, self._users(fitted is not None), labels)
        self._dropped: dict[str, str] = {}
        if fitted:
            numeric = [cells.find(column.name) for column in fitted.columns if column.scaling]
            self._values = self._numbers.parse(numeric, "mend it")
        else:
            self._read_columns(label)

    def _users(self, may_lack: bool) -> np.ndarray:
        cells, settings = self._cells, self._settings
        if settings.partitioner:
            return partition(cells, settings.partitioner)
        name = settings.user
        if name is None or (may_lack and key(name) not in cells.columns):
            self.names_users = name is None
            found: np.ndarray = np.array(list(map(user_of, cells.places.files)), TEXT)
            return found.take(cells.places.file)
        users = cells.columns[column := cells.find(name)]
        for row in () if may_lack else np.nonzero(users == "")[0][:1]:
            raise cells.problem(column, row, "names no user; fill it in, or remove the row")
        return users

    def _texts(self, column: str) -> np.ndarray:
        texts = self._cells.columns[column].copy()
        texts[self._numbers.missing(column)] = ""
        return texts

    def _read_columns(self, label: str) -> None:
        cells, settings, numbers = self._cells, self._settings, self._numbers
        user, time = (name and cells.find(name) for name in (settings.user, settings.time))
        asked = {cells.find(name) for name in settings.drop}
        roles = [label, *filter(None, [user, time]), *asked]
        for column in (column for column in roles if roles.count(column) > 1):
            raise BadInputError(
                f"`{cells.names[column]}` is given to two of --user, --label, --time and --drop"
            )
        as_text = {cells.find(name) for name in settings.categorical}
        self._features, numeric = [], []
        for column in (column for column in cells.columns if column not in (label, user, time)):
            sample = numbers.sample(column)
            if column in asked:
                self._dropped[column] = "as asked"
            elif column not in as_text and are_dates(sample):
                self._dropped[column] = "it holds dates; to split by them, give it to --time"
            elif sample or not cells.names[column].startswith("(column "):
                self._features.append(column)
                if column not in as_text and numbers.is_numeric(column):
                    numeric += [] if columns.are_codes(sample) else [column]
        counted = bool(time) and numbers.is_numeric(time or "")
        quantity = settings.task != "classification" and numbers.is_numeric(label)
        quantity &= not columns.are_codes(numbers.sample(label))
        self._values = numbers.parse(numeric + [time] * counted if time else numeric, _MEND_CELL)
        if quantity or settings.task == "regression":
            self._values |= numbers.parse(
                [label], "mend it, or give --set dataset.task=classification"
            )
        if time:
            for row in np.nonzero(numbers.missing(time))[0][:1]:
                raise cells.problem(time, row, "is no time; fill it in, or remove the row")
            self.time = self._values[time] if counted else parse_dates(cells, time, settings.dates)
        for column in numeric:
            if column not in map(key, settings.keep) and columns.counts_rows(
                self._values[column], self.owner
            ):
                self._features.remove(column)
                self._dropped[column] = "it counts the rows, which can give the label away"
        for name in settings.keep:
            cells.find(name)

    def codebook(self, train: np.ndarray, named: np.ndarray) -> Codebook:
        names, kept, dropped = self._cells.names, [], dict(self._dropped)
        for column in self._features:
            if column in self._values:
                found = columns.numeric_column(names[column], self._values[column][train])
            else:
                found = columns.categorical_column(
                    names[column], self._texts(column)[train].tolist()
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
        whole = not (distinct % 1).any() and (numbered or len(distinct) <= MOST_NUMBERED_CLASSES)
        if self._settings.task is None and (whole or len(distinct) <= 2):
            return None
        return Scaling(center=values.mean(), scale=values.std() or 1.0)

    def encoder(self, codebook: Codebook) -> Encoder:
        values = []
        for column in codebook.columns:
            name = self._cells.find(column.name)
            if column.scaling:
                standard = column.scaling.standard(self._values[name])
                values.append(np.arcsinh(standard.clip(-1e300, 1e300)).astype(np.float32))
            else:
                places = {text: place for place, text in enumerate(column.categories)}
                distinct, codes = factorize(self._texts(name))
                values.append(np.array([places.get(t, -1) for t in distinct], np.int32)[codes])
        return partial(columns.encode, codebook.columns, values)

    def targets(self, codebook: Codebook) -> np.ndarray:
        if codebook.target is None:
            return super().targets(codebook)
        assert self._label is not None
        if self._label not in self._values:
            self._values |= self._numbers.parse([self._label], "mend it")
        return codebook.target.standard(self._values[self._label]).astype(np.float32)
