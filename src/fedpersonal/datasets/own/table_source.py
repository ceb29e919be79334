"""A table, or a folder of them, as users' rows."""

from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

from fedpersonal.config.own import OwnSettings
from fedpersonal.datasets.own import features
from fedpersonal.datasets.own.calendars import calendar_feature
from fedpersonal.datasets.own.codebook import UNKNOWN_LABEL, Codebook, Column
from fedpersonal.datasets.own.columns import Columns, Times
from fedpersonal.datasets.own.embedding import embedded_feature, tokens_feature
from fedpersonal.datasets.own.evidence import TableEvidence
from fedpersonal.datasets.own.files import user_of
from fedpersonal.datasets.own.formats import read_table
from fedpersonal.datasets.own.frames import texts_of
from fedpersonal.datasets.own.history import History
from fedpersonal.datasets.own.inference import Inference
from fedpersonal.datasets.own.labels import label_type
from fedpersonal.datasets.own.lags import TEST, Lags
from fedpersonal.datasets.own.partitioners import partition
from fedpersonal.datasets.own.reader import Reader
from fedpersonal.datasets.own.roles import Roles
from fedpersonal.datasets.own.source import Encoder, Header, Source, only_user
from fedpersonal.datasets.own.table import Table, key
from fedpersonal.datasets.own.values import Values, places_in
from fedpersonal.errors import BadInputError

_TOTAL = "total", "totals", "grand total", "sum", "average", "mean"
_AFTER_HISTORY = "as just after the user's last known label"


def read_tables(
    files: list[Path], reader: Reader, settings: OwnSettings, fitted: Codebook | None
) -> "TableSource":
    if fitted:
        needed = [column.name for column in fitted.needed]
    else:
        needed = list(filter(None, [settings.label, settings.user]))
        check_settings(settings)
    return TableSource(read_table(files, needed, reader, settings.sheet), settings, fitted)


def check_settings(settings: OwnSettings) -> None:
    if not settings.label:
        raise BadInputError(f"{settings.path} is a table; name the column to predict with --label")
    if not (settings.user or settings.partitioner or settings.site or Path(settings.path).is_dir()):
        raise BadInputError(f"{settings.path}: name the column that tells users apart with --user")


class TableSource(Source):
    """With a `fitted` codebook, only its columns are read, and the labels need not be there.

    Empty rows are then kept too, so that predictions line up with the rows that they are for.
    """

    kind = "table"

    def __init__(self, table: Table, settings: OwnSettings, fitted: Codebook | None) -> None:
        self._settings, notes = settings, list[str]()
        if not fitted:
            table = _without_totals(table.only(table.filled), notes)
        if not len(table):
            raise BadInputError(f"{table.places.files[0]} has no rows")
        self._table, self._label = table, key(settings.label or "")
        self._columns = Columns(table, settings, fitted.decimal if fitted else None)
        self._coded: tuple[Codebook | None, list[features.Feature]] = None, []
        self._roles = None if fitted else Roles.of(table, settings)
        labels = pd.Series("", table.cells.index)
        if self._label in table.names:
            labels = self._columns.values(self._label).by_row()
        self.only_user = only_user(settings, fitted)
        super().__init__(table.places, self._users(may_lack=bool(fitted)), labels)
        self._by_user, self.notes = Values(self.owner, pd.Series(self.users)), notes
        self._times: Times | None = None
        if fitted:
            self._read_fitted(fitted)
            self._read_fitted_times(fitted, notes)
            return
        if settings.time:
            self._times = self._columns.times(key(settings.time), self._by_user)
            self.time, guess = self._times.values, self._times.guess
            notes += [f"`{settings.time}` was read {guess}"] * bool(guess)
        if settings.group:
            self.groups = self._groups(key(settings.group))

    def _groups(self, column: str) -> Values:
        """A row that names no group is one by itself."""
        texts = self._columns.values(column).by_row().reset_index(drop=True)
        alone = texts == ""
        # Under privacy not by its place, which follows from the rows before it.
        names = pd.Index(self.row_keys()) if self._settings.privacy_unit else texts.index
        texts[alone] = "\n" + names[alone].astype(str)
        return Values.of(texts)

    def _users(self, may_lack: bool) -> pd.Series:
        table, settings = self._table, self._settings
        if settings.partitioner:
            return pd.Series(partition(table, settings.partitioner))
        if self.only_user:
            return pd.Series(self.only_user, table.cells.index)
        if settings.user is None:
            owners = [user_of(file, Path(settings.path)) for file in table.places.files]
            return Values(table.places.file, pd.Series(owners)).by_row()
        if may_lack and key(settings.user) not in table.names:
            self.names_users = False
            return pd.Series("", table.cells.index)
        users = table.cells[column := table.find(settings.user)]
        if not may_lack:
            nobody = (users == "").to_numpy()
            table.refuse(column, nobody, "names no user; fill it in, or remove the row")
        return users

    def _read_fitted(self, fitted: Codebook) -> None:
        table = self._table
        for column in fitted.needed if table.omits_missing else ():
            if (column.has_gaps or column.ngrams or column.embedding or column.tokens) and (
                name := key(column.name)
            ) not in table.names:
                table.cells[name], table.names[name] = "", column.name
        numeric = [(table.find(c.name), c.unit, c.scaling) for c in fitted.needed if c.scaling]
        for name, unit, scaling in numeric:
            self._columns.check_percentages(name, unit, scaling.center)
        self._columns.read_numbers({name: unit for name, unit, _ in numeric}, "mend it")

    def _read_fitted_times(self, fitted: Codebook, notes: list[str]) -> None:
        if not fitted.time:
            return
        if (column := key(fitted.time.name)) in self._table.names:
            self.time = self._columns.fitted_times(column, fitted)
        else:
            self.time = np.full(len(self), np.nan)
            notes.append(f"`{fitted.time.name}` is missing, so rows count {_AFTER_HISTORY}")

    @property
    def columns(self) -> Columns:
        return self._columns

    @property
    def header(self) -> Header:
        assert self._roles
        names, roles = self._table.names, self._roles
        inputs = sorted(names.keys() - roles.no_inputs - {roles.label, roles.time})
        return Header(
            kind="table",
            inputs=[names[column] for column in inputs],
            label=names[roles.label],
            time=names[roles.time] if roles.time else None,
            times_are_dates=bool(self._times and self._times.are_dates),
        )

    def row_keys(self) -> np.ndarray:
        return np.asarray(pd.util.hash_pandas_object(self._table.cells, index=False))

    def evidence(self, train: np.ndarray, named: np.ndarray) -> TableEvidence:
        assert self._roles
        return TableEvidence(self._columns, self._roles, self._by_user, self._times, train, named)

    def codebook(self, train: np.ndarray, named: np.ndarray) -> tuple[Codebook, list[str]]:
        inference = Inference(self.evidence(train, named), self._settings)
        return self._as_written(inference.codebook()), inference.notes

    def _as_written(self, book: Codebook) -> Codebook:
        book.decimal = self._columns.decimal
        if self._settings.privacy_unit and book.decimal == "point":
            book.decimal = self._settings.decimal  # or it would show if one user has a fraction
        book.dates = self._times.order if book.time and self._times else None
        return book

    def adopt(self, agreed: Codebook) -> Codebook:
        assert self._roles
        book, here = super().adopt(agreed), self._table.names.keys() - self._roles.no_inputs
        here.discard(self._label)
        book.absent = sorted({c.name for c in book.columns if key(c.name) not in here})
        if book.time and key(book.time.name) != self._roles.time:
            raise BadInputError(f"the sites agreed on --time {book.time.name}; give it here too")
        # This site's categories may lack classes that others have.
        own = label_type(self._table.dtypes.get(self._label))
        if book.labels and own and own.categories is None:
            book.label_type = book.label_type or own
        self._read_fitted(book)
        if book.target:
            self.targets(book)
        return self._as_written(book)

    def _feature(self, column: Column, book: Codebook) -> features.Feature:
        if column.name in book.absent:
            nothing = pd.Series([np.nan if column.scaling else ""])
            values = Values(np.zeros(len(self), np.int32), nothing)
        else:
            name = self._table.find(column.name)
            values = self._columns.numbers[name] if column.scaling else self._columns.values(name)
        if column.scaling:
            return features.numeric_feature(column, values)
        if column.embedding and book.encoder:
            return embedded_feature(book.encoder, values)
        if column.tokens and book.base:
            return tokens_feature(book.base, column, values)
        if column.buckets:
            return features.hashed_feature(column, values)
        feature = features.text_feature if column.ngrams else features.categorical_feature
        return feature(column, values)

    def _features(self, codebook: Codebook) -> list[features.Feature]:
        if self._coded[0] is not codebook:
            self._coded = codebook, [self._feature(column, codebook) for column in codebook.columns]
        return self._coded[1]

    def encoder(self, codebook: Codebook, lags: Lags | None = None) -> Encoder:
        """By default a row's lags are of all earlier labels, here and in the stored history."""
        if codebook.lags and not lags:
            lags = self.lags(codebook, np.full(len(self), TEST))
        found = list(self._features(codebook))
        if (time := codebook.time) and time.parts:
            assert self.time is not None
            times, missing = self.time.copy(), np.isnan(self.time).nonzero()[0]
            if lags:
                times[missing] = lags.last_times(missing) + time.gap
            times[np.isnan(times)] = time.usual
            found.append(calendar_feature(time, times))
        return partial(features.encode, found + (lags.features if lags else []))

    def lags(self, codebook: Codebook, parts: np.ndarray) -> Lags:
        return Lags.of(codebook, self._timed_labels(codebook), parts, self.history)

    def own_history(self, codebook: Codebook) -> History:
        """The rows that have a user, a time and a label that the codebook knows."""
        rows = self._timed_labels(codebook)
        return rows.take(~np.isnan(rows.time + rows.label))

    def _timed_labels(self, codebook: Codebook) -> History:
        assert self.time is not None
        labels = np.full(len(self), np.nan, np.float32)
        if (known := self.labelled & np.array(list(map(bool, self.users)))[self.owner]).any():
            targets = self._targets(codebook)
            if not codebook.target:
                known &= targets != UNKNOWN_LABEL
            labels[known] = targets[known]
        return History(self.users, self.owner.astype(np.int32), self.time, labels)

    def cells(self, codebook: Codebook, label: str, rows: np.ndarray) -> pd.DataFrame:
        """The inputs, time and `label` as they were read, with decimal points and ISO dates."""
        found = {c.name: self._cells(key(c.name), c.unit, rows) for c in codebook.needed}
        if codebook.time and self.time is not None:
            times = self.time[rows]
            dates = codebook.time.are_dates
            found[codebook.time.name] = texts_of(
                pd.Series(pd.to_datetime(times, unit="s").round("us") if dates else times)
            )
        found[label] = self._cells(self._label, codebook.target_unit, rows)
        return pd.DataFrame(found)

    def _cells(self, column: str, unit: str | None, rows: np.ndarray) -> pd.Series:
        if (numbers := self._columns.numbers.get(column)) is None:
            return self._columns.values(column).take(rows).by_row().reset_index(drop=True)
        texts = texts_of(pd.Series(numbers.take(rows).map(np.asarray)))
        return texts.mask(texts != "", texts + "%") if unit == "%" else texts

    def row_notes(self, codebook: Codebook) -> dict[str, np.ndarray]:
        filled = self._table.filled
        notes = [feature.notes.items() for feature in self._features(codebook)]
        if self.time is not None and codebook.time and key(codebook.time.name) in self._table.names:
            timeless = f"the row has no time, so it counts {_AFTER_HISTORY}"
            notes.append({timeless: np.isnan(self.time)}.items())
        return {"the row is empty": ~filled} | {
            n: rows & filled for own in notes for n, rows in own
        }

    def targets(self, codebook: Codebook) -> np.ndarray:
        targets = self._targets(codebook)
        if codebook.target:
            self._columns.check_numbers(self._label, "mend it")
        return targets

    def _targets(self, codebook: Codebook) -> np.ndarray:
        """A quantity that is no number, such as a placeholder in rows to predict, is NaN."""
        if codebook.target is None:
            exact = self._label in map(key, self._settings.exact)
            numbers = places_in(codebook.labels, self.label_names, exact, UNKNOWN_LABEL)
            return np.asarray(numbers[self.label])
        if self._label not in self._columns.numbers:
            self._columns.check_percentages(
                self._label, codebook.target_unit, codebook.target.center
            )
            self._columns.read_numbers({self._label: codebook.target_unit})
        numbers = self._columns.numbers[self._label].map(np.asarray)
        return codebook.target.standard(numbers).astype(np.float32)


def _without_totals(table: Table, notes: list[str]) -> Table:
    """Without the last rows of a file that start with `Total` or `Mean`, where no others do."""
    if not len(table):
        return table
    first = table.cells.iloc[:, 0].str.lower().str.rstrip(":")
    totals = first.isin(_TOTAL).to_numpy()
    last = np.diff(table.places.file, append=-1) != 0
    # One of them may follow another, but the rows of a user called Sum are no totals.
    followed = np.roll(totals, -1)
    repeated = pd.DataFrame({"file": table.places.file[totals], "word": first[totals]}).duplicated()
    if not totals.any() or (totals & ~last & ~followed).any() or repeated.any():
        return table
    notes.append(f"{table.places.name(int(totals.argmax()))} holds totals, and is not used")
    return table.only(~totals)
