"""Turning someone's bytes into text."""

import codecs
import io
import json
from pathlib import Path
from typing import Any, TextIO

from fedpersonal.errors import BadInputError

_NOT_TEXT = {
    b"PK\x03\x04": "a workbook or an archive",
    b"\xd0\xcf\x11\xe0": "a workbook",
    b"PAR1": "a Parquet file",
    b"\x1f\x8b": "compressed",
}


def read_bytes(file: Path) -> bytes:
    try:
        return file.read_bytes()
    except OSError as error:
        raise BadInputError(f"cannot read {file}: {error.strerror}") from None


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
    elif not content.isascii() and _is_mostly_not_utf8(content):
        encoding = "cp1252"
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


def _is_mostly_not_utf8(content: bytes) -> bool:
    """A few pairs of Windows-1252 are valid UTF-8 by chance."""
    text = content.decode(errors="ignore")
    invalid = len(content) - len(text.encode())
    return invalid > len(text) - len(text.encode("ascii", "ignore"))


def parse_json(text: str, file: Path, line: int = 1, numbers_as_text: bool = True) -> Any:
    number = str if numbers_as_text else None
    try:
        return json.loads(text, parse_int=number, parse_float=number, parse_constant=number)
    except json.JSONDecodeError as error:
        place = f"line {line + error.lineno - 1}, column {error.colno}"
        raise BadInputError(f"{file}, {place}: this is not JSON ({error.msg})") from None
    except (RecursionError, ValueError):
        raise BadInputError(
            f"{file}, line {line}: too deeply nested, or too long a number"
        ) from None


def as_text(name: str) -> str:
    """A file's name, or JSON, can hold what no encoding can write."""
    return name.encode(errors="backslashreplace").decode()
