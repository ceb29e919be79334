"""Someone's files as bytes and as text. Each is read from the disk once."""

import bz2
import gzip
import hashlib
import io
import json
import lzma
import re
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import chardet
import pyarrow as pa

from fedpersonal.datasets.own import limits
from fedpersonal.datasets.own.files import as_text, is_clutter
from fedpersonal.errors import BadInputError

UNICODE = "ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"
MAX_NUL_SHARE = 0.25
_DAMAGE: tuple[type[Exception], ...] = OSError, EOFError, ValueError, zlib.error, zipfile.BadZipFile


class Reader:
    """`encoding` is the user's word. `usual`, a fit's, serves for a file that is not Unicode."""

    def __init__(self, encoding: str | None = None, usual: str | None = None) -> None:
        self._encoding, self._usual = encoding, usual
        self._digests: dict[Path, bytes] = {}
        self._peeked: dict[Path, bytes] = {}
        # For the summary, by topic, so that a thousand files of one kind give one note.
        self.notes: dict[str, str] = {}

    def stored(self, file: Path) -> bytes:
        try:
            content = self._peeked.pop(file, None) or file.read_bytes()
        except OSError as error:
            raise BadInputError(f"cannot read {file}: {error.strerror}") from None
        self._digests[file] = hashlib.sha256(content).digest()
        return content

    def peek(self, file: Path) -> str:
        """The text of a file that is still to be read."""
        self._peeked[file] = self.stored(file)
        return self.decoded(unpacked(self._peeked[file], file), file).read()

    def hash_of(self, files: list[Path], root: Path) -> str:
        digest = hashlib.sha256()
        for file in files:
            if file not in self._digests:
                self.stored(file)
            digest.update(json.dumps(file.relative_to(root).parts).encode() + self._digests[file])
        return digest.hexdigest()

    def text(self, file: Path) -> str:
        return self.decoded(unpacked(self.stored(file), file), file).read()

    def decoded(self, content: bytes, file: Path, newline: str | None = None) -> io.TextIOWrapper:
        encoding = self._encoding or self._detect(content)
        try:
            text = content.decode(encoding).removeprefix("\N{ZERO WIDTH NO-BREAK SPACE}")
        except UnicodeDecodeError as error:
            if b"\0\0" in content[:1000]:
                raise BadInputError(
                    f"{file} is not text in {encoding}; save it as UTF-8, Parquet or .xlsx"
                ) from None
            line = content.count(b"\n", 0, error.start) + 1
            raise BadInputError(
                f"{file}, line {line}: unreadable character for {encoding}; save the file as "
                "UTF-8, or name its encoding, as in --set dataset.encoding=cp1251"
            ) from None
        # UTF-16 without its mark is a guess too: a few stray NUL bytes can look like it.
        if encoding not in ("utf-8", "utf-8-sig", "utf-16") and not text.isascii():
            self.notes.setdefault(
                encoding,
                f"{as_text(file.name)} is not UTF-8, and was read as {encoding}, which gives "
                f"{_first_non_ascii_word(text)!r}. If that is wrong, name its encoding, as in "
                "--set dataset.encoding=cp1251",
            )
        content = self._without_nuls(text, file).encode()
        return io.TextIOWrapper(io.BytesIO(content), "utf-8", newline=newline)

    def _detect(self, content: bytes) -> str:
        found = chardet.detect(
            content.replace(b"\x1b", b" "),  # colour codes would make it take a history for binary
            include_encodings=[*UNICODE, "cp1252"],
            max_bytes=len(content) + 1,
            compat_names=False,
        )["encoding"]
        # It names none for a short file with a few NUL bytes.
        return found if found in UNICODE else self._usual or found or "utf-8"

    def _without_nuls(self, text: str, file: Path) -> str:
        if not (count := text.count("\0")):
            return text
        line = text.count("\n", 0, text.index("\0")) + 1
        if count > MAX_NUL_SHARE * len(text):
            raise BadInputError(
                f"{file} is not text: it is full of NUL bytes, from line {line}; save it as UTF-8"
            )
        note = f"{as_text(file.name)} has {count:,} NUL byte(s), from line {line}; they are ignored"
        self.notes.setdefault("NUL", note)
        return text.replace("\0", "")


def _first_non_ascii_word(text: str) -> str:
    at = next(re.finditer(r"[^\0-\x7f]", text)).start()
    words = re.split(r'[\t\n\r ,;|"]', text[max(at - 20, 0) : at + 20])
    return next(word for word in words if not word.isascii())


@contextmanager
def parsing(file: Path, kind: str, *errors: type[Exception]) -> Iterator[None]:
    """Says which file a library could not read."""
    try:
        yield
    except (BadInputError, MemoryError):
        raise
    except _DAMAGE + errors as error:
        raise BadInputError(f"{file} cannot be read as {kind}: {error}") from None


def _only_member(packed: io.BytesIO) -> Any:
    archive = zipfile.ZipFile(packed)
    paths = (Path(member.filename) for member in archive.infolist() if not member.is_dir())
    names = [path.as_posix() for path in paths if not any(map(is_clutter, path.parts))]
    if len(names) != 1:
        raise ValueError(f"it holds {len(names):,} files, not one: unpack it, and give the folder")
    return archive.open(names[0])


_COMPRESSIONS: dict[bytes, Callable[[io.BytesIO], Any]] = {
    rb"\x1f\x8b": gzip.open,
    rb"BZh\d1AY&SY": bz2.open,
    rb"\xfd7zXZ": lzma.open,
    rb"\(\xb5/\xfd": lambda packed: pa.input_stream(packed, compression="zstd"),
    rb"PK\x03\x04": _only_member,
}


def is_workbook(content: bytes) -> bool:
    """An .xls file, or a ZIP archive with the parts of an .xlsx or .ods file."""
    zipped = content.startswith(b"PK\x03\x04") and re.search(rb"xl/workbook|content\.xml", content)
    return bool(zipped) or content.startswith(b"\xd0\xcf\x11\xe0")


def unpacked(content: bytes, file: Path) -> bytes:
    opener = next((way for start, way in _COMPRESSIONS.items() if re.match(start, content)), None)
    if opener is None or is_workbook(content):
        return content
    with parsing(file, "a compressed file", lzma.LZMAError, RuntimeError):
        # Measured first and not kept, so that refusing it takes no memory.
        stream, size = opener(io.BytesIO(content)), 0
        while block := stream.read(2**20):
            size += len(block)
            limits.check(size, limits.MAX_BYTES, f"{file}: its unpacked size", "use a part of it")
        return bytes(opener(io.BytesIO(content)).read())


_NUMBERS_AS_TEXT = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=str)


def parse_json(text: str, file: Path, line: int = 1, numbers_as_text: bool = True) -> Any:
    try:
        return _NUMBERS_AS_TEXT.decode(text) if numbers_as_text else json.loads(text)
    except json.JSONDecodeError as error:
        place = f"line {line + error.lineno - 1}, column {error.colno}"
        raise BadInputError(f"{file}, {place}: this is not JSON ({error.msg})") from None
    except (RecursionError, ValueError):
        raise BadInputError(
            f"{file}, line {line}: too deeply nested, or too long a number"
        ) from None
