"""Finding someone's files, and whose each is."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from fedpersonal.datasets.own import limits
from fedpersonal.errors import BadInputError

JSON = ".jsonl", ".ndjson", ".json"
PLAIN_TABLES = ".csv", ".tsv", ".tab", *JSON
TABLES = *PLAIN_TABLES, ".parquet", ".pq", ".xlsx", ".xlsm", ".xls", ".ods"
COMPRESSED = ".gz", ".bz2", ".xz", ".zst", ".zip"
TEXTS = ".txt", ".log", ".history"
IMAGES = ".png", ".jpg", ".jpeg", ".jfif", ".bmp", ".gif", ".webp", ".tif", ".tiff", ".pgm", ".ppm"
MAX_DEPTH = 8
_CLUTTER = re.compile(
    r"\.(?!\w*history$).*|~\$.*|__MACOSX|thumbs\.db|desktop\.ini|readme(\..*)?", re.IGNORECASE
)


@dataclass(frozen=True)
class Places:
    """Where each row stands. A `line` of 0 means the whole file. Some files have rows, no lines."""

    files: list[Path]
    file: np.ndarray
    line: np.ndarray
    unit: str = "line"

    @classmethod
    def of(cls, lines: dict[Path, Any], unit: str = "line") -> "Places":
        counts = [len(own) for own in lines.values()]
        numbers = np.concatenate([np.asarray(own, np.int64) for own in lines.values()])
        return cls(list(lines), np.arange(len(lines)).repeat(counts), numbers, unit)

    def names_from(self, path: str) -> list[str]:
        """The files, named from the folder that was given."""
        return [
            as_text(f.name if f == Path(path) else f.relative_to(path).as_posix())
            for f in self.files
        ]

    def name(self, row: int) -> str:
        line = self.line[row]
        return f"{self.files[self.file[row]]}" + (f", {self.unit} {line}" if line else "")


def files_under(path: Path) -> list[Path]:
    """The file itself, or a folder's, without hidden files, READMEs and our own run folders."""
    if not path.exists():
        raise BadInputError(f"{path} does not exist")
    try:
        files = sorted(islice(_walk(path, 0), limits.MAX_FILES + 1)) if path.is_dir() else [path]
        size = sum(file.stat().st_size for file in files)
    except OSError as error:
        raise BadInputError(f"cannot read {error.filename}: {error.strerror}") from None
    if not files:
        raise BadInputError(f"{path} holds no files")
    limits.check(len(files), limits.MAX_FILES, f"the number of files in {path}", "use fewer")
    limits.check(size, limits.MAX_BYTES, f"the size of {path} in bytes", "use a part of it")
    return files


def _walk(folder: Path, depth: int) -> Iterator[Path]:
    limits.check(
        depth, MAX_DEPTH, f"the depth of {folder}", "flatten it, or remove a link that loops"
    )
    for path in folder.iterdir():
        if is_clutter(path.name):
            continue
        if path.is_file():
            yield path
        elif path.is_dir() and not (path / ".lock").exists():
            yield from _walk(path, depth + 1)


def is_clutter(name: str) -> bool:
    return bool(_CLUTTER.fullmatch(name))


def unpacked_name(file: Path) -> Path:
    return file.with_suffix("") if file.suffix.lower() in COMPRESSED else file


def suffix_of(file: Path) -> str:
    return unpacked_name(file).suffix.lower()


def user_of(file: Path, root: Path) -> str:
    """`ann.csv.gz` and `ann/march.csv` are ann's, and `ann.lee` is ann.lee's."""
    if folders := file.relative_to(root).parts[:-1]:
        return as_text(folders[0])
    file = unpacked_name(file)
    return as_text(file.stem if suffix_of(file) in TABLES + TEXTS else file.name)


def as_text(name: str) -> str:
    """A file's name, or JSON, can hold what no encoding can write."""
    return name.encode(errors="backslashreplace").decode()
