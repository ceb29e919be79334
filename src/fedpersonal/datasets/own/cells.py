"""CSV, TSV and JSON Lines as columns of text. Nothing is interpreted here."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from fedpersonal.datasets.own import limits
from fedpersonal.datasets.own.files import JSON, Places
from fedpersonal.datasets.own.reading import as_text, open_text, parse_json
from fedpersonal.errors import BadInputError
from fedpersonal.settings import nearest

TEXT = np.dtypes.StringDType()
SEPARATORS = ",;\t|"
MAX_TITLE_LINES = 50
CELLS_AT_ONCE = 2**19
MAX_JSON_DEPTH = 8


@dataclass(frozen=True)
class Cells:
    """`columns` are keyed by `key(name)`, and `names` has their names as written.

    Each file has one of the `separators`, which for JSON is "".
    """

    columns: dict[str, np.ndarray]
    names: dict[str, str]
    places: Places
    separators: list[str]

    def __len__(self) -> int:
        return len(self.places.line)

    def find(self, name: str) -> str:
        if key(name) not in self.columns:
            raise _no_column(self.places.files[0], name, self.names.values())
        return key(name)

    def separated_by(self, separator: str) -> np.ndarray:
        return np.asarray((np.array(self.separators) == separator)[self.places.file])

    def of_files(self, separator: str) -> "Cells":
        rows = self.separated_by(separator)
        if rows.all():
            return self
        places = Places(self.places.files, self.places.file[rows], self.places.line[rows])
        columns = {column: texts[rows] for column, texts in self.columns.items()}
        return Cells(columns, self.names, places, self.separators)

    def refuse(self, column: str, wrong: np.ndarray, text: str) -> None:
        """Raises for the first `wrong` row, if there is one."""
        if wrong.any():
            raise self.problem(column, int(wrong.argmax()), text)

    def problem(self, column: str, row: int, text: str) -> BadInputError:
        where = f"{self.places.name(row)}, column `{self.names[column]}`"
        return BadInputError(f"{where}: {self.columns[column][row]!r:.60} {text}")


def key(name: str) -> str:
    return " ".join(name.split()).casefold()


def factorize(texts: np.ndarray) -> tuple[list[str], np.ndarray]:
    """The distinct texts in order, and each row's place among them."""
    values = texts.tolist()
    places = {text: place for place, text in enumerate(sorted(set(values)))}
    return list(places), np.fromiter(map(places.__getitem__, values), np.int64, len(values))


def read_cells(files: Sequence[Path], known: Sequence[str]) -> Cells:
    """`known` are names of columns that must be there, by which the header is found."""
    parts = [_read_file(file, known) for file in files]
    parts = [part for part in parts if len(part)]
    if not parts:
        raise BadInputError(f"{files[0]} has no rows")
    first = parts[0]
    for part in parts[1:]:
        for column in sorted(first.columns.keys() ^ part.columns.keys()):
            has, lacks = (first, part) if column in first.columns else (part, first)
            raise BadInputError(
                f"{has.places.files[0]} has the column `{has.names[column]}` and "
                f"{lacks.places.files[0]} has not; give all files the same columns"
            )
    if len(parts) == 1:
        return parts[0]
    columns = {c: np.concatenate([part.columns[c] for part in parts]) for c in first.columns}
    places = Places.of({part.places.files[0]: part.places.line for part in parts})
    return Cells(columns, first.names, places, [part.separators[0] for part in parts])


def _read_file(file: Path, known: Sequence[str]) -> Cells:
    text = open_text(file, newline="")
    start = text.read(1000).lstrip()
    text.seek(0)
    if file.suffix.lower() in JSON or start.startswith('{"'):
        if start.startswith("["):
            return of_records(((0, each) for each in parse_json(text.read(), file)), file)
        lines = ((at, line) for at, line in enumerate(text, 1) if line.strip())
        return of_records(((at, parse_json(line, file, at)) for at, line in lines), file)
    skipped, separator = _find_header(list(islice(text, MAX_TITLE_LINES)), known, file)
    text.seek(0)
    rows = _csv_rows(islice(text, skipped, None), separator, skipped, file)
    line, header = next(rows)
    names = _checked_names(header, f"{file}, line {line}")
    return _collect(_of_width(rows, header, file, separator), names, file, separator)


def _find_header(lines: list[str], known: Sequence[str], file: Path) -> tuple[int, str]:
    """The first line that has most of the known names, under the separator that shows them."""
    if not any(map(str.strip, lines)):
        raise BadInputError(f"{file} is empty")
    wanted, found = {key(name) for name in known}, []
    for at, line in enumerate(lines):
        for separator in SEPARATORS:
            reader = csv.reader(
                [line[: csv.field_size_limit() - 1]], delimiter=separator, skipinitialspace=True
            )
            cells = [cell for cell in next(reader, []) if cell.strip()]
            hits = len(wanted & set(map(key, cells)))
            found.append(((hits, len(cells) > 1, -at, len(cells)), at, separator, cells))
    best, at, separator, cells = max(found)
    if len(wanted) > 1:  # a title may list the columns, but no row has several of their names
        rivals = [each for each in found if each[0][0] == best[0] and each[2] == separator]
        last = list(map(key, rivals[-1][3]))
        _, at, _, cells = next(each for each in rivals if list(map(key, each[3])) == last)
    for name in known:
        if key(name) not in map(key, cells):
            raise _no_column(file, name, cells)
    return at, separator


def _no_column(file: Path, name: str, names: Iterable[str]) -> BadInputError:
    hint = nearest(name, [each.strip()[:40] for each in names] or [""])
    return BadInputError(f"{file} has no column `{name}`; {hint[:600]}")


def _csv_rows(
    lines: Iterable[str], separator: str, skipped: int, file: Path
) -> Iterator[tuple[int, list[str]]]:
    ended, line = False, skipped + 1

    def watched() -> Iterator[str]:
        nonlocal ended
        yield from lines
        ended = True

    reader = csv.reader(watched(), delimiter=separator, skipinitialspace=True)
    try:
        for row in reader:
            if ended:  # the parser hands over an open quotation as if it were a cell
                raise csv.Error("a quotation mark is never closed")
            if any(map(str.strip, row)):
                yield line, row
            line = skipped + reader.line_num + 1
    except csv.Error as error:
        raise BadInputError(f"{file}, line {line}: {error}; check its quotation marks") from None


def _of_width(
    rows: Iterator[tuple[int, list[str]]], header: list[str], file: Path, separator: str
) -> Iterator[tuple[int, list[str]]]:
    width = len(header)
    named = max(at for at, name in enumerate(header, 1) if name.strip())
    keys = list(map(key, header))
    for line, row in rows:
        if len(row) != named or named != width:
            if len(row) < named or any(map(str.strip, row[named:])):
                raise BadInputError(
                    f"{file}, line {line}: it has {len(row)} cells, and the header has {named}; "
                    "add or remove a separator, or put a cell that holds one in quotation marks"
                )
            row = (row + [""] * width)[:width]
        if not "".join(row).isprintable() and any(_holds_rows(c, separator, width) for c in row):
            raise BadInputError(
                f"{file}, line {line}: a quotation mark seems to take in the rows after it; "
                "remove it, or the line breaks in that cell"
            )
        first = key(row[0].lstrip("\N{ZERO WIDTH NO-BREAK SPACE}"))
        if first != keys[0] or list(map(key, row[1:])) != keys[1:]:  # as where files were joined
            yield line, row


def _holds_rows(cell: str, separator: str, width: int) -> bool:
    breaks = len(re.findall(r"\r\n?|\n", cell))
    return breaks > 0 and cell.count(separator) == breaks * (width - 1) > 0


def _checked_names(header: Sequence[str], where: str) -> dict[str, str]:
    limits.check(len(header), limits.COLUMNS, f"{where}: the number of columns", "leave some out")
    names = [name.strip() or f"(column {at})" for at, name in enumerate(header, 1)]
    for name, count in Counter(map(key, names)).items():
        if count > 1:
            raise BadInputError(f"{where}: {count} columns are called `{name}`; rename them")
    return {key(name): name for name in names}


def _collect(
    rows: Iterator[tuple[int, list[str]]], names: dict[str, str], file: Path, separator: str = ""
) -> Cells:
    """Some rows at a time, because as Python's strings a large table would not fit."""
    parts: dict[str, list[np.ndarray]] = {column: [np.empty(0, TEXT)] for column in names}
    lines: list[int] = []
    while chunk := list(islice(rows, CELLS_AT_ONCE // max(len(names), 1))):
        lines += [line for line, _ in chunk]
        by_column = zip(*(row for _, row in chunk), strict=True)
        for own, cells in zip(parts.values(), by_column, strict=True):
            own.append(np.array(list(map(str.strip, cells)), TEXT))
    columns = {column: np.concatenate(parts.pop(column)) for column in names}
    return Cells(columns, names, Places.of({file: lines}), [separator])


def of_records(records: Iterator[tuple[int, Any]], file: Path) -> Cells:
    """From JSON objects, each with its line. A key that one of them lacks is missing there."""
    parts, names = [], dict[str, str]()
    while chunk := [(at, _flat(each, file, at)) for at, each in islice(records, 2**14)]:
        written = list(dict.fromkeys(name for _, flat in chunk for name in flat))
        own = _checked_names(written, str(file))
        rows = ((at, [flat.get(name, "") for name in written]) for at, flat in chunk)
        parts.append(_collect(rows, own, file))
        names = _checked_names(list((own | names).values()), str(file))
    columns = {
        column: np.concatenate([p.columns.get(column, np.full(len(p), "", TEXT)) for p in parts])
        for column in names
    }
    lines = [line for part in parts for line in part.places.line.tolist()]
    return Cells(columns, names, Places.of({file: lines}), [""])


def _flat(record: Any, file: Path, line: int) -> dict[str, str]:
    """`{"a": [1, 2]}` has the columns `a.0` and `a.1`."""
    if not isinstance(record, dict):
        raise BadInputError(f'{file}, line {line}: each row must be an object, as in {{"a": 1}}')
    flat = {}

    def add(name: str, value: Any, depth: int) -> None:
        if not isinstance(value, dict | list):
            text = "" if value is None else str(value)
            flat[as_text(name)] = text.lower() if isinstance(value, bool) else as_text(text)
            return
        limits.check(depth, MAX_JSON_DEPTH, f"{file}, line {line}: its nesting", "flatten it")
        for part, inner in value.items() if isinstance(value, dict) else enumerate(value):
            add(f"{name}.{part}" if depth else str(part), inner, depth + 1)

    add("", record, 0)
    return flat
