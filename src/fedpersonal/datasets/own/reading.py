"""Finding someone's files, and turning their bytes into text."""

import codecs
import hashlib
import io
import json
import re
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, TextIO

import numpy as np

from fedpersonal.datasets.own import limits
from fedpersonal.errors import BadInputError

_NOT_TEXT = {
    b"PK\x03\x04": "a workbook or an archive",
    b"\xd0\xcf\x11\xe0": "a workbook",
    b"PAR1": "a Parquet file",
    b"\x1f\x8b": "compressed",
}
_CLUTTER = re.compile(r"\..*|~\$.*|__MACOSX|thumbs\.db|desktop\.ini|readme(\..*)?", re.IGNORECASE)


@dataclass(frozen=True)
class Places:
    """Where each row stands. A `line` of 0 means the whole file."""

    files: list[Path]
    file: np.ndarray
    line: np.ndarray

    @classmethod
    def of(cls, lines: dict[Path, Any]) -> "Places":
        counts = [len(own) for own in lines.values()]
        numbers = np.concatenate([np.asarray(own, np.int64) for own in lines.values()])
        return cls(list(lines), np.arange(len(lines)).repeat(counts), numbers)

    def names_from(self, path: str) -> list[str]:
        """The files, named from the folder that was given."""
        return [
            as_text(f.name if f == Path(path) else f.relative_to(path).as_posix())
            for f in self.files
        ]

    def name(self, row: int) -> str:
        line = self.line[row]
        return f"{self.files[self.file[row]]}" + (f", line {line}" if line else "")


def files_under(path: Path) -> list[Path]:
    """The file itself, or those of a folder and its subfolders, hidden ones and READMEs aside."""
    if not path.exists():
        raise BadInputError(f"{path} does not exist")
    files = [path]
    if path.is_dir():
        found = (
            file
            for file in path.rglob("*")
            if file.is_file() and not any(map(_CLUTTER.fullmatch, file.relative_to(path).parts))
        )
        files = sorted(islice(found, limits.FILES + 1))
    if not files:
        raise BadInputError(f"{path} holds no files")
    limits.check(len(files), limits.FILES, f"the number of files in {path}", "use fewer")
    size = sum(file.stat().st_size for file in files)
    limits.check(size, limits.BYTES, f"the size of {path} in bytes", "use a part of it")
    return files


def read_bytes(file: Path) -> bytes:
    try:
        return file.read_bytes()
    except OSError as error:
        raise BadInputError(f"cannot read {file}: {error.strerror}") from None


def hash_of(path: Path) -> str:
    digest = hashlib.sha256()
    for file in files_under(path):
        digest.update(json.dumps(file.relative_to(path).parts).encode())
        digest.update(hashlib.sha256(read_bytes(file)).digest())
    return digest.hexdigest()


def open_text(file: Path, newline: str | None = None) -> TextIO:
    content = read_bytes(file)
    for start, kind in _NOT_TEXT.items():
        if content.startswith(start):
            raise BadInputError(f"{file} is {kind}; save it as CSV or plain text")
    encoding = "utf-8-sig"
    if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        encoding = "utf-16"
    elif b"\0" in content[:2]:
        encoding = "utf-16-le" if content[0] else "utf-16-be"
    elif not content.isascii() and content.decode(errors="ignore").isascii():
        encoding = "cp1252"  # nothing in it is UTF-8's
    try:
        text = content.decode(encoding)
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise BadInputError(
            f"{file}, line {line}: unreadable character; save the file as UTF-8"
        ) from None
    if "\0" in text:
        raise BadInputError(f"{file} is not text; save it as CSV or plain text, in UTF-8")
    return io.TextIOWrapper(io.BytesIO(content), encoding, newline=newline)


def parse_json(text: str, file: Path, line: int = 1, numbers_as_text: bool = True) -> Any:
    as_text = str if numbers_as_text else None
    try:
        return json.loads(text, parse_int=as_text, parse_float=as_text, parse_constant=as_text)
    except json.JSONDecodeError as error:
        place = f"line {line + error.lineno - 1}, column {error.colno}"
        raise BadInputError(f"{file}, {place}: this is not JSON ({error.msg})") from None
    except (RecursionError, ValueError):
        raise BadInputError(
            f"{file}, line {line}: too deeply nested, or too long a number"
        ) from None


def user_of(file: Path) -> str:
    """`ann.csv` is ann's, and `ann.lee` is ann.lee's."""
    endings = ".csv", ".tsv", ".tab", ".jsonl", ".ndjson", ".json", ".txt", ".log"
    return as_text(file.stem if file.suffix.lower() in endings else file.name)


def as_text(name: str) -> str:
    """A file's name, or JSON, can hold what no encoding can write."""
    return name.encode(errors="backslashreplace").decode()
