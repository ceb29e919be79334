"""The labelled rows that a fit's folder keeps, so that a model can be made again with more."""

import json
import math
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from fedpersonal import records
from fedpersonal.core.inputs import blank_row
from fedpersonal.datasets.own.codebook import UNKNOWN_LABEL, Codebook
from fedpersonal.datasets.own.dataset import OwnDataset
from fedpersonal.datasets.own.files import Places
from fedpersonal.datasets.own.source import Encoder, Source
from fedpersonal.errors import BadInputError
from fedpersonal.fitting.checksums import REMEDY
from fedpersonal.storage import FORMAT_VERSION, check_format, replace_file

BYTES_AT_ONCE = 2**24
CODED = ["user", "batch", "time", "target", "inputs"]
ADAPT_AGAIN = "restore it, or delete it and run `fedpersonal adapt` on the same files again"


def usable_rows(source: Source, book: Codebook) -> np.ndarray:
    """Those with a user and a label that the fit knows. A history keeps its unknown tokens."""
    usable: np.ndarray = source.labelled & np.array(list(map(bool, source.users)))[source.owner]
    if book.kind == "tokens" or book.target:
        return usable
    return np.asarray(usable & (source.targets(book) != UNKNOWN_LABEL))


def store_rows_of_fit(folder: Path, dataset: OwnDataset) -> None:
    source = dataset.source
    by_user = source.rows_by_user(np.nonzero(usable_rows(source, dataset.book))[0])
    _write(folder / records.ROWS_OF_FIT, encoded_rows(dataset, np.concatenate(by_user)))


def encoded_rows(dataset: OwnDataset, rows: np.ndarray) -> Iterator[pa.Table]:
    """Some at a time. The rows that came in one file are a `batch`, and the fit's is 0."""
    source, users = dataset.source, pa.array(dataset.source.users, pa.string())
    time = source.time if dataset.book.time else None
    for part in np.array_split(rows, len(rows) * dataset.schema.row_bytes // BYTES_AT_ONCE + 1):
        if not len(part):
            continue
        inputs = np.ascontiguousarray(dataset.encode(part), _dtype(dataset.book))
        kind, content = pa.binary(inputs[0].nbytes), [None, pa.py_buffer(inputs)]
        columns = {
            "user": users.take(source.owner[part]),
            "batch": np.zeros(len(part), np.int32),
            "time": np.full(len(part), np.nan) if time is None else time[part].astype(float),
            "target": dataset.targets[part].ravel(),
            "inputs": pa.Array.from_buffers(kind, len(part), content),
        }
        yield pa.table(columns)


def with_cells(rows: pa.Table, cells: pd.DataFrame) -> pa.Table:
    """Coded rows suit one codebook. From their cells, an update codes them for its own."""
    objects = [json.dumps(row, ensure_ascii=False) for row in cells.to_dict("records")]
    return rows.append_column("cells", pa.array(objects, pa.string()))


class StoredRows:
    """The fit's own file never changes. A second one has all the rows that `adapt` added."""

    def __init__(self, folder: Path) -> None:
        self._of_fit, self._added = folder / records.ROWS_OF_FIT, folder / records.ADDED_ROWS

    def of_users(self, users: Collection[str], of_fit: bool) -> pa.Table:
        """In the order in which they came. Without `of_fit`, only the added ones."""
        wanted = [("user", "in", list(users))]
        files = [self._of_fit] * of_fit + [self._added] * self._added.exists()
        return pa.concat_tables(self._read(file, columns=CODED, filters=wanted) for file in files)

    def counts(self, of_fit: bool) -> dict[str, int]:
        """How many rows each user has in one of the files."""
        file = self._of_fit if of_fit else self._added
        if not file.exists():
            return {}
        return dict(self._read(file, columns=["user"])["user"].to_pandas().value_counts().items())

    def cells(self) -> pd.DataFrame:
        """Of the rows that were added to a table, by user."""
        rows = self._read(self._added).to_pandas() if self._added.exists() else pd.DataFrame()
        if "cells" not in rows:
            return pd.DataFrame()
        rows = rows.dropna(subset="cells")
        return pd.DataFrame(list(map(json.loads, rows.cells)), rows.user.array)

    def add(self, rows: pa.Table, replacing: Collection[str]) -> None:
        """As the next batch, in place of what was added for some users."""
        earlier = self._read(self._added) if self._added.exists() else rows[:0]
        batch = np.full(len(rows), earlier["batch"].to_numpy().max(initial=0) + 1, np.int32)
        kept = earlier.filter(~earlier["user"].to_pandas().isin(list(replacing)).to_numpy())
        both = [kept, rows.set_column(1, "batch", [batch])]
        _write(self._added, [pa.concat_tables(both, promote_options="default")])

    def _read(self, file: Path, **which: object) -> pa.Table:
        try:
            version = pq.read_metadata(file).metadata[b"format"]
            check_format({"format": int(version)}, file)
            return pq.read_table(file, page_checksum_verification=True, **which)
        except BadInputError:
            raise
        except (OSError, ValueError, KeyError, TypeError, pa.ArrowException):
            remedy = REMEDY if file == self._of_fit else ADAPT_AGAIN
            raise BadInputError(f"{file} is missing or damaged; {remedy}") from None


def _write(file: Path, parts: Iterable[pa.Table]) -> None:
    content, writer = pa.BufferOutputStream(), None
    for part in parts:
        writer = writer or pq.ParquetWriter(
            content,
            part.schema.with_metadata({"format": str(FORMAT_VERSION)}),
            compression="zstd",
            use_dictionary=["user", "batch"],
            write_statistics=["user"],
            write_page_checksum=True,
        )
        writer.write_table(part)
    if writer:
        writer.close()
        replace_file(file, content.getvalue().to_pybytes())


def inputs_of(rows: pa.Table, book: Codebook) -> np.ndarray:
    packed, width = rows["inputs"].combine_chunks(), math.prod(book.input_shape)
    values = np.frombuffer(packed.buffers()[1], _dtype(book))
    start = packed.offset * width
    return values[start : start + len(rows) * width].reshape(len(rows), *book.input_shape)


def identities(rows: pa.Table, book: Codebook) -> pd.DataFrame:
    """Each row's user, batch and a `key` for what it says. Its lags come from other rows."""
    found: pd.DataFrame = rows.drop_columns("inputs").to_pandas()
    if book.kind == "tokens":  # and so does its window
        return found.assign(key=found.target)
    inputs = inputs_of(rows, book).reshape(len(rows), math.prod(book.input_shape))
    if embedded := book.data_schema.embedded_inputs:  # their last digits depend on the machine
        inputs = inputs.copy()
        inputs[:, embedded] = inputs[:, embedded] > 0
    if book.lags:
        own = [column.name != book.lags.name for column in book.inputs]
        inputs = inputs[:, np.repeat(own, [column.width for column in book.inputs])]
    said = found[["time", "target"]].assign(inputs=[row.tobytes() for row in inputs])
    return found.assign(key=pd.util.hash_pandas_object(said, index=False, categorize=False))


def _dtype(book: Codebook) -> np.dtype:
    return np.dtype(blank_row(book.data_schema).numpy().dtype)


class StoredSource(Source):
    """Stored rows in the place of a file's."""

    kind = "stored"

    def __init__(self, rows: pa.Table) -> None:
        places = Places.of({Path(records.ADDED_ROWS): [0] * len(rows)})
        self._rows, self._targets = rows, rows["target"].to_numpy()
        super().__init__(places, rows["user"].to_pandas(), np.full(len(rows), "stored", object))

    def codebook(self, train: np.ndarray, named: np.ndarray) -> tuple[Codebook, list[str]]:
        raise NotImplementedError("stored rows have the codebook of their fit")

    def encoder(self, codebook: Codebook) -> Encoder:
        inputs = inputs_of(self._rows, codebook)
        return lambda rows: np.asarray(inputs[rows])

    def targets(self, codebook: Codebook) -> np.ndarray:
        return np.array(self._targets)
