"""checksums.json: what a finished fit's files held, so that a damaged one is never used."""

import hashlib
import json
from collections.abc import Iterable
from pathlib import Path

from fedpersonal import records
from fedpersonal.errors import BadInputError
from fedpersonal.storage import FORMAT_VERSION, check_format, replace_file

CHECKSUMS = "checksums.json"
REMEDY = "run `fedpersonal fit` again, as before and with this folder as --out, to rebuild it"
_PATTERNS = (
    *(records.CODEBOOK, records.SELECTION, records.SPLITS, records.USERS, records.HISTORY),
    *(f"{records.VALIDATION}/*.csv", f"{records.MODELS}/**/*.safetensors"),
)


class Checksums:
    """A fit of release 207e003 has none, and so only a missing file counts as damaged there."""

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
        return file.is_file() and self._digests.get(file) in (None, _digest(file))

    def checked(self, file: Path, remedy: str = REMEDY) -> Path:
        if not self.is_whole(file):
            raise BadInputError(f"{file} is {'damaged' if file.exists() else 'missing'}; {remedy}")
        return file

    def damaged(self) -> list[Path]:
        return [file for file in self._digests if not self.is_whole(file)]

    def record(self, files: Iterable[Path]) -> None:
        self._digests |= {file: _digest(file) for file in files}
        named = {f.relative_to(self._folder).as_posix(): own for f, own in self._digests.items()}
        content = {"format": FORMAT_VERSION, "sha256": dict(sorted(named.items()))}
        replace_file(self._path, json.dumps(content, indent=1) + "\n")

    def record_all(self) -> None:
        self._digests.clear()
        self.record(file for pattern in _PATTERNS for file in self._folder.glob(pattern))


def _digest(file: Path) -> str:
    with file.open("rb") as opened:
        return hashlib.file_digest(opened, "sha256").hexdigest()
