"""Sources whose cells have types, as a Table: a DataFrame, Parquet and JSON.

Their values become the text that a CSV file would hold, so that one table reads alike in all.
"""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any, TextIO

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from pandas.api.types import infer_dtype, is_float_dtype, is_integer_dtype

from fedpersonal.datasets.own import limits
from fedpersonal.datasets.own.files import Places, as_text
from fedpersonal.datasets.own.reader import parse_json, parsing
from fedpersonal.datasets.own.table import Table
from fedpersonal.errors import BadInputError

MAX_NESTING = 8
RECORDS_AT_ONCE = 2**14
# A float holds every whole number up to this.
MAX_WHOLE = 2**53
_NESTED = dict, list, tuple, np.ndarray


def from_frame(frame: pd.DataFrame, file: Path) -> Table:
    """An index with a name is a column too."""
    levels = [name for name in frame.index.names if name is not None and name not in frame.columns]
    frame = frame.reset_index(levels) if levels else frame
    names = [".".join(filter(None, map(str, n))) if isinstance(n, tuple) else str(n) for n in frame]
    frame = frame.set_axis(names, axis=1).reset_index(drop=True)
    places = Places.of({file: np.arange(len(frame)) + 1}, "row")
    # Only the types are inferred: as floats, which a gap would make of them, long ids lose digits.
    dtypes = dict(zip(names, frame.infer_objects().dtypes, strict=True))
    return Table.of(list(_flat_columns(frame, file)), places, dtypes=dtypes)


def read_parquet(content: bytes, file: Path) -> Table:
    with parsing(file, "Parquet", pa.ArrowException):
        stored = pq.ParquetFile(pa.BufferReader(content))
        rows, columns = stored.metadata.num_rows, stored.metadata.num_columns
        limits.check_columns(columns, file)
        limits.check(rows * columns, limits.MAX_CELLS, f"{file}: the number of cells", "use fewer")
        return from_frame(stored.read().to_pandas(integer_object_nulls=True), file)


def read_json(text: TextIO, file: Path, is_array: bool) -> Table:
    """One array of objects, or an object on each line. A key that one lacks is missing there."""
    if is_array:
        return from_records(enumerate(parse_json(text.read(), file), 1), file, "row")
    lines = ((at, line) for at, line in enumerate(text, 1) if line.strip())
    return from_records(((at, parse_json(line, file, at)) for at, line in lines), file, "line")


def from_records(records: Iterator[tuple[int, Any]], file: Path, unit: str) -> Table:
    parts, numbers, names = [pd.DataFrame()], list[int](), set[str]()
    while chunk := dict(islice(records, RECORDS_AT_ONCE)):
        for at, record in chunk.items():
            if not isinstance(record, dict):
                raise BadInputError(
                    f'{file}, {unit} {at}: each row must be an object, as in {{"a": 1}}'
                )
        columns = dict(_flat_columns(_spread(chunk.values(), file), file, truth=("false", "true")))
        names |= columns.keys()
        limits.check_columns(len(names), file)
        parts.append(pd.DataFrame(columns, index=pd.RangeIndex(len(chunk))))
        numbers += chunk
    cells = pd.concat(parts, ignore_index=True).astype("str").fillna("")
    table = Table.of(
        [(name, cells[name]) for name in cells.columns], Places.of({file: numbers}, unit)
    )
    return replace(table, omits_missing=True)


def _spread(records: Iterable[dict[Any, Any]], file: Path) -> pd.DataFrame:
    records = list(records)
    limits.check_columns(len(set().union(*records)), file)
    return pd.DataFrame(records, dtype=object).rename(columns=lambda name: as_text(str(name)))


def _flat_columns(
    frame: pd.DataFrame, file: Path, truth: tuple[str, str] = ("False", "True"), depth: int = 0
) -> Iterator[tuple[str, pd.Series]]:
    """`{"a": [1, 2]}` has the columns `a.0` and `a.1`."""
    limits.check(depth, MAX_NESTING, f"{file}: its nesting", "flatten it")
    limits.check_columns(frame.shape[1], file)
    for name, values in frame.items():
        if isinstance(values.dtype, pd.ArrowDtype) and values.dtype.type in _NESTED:
            values = values.astype(object)
        may_nest = values.dtype == object and infer_dtype(values).startswith("mixed")
        if may_nest and (nested := values.map(lambda cell: isinstance(cell, _NESTED))).any():
            inner = _spread(map(_parts, values), file).add_prefix(f"{name}.")
            yield from _flat_columns(inner, file, truth, depth + 1)
            if (values := values.mask(nested)).isna().all():
                continue
        yield str(name), texts_of(values, truth)


def _parts(cell: Any) -> dict[Any, Any]:
    if not isinstance(cell, _NESTED):
        return {}
    return cell if isinstance(cell, dict) else dict(enumerate(cell))


def texts_of(values: pd.Series, truth: tuple[str, str] = ("False", "True")) -> pd.Series:
    """A missing value is "". A whole number has no `.0`, so that the id 302.0 is 302."""
    if isinstance(values.dtype, pd.CategoricalDtype):
        names = texts_of(values.cat.categories.to_series()).array
        return pd.Series(names.take(np.asarray(values.cat.codes), allow_fill=True, fill_value=""))
    if is_integer_dtype(values) or is_float_dtype(values):
        return _number_texts(values)
    if values.dtype != object or infer_dtype(values) == "string":
        with suppress(UnicodeError):
            return values.astype("str").fillna("").str.strip()
    return pd.Series([_text(cell, truth) for cell in values], dtype="str")


def _number_texts(values: pd.Series) -> pd.Series:
    if isinstance(values.dtype, np.dtype | pd.SparseDtype):
        # Arrow takes no sparse array, no other byte order and no float of over 64 bits.
        kind = values.to_numpy().dtype
        values = pd.Series(values.to_numpy(f"{kind.kind}{min(kind.itemsize, 8)}"))
    numbers = pa.array(values)
    texts = numbers.cast(pa.string())
    if is_float_dtype(values):
        numbers = numbers.cast(pa.float64())
        whole = pc.and_(pc.equal(numbers, pc.floor(numbers)), pc.less(pc.abs(numbers), MAX_WHOLE))
        digits = pc.if_else(whole, numbers, None).cast(pa.int64()).cast(pa.string())
        texts = pc.coalesce(digits, texts)
    return pd.Series(texts, dtype="str").fillna("")


def _text(cell: Any, truth: tuple[str, str]) -> str:
    if isinstance(cell, bool):
        return truth[cell]
    if isinstance(cell, float) and cell.is_integer() and abs(cell) < MAX_WHOLE:
        return str(int(cell))
    if isinstance(cell, bytes):
        return cell.decode(errors="backslashreplace").strip()
    return "" if pd.isna(cell) else as_text(str(cell)).strip()
