"""Which reader a table's file needs. Its first bytes tell, whatever it is called."""

from collections.abc import Sequence
from pathlib import Path

from fedpersonal.datasets.own.files import JSON, PLAIN_TABLES, suffix_of, unpacked_name
from fedpersonal.datasets.own.frames import read_json, read_parquet
from fedpersonal.datasets.own.reader import Reader, is_workbook, unpacked
from fedpersonal.datasets.own.spreadsheets import read_csv, read_workbook
from fedpersonal.datasets.own.table import Table, joined
from fedpersonal.errors import BadInputError


def read_table(
    files: Sequence[Path], known: Sequence[str], reader: Reader, sheet: str | None = None
) -> Table:
    """`known` are the names of columns that must be there. A file without rows is skipped."""
    plain = {file.with_suffix("") for file in files if file.suffix.lower() in PLAIN_TABLES}
    tables = []
    for file in files:
        # Beside plain tables, a workbook or an archive may be a copy of one, or hold notes.
        is_extra = bool(plain) and file.suffix.lower() not in PLAIN_TABLES
        if is_extra and unpacked_name(file).with_suffix("") in plain:
            continue
        try:
            tables.append(_read_file(file, known, reader, sheet))
        except BadInputError as error:
            if not is_extra:
                raise
            reader.notes[str(file)] = f"a file is skipped: {error}"
    return joined([table for table in tables if len(table)] or tables[:1])


def _read_file(file: Path, known: Sequence[str], reader: Reader, sheet: str | None) -> Table:
    content = unpacked(reader.stored(file), file)
    if content.startswith(b"PAR1") and b"\0" in content[:1000]:
        return read_parquet(content, file)
    if is_workbook(content):
        return read_workbook(content, file, known, sheet)
    text = reader.decoded(content, file, newline="")
    del content
    start = text.read(1000).lstrip()
    text.seek(0)
    if suffix_of(file) in JSON or start.startswith('{"'):
        return read_json(text, file, is_array=start.startswith("["))
    return read_csv(text, file, known, reader.notes)
