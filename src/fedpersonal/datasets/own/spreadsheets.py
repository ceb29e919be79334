"""CSV files and workbooks as a Table. People type in them, so the header has to be found."""

import csv
import io
import re
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv as arrow_csv
from python_calamine import CalamineError, CalamineSheet, CalamineWorkbook

from fedpersonal.datasets.own import limits
from fedpersonal.datasets.own.files import Places
from fedpersonal.datasets.own.frames import texts_of
from fedpersonal.datasets.own.reader import parsing
from fedpersonal.datasets.own.table import Table, key, no_column
from fedpersonal.errors import BadInputError
from fedpersonal.settings import nearest

SEPARATORS = ",;\t| "
MAX_TITLE_LINES = 50
MAX_HEADER_LENGTH = 2**18
ROWS_AT_ONCE = 2**10
_FILLED_CELL = rb'c r="([A-Z]{1,3})(\d+)"[^>/]*>'

Row = list[str]


def read_csv(
    text: io.TextIOWrapper, file: Path, known: Sequence[str], notes: dict[str, str]
) -> Table:
    """`known` are the names of columns that must be there, by which the header is found.

    Arrow parses a regular file. Any other goes to Python's slower parser, which takes a quotation
    after a space and tells a row's line. That of pandas would pad a short row without a word.
    """
    lines = [line[:MAX_HEADER_LENGTH] for line in islice(text, MAX_TITLE_LINES)]
    tops = {each: [_row(lines[at:], each) for at in range(len(lines))] for each in SEPARATORS}
    separator, at = _find_header(tops, known, file)
    header, *below = tops[separator][at:]
    if has_row_names := _has_row_names(header, below):
        notes["row names"] = "each row has one cell more than the header; the first is a row name"
    width = has_row_names + max(place for place, name in enumerate(header, 1) if name.strip())
    text.seek(0)
    cells = None if "\n" in "".join(header) else _regular_cells(text, separator, width, at + 1)
    if cells is None:
        numbers: list[int] = []
        rows = _rows(islice(text, at, None), separator, width, file, at + 1, numbers)
        cells = _as_columns(rows, width)
        places = Places.of({file: numbers})
    else:
        places = Places.of({file: np.arange(len(cells[0])) + at + 2})
    texts = (pd.Series(own.combine_chunks(), dtype="str").str.strip() for own in cells)
    columns = list(zip(header, islice(texts, has_row_names, None), strict=False))
    return _tidy(Table.of(columns, places, separator))


def _regular_cells(
    text: io.TextIOWrapper, separator: str, width: int, skipped: int
) -> list[pa.ChunkedArray] | None:
    """The columns, if each line after the `skipped` ones is one whole row, as a program writes."""
    assert isinstance(text.buffer, io.BytesIO)
    content, names = text.buffer.getvalue(), list(map(str, range(width)))
    if separator == " " or b' "' in content or content.count(b'"') % 2:
        return None
    try:
        table = arrow_csv.read_csv(
            pa.BufferReader(content),
            arrow_csv.ReadOptions(skip_rows=skipped, column_names=names, use_threads=False),
            arrow_csv.ParseOptions(delimiter=separator, newlines_in_values=True),
            arrow_csv.ConvertOptions(column_types=dict.fromkeys(names, pa.large_string())),
        )
    except pa.ArrowInvalid:
        return None
    lines = content.count(b"\n") + (not content.endswith(b"\n"))
    longest = max(pc.max(pc.binary_length(own)).as_py() or 0 for own in table.columns)
    regular = len(table) == lines - skipped and longest <= csv.field_size_limit()
    return list(table.columns) if regular else None


def _as_columns(rows: Iterator[Row], width: int) -> list[pa.ChunkedArray]:
    # As cells and not as rows, whose lists would keep the garbage collector busy.
    cells, chunks = chain.from_iterable(rows), []
    while chunk := list(islice(cells, ROWS_AT_ONCE * width)):
        chunks.append(pa.FixedSizeListArray.from_arrays(pa.array(chunk, pa.large_string()), width))
    body = pa.chunked_array(chunks, pa.list_(pa.large_string(), width))
    return [pc.list_element(body, place) for place in range(width)]


def _row(lines: list[str], separator: str) -> Row:
    """The first of these lines. A space separates only where nothing else could."""
    if separator != " " or not set(lines[0]) & set(SEPARATORS[:-1]):
        with suppress(csv.Error):
            return next(csv.reader(lines, delimiter=separator, skipinitialspace=True))
    return []


def _find_header(tops: dict[str, list[Row]], known: Sequence[str], file: Path) -> tuple[str, int]:
    """The first row with most of the known names, and the separator or sheet that shows it."""
    wanted, ranks, names = set(map(key, known)), {}, {}
    for way, rows in tops.items():
        for at, row in enumerate(rows):
            own = names[way, at] = [key(cell) for cell in row[: limits.MAX_COLUMNS + 1] if cell]
            ranks[way, at] = len(wanted.intersection(own)), way != " ", len(own) > 1, -at, len(own)
    if not any(map(any, names.values())):
        raise BadInputError(f"{file} is empty")
    way, at = best = max(ranks, key=ranks.__getitem__)
    if len(wanted) > 1 and ranks[best][0]:
        # A title may list the columns, but no row of data has several of their names.
        rivals = [each for each in ranks if each[0] == way and ranks[each][0] == ranks[best][0]]
        _, at = next(each for each in rivals if names[each] == names[rivals[-1]])
    header = [cell for cell in tops[way][at] if cell.strip()]
    limits.check_columns(len(header), file)
    for name in known:
        if key(name) not in names[way, at]:
            raise no_column(file, name, header)
    return way, at


def _has_row_names(header: Row, below: list[Row]) -> bool:
    """As R writes them: in a first column for which the header has no cell."""
    rows = [row for row in below if row]
    longer = all(len(row) == len(header) + 1 for row in rows) and any(row[-1] for row in rows)
    return longer and len({row[0] for row in rows}) == len(rows) > 1


def _rows(
    lines: Iterable[str], separator: str, width: int, file: Path, first: int, numbers: list[int]
) -> Iterator[Row]:
    """Those after the header, each `width` long. Their lines are added to `numbers`."""
    # An open quotation takes in the added empty line, and so gives itself away.
    reader = csv.reader(chain(lines, ["\n"]), delimiter=separator, skipinitialspace=True)
    row = next(reader)
    line = start = first + reader.line_num
    try:
        for row in reader:
            start, line = line, first + reader.line_num
            if line > start + 1:
                _check_line_breaks(row, separator, width, f"{file}, line {start}")
            if len(row) != width:
                if len(row) < width and not "".join(row).strip():
                    continue
                if len(row) < width or "".join(row[width:]).strip():
                    raise BadInputError(
                        f"{file}, line {start}: it has {len(row)} cells, and the header has "
                        f"{width}; add or remove a separator, or put a cell that holds one in "
                        "quotation marks, and close every quotation mark"
                    )
                del row[width:]
            numbers.append(start)
            yield row
    except csv.Error as error:
        raise BadInputError(f"{file}, line {line}: {error}; check its quotation marks") from None
    if row:
        raise BadInputError(f"{file}, line {start}: a quotation mark is never closed")


def _check_line_breaks(row: Row, separator: str, width: int, where: str) -> None:
    for cell in row:
        if cell.count(separator) == len(re.findall(r"\r\n?|\n", cell)) * (width - 1) > 0:
            raise BadInputError(
                f"{where}: a quotation mark seems to take in the rows after it; "
                "remove it, or the line breaks in that cell"
            )


def _tidy(table: Table) -> Table:
    """Without the empty rows at its end, and the header again where files were joined."""
    kept = np.logical_or.accumulate(table.filled[::-1])[::-1]
    last, name = list(table.names.items())[-1]
    for row in np.flatnonzero(table.cells[last].str.lower() == name.lower()):
        cells = (
            key(cell.lstrip("\N{ZERO WIDTH NO-BREAK SPACE}")) for cell in table.cells.iloc[row]
        )
        kept[row] = any(cell not in ("", own) for cell, own in zip(cells, table.names, strict=True))
    return table.only(kept)


def read_workbook(content: bytes, file: Path, known: Sequence[str], sheet: str | None) -> Table:
    """Of its sheets, the named one or the one that has the `known` columns."""
    with parsing(file, "a workbook", CalamineError):
        _check_extent(content, file)
        book = CalamineWorkbook.from_filelike(io.BytesIO(content))
        names = [name for name in book.sheet_names if sheet is None or key(name) == key(sheet)]
        if not names:
            raise BadInputError(
                f"{file} has no sheet `{sheet}`; {nearest(sheet, book.sheet_names)}"
            )
        grids = {name: _grid(book.get_sheet_by_name(name)) for name in names}
    tops = {
        name: grid[:MAX_TITLE_LINES].apply(texts_of).to_numpy().tolist()
        for name, grid in grids.items()
    }
    name, at = _find_header(tops, known, file)
    wanted = set(map(key, known))
    rivals = [each for each, top in tops.items() if any(wanted <= {*map(key, row)} for row in top)]
    if len(rivals) > 1:
        raise BadInputError(
            f"{file}: the sheets {', '.join(rivals)} all have these columns; "
            f"say which to read, as in --set 'dataset.sheet={name}'"
        )
    header, body = tops[name][at], grids[name][at + 1 :].infer_objects()
    columns = [(title, texts_of(body[place])) for place, title in enumerate(header)]
    places = Places.of({file: body.index + 1}, "row")
    # A sheet has one type for all numbers, where a label of whole ones should be whole.
    dtypes = dict(zip(header, body.convert_dtypes(convert_string=False).dtypes, strict=True))
    stored = {title: getattr(kind, "numpy_dtype", kind) for title, kind in dtypes.items()}
    return _tidy(Table.of(columns, places, dtypes=stored))


def _grid(sheet: CalamineSheet) -> pd.DataFrame:
    """A cell that is merged with those below it holds for their rows too."""
    grid = pd.DataFrame(sheet.to_python(skip_empty_area=False), dtype=object)
    for (top, left), (bottom, _) in sheet.merged_cell_ranges or ():
        if top < len(grid) and left < grid.shape[1]:
            grid.iloc[top : bottom + 1, left] = grid.iloc[top:, left].array[0]
    return grid.mask(grid == "", np.nan)


def _check_extent(content: bytes, file: Path) -> None:
    """Before it is opened: one stray cell far away would ask for room for all cells up to it."""
    if not zipfile.is_zipfile(io.BytesIO(content)):
        return
    archive = zipfile.ZipFile(io.BytesIO(content))
    size = sum(member.file_size for member in archive.infolist())
    limits.check(size, limits.MAX_BYTES, f"{file}: its unpacked size", "use a part of it")
    for name in filter(re.compile(r"xl/worksheets/[^/]*\.xml").fullmatch, archive.namelist()):
        rows = columns = 0
        with archive.open(name) as member:
            while block := member.read(2**22):
                for letters, row in dict(re.findall(_FILLED_CELL, block)).items():
                    number = sum((code - 64) * 26**at for at, code in enumerate(letters[::-1]))
                    rows, columns = max(rows, int(row)), max(columns, number)
        limits.check_columns(columns, file)
        what = f"{file}: the number of cells up to its last"
        limits.check(rows * columns, limits.MAX_CELLS, what, "remove what lies beside the table")
