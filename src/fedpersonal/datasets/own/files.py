"""Finding someone's files, and whose each is."""

import hashlib
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from fedpersonal.datasets.own import limits
from fedpersonal.datasets.own.reading import as_text, read_bytes
from fedpersonal.errors import BadInputError

JSON = ".jsonl", ".ndjson", ".json"
TABLES = ".csv", ".tsv", ".tab", *JSON
TEXTS = ".txt", ".log", ".history"
IMAGES = ".png", ".jpg", ".jpeg", ".jfif", ".bmp", ".gif", ".webp", ".tif", ".tiff", ".pgm", ".ppm"
MAX_DEPTH = 8
_CLUTTER = re.compile(
    r"\.(?!\w*history$).*|~\$.*|__MACOSX|thumbs\.db|desktop\.ini|readme(\..*)?", re.IGNORECASE
)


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
    """The file itself, or a folder's, without hidden files, READMEs and our own run folders."""
    if not path.exists():
        raise BadInputError(f"{path} does not exist")
    try:
        files = sorted(islice(_walk(path, 0), limits.FILES + 1)) if path.is_dir() else [path]
        size = sum(file.stat().st_size for file in files)
    except OSError as error:
        raise BadInputError(f"cannot read {error.filename}: {error.strerror}") from None
    if not files:
        raise BadInputError(f"{path} holds no files")
    limits.check(len(files), limits.FILES, f"the number of files in {path}", "use fewer")
    limits.check(size, limits.BYTES, f"the size of {path} in bytes", "use a part of it")
    return files


def _walk(folder: Path, depth: int) -> Iterator[Path]:
    limits.check(
        depth, MAX_DEPTH, f"the depth of {folder}", "flatten it, or remove a link that loops"
    )
    for path in folder.iterdir():
        if _CLUTTER.fullmatch(path.name):
            continue
        if path.is_file():
            yield path
        elif path.is_dir() and not (path / ".lock").exists():
            yield from _walk(path, depth + 1)


def hash_of(path: Path) -> str:
    digest = hashlib.sha256()
    for file in files_under(path):
        digest.update(json.dumps(file.relative_to(path).parts).encode())
        digest.update(hashlib.sha256(read_bytes(file)).digest())
    return digest.hexdigest()


def user_of(file: Path, root: Path) -> str:
    """`ann.csv` and `ann/march.csv` are ann's, and `ann.lee` is ann.lee's."""
    if folders := file.relative_to(root).parts[:-1]:
        return as_text(folders[0])
    return as_text(file.stem if file.suffix.lower() in TABLES + TEXTS else file.name)
