"""checksums.json: what a finished fit's files held, so that a damaged one is never used."""

import hashlib
import json
from itertools import chain
from pathlib import Path
from typing import Self

from fedpersonal import records
from fedpersonal.errors import BadInputError
from fedpersonal.storage import FORMAT_VERSION, check_format, replace_file

CHECKSUMS = "checksums.json"
REMEDY = "run `fedpersonal fit` again, as before and with this folder as --out, to rebuild it"
_PATTERNS = (
    records.CODEBOOK,
    records.SELECTION,
    f"{records.VALIDATION}/*.csv",
    f"{records.MODELS}/**/*.safetensors",
)


class Checksums:
    """A fit of release 207e003 has none, so there a table is whole if it ends its last line."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._path = folder, folder / CHECKSUMS
        self._digests: dict[Path, str] = {}
        if self._path.exists():
            with records.reading(self._path):
                check_format(stored := dict(json.loads(self._path.read_bytes())), self._path)
                self._digests = {folder / name: own for name, own in dict(stored["sha256"]).items()}

    def __contains__(self, file: Path) -> bool:
        return file in self._digests

    def is_whole(self, file: Path) -> bool:
        if not file.is_file():
            return False
        if file in self._digests:
            return self._digests[file] == _digest(file)
        return file.suffix != ".csv" or file.read_bytes().endswith(b"\n")

    def checked(self, file: Path, remedy: str = REMEDY) -> Path:
        if not self.is_whole(file):
            raise BadInputError(f"{file} is {'damaged' if file.exists() else 'missing'}; {remedy}")
        return file

    def damaged(self, pattern: str = "*") -> list[Path]:
        return [file for file in self._digests if file.match(pattern) and not self.is_whole(file)]

    def add(self, file: Path) -> None:
        self._digests[file] = _digest(file)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        """Keeps what was added, however the block ends."""
        named = {f.relative_to(self._folder).as_posix(): own for f, own in self._digests.items()}
        content = {"format": FORMAT_VERSION, "sha256": dict(sorted(named.items()))}
        replace_file(self._path, json.dumps(content, indent=1) + "\n")


def record_checksums(folder: Path) -> None:
    (folder / CHECKSUMS).unlink(missing_ok=True)
    with Checksums(folder) as checksums:
        for file in chain.from_iterable(map(folder.glob, _PATTERNS)):
            checksums.add(file)


def _digest(file: Path) -> str:
    with file.open("rb") as opened:
        return hashlib.file_digest(opened, "sha256").hexdigest()
