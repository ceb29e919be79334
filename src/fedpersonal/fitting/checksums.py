"""checksums.json: what a finished fit's files held, so that a damaged one is never used.

The users' own models are not listed, since `adapt` adds to them. Each holds its own checksum.
"""

import hashlib
import json
from collections.abc import Collection
from pathlib import Path

from fedpersonal import records
from fedpersonal.errors import BadInputError
from fedpersonal.storage import FORMAT_VERSION, check_format, replace_file

CHECKSUMS = records.CHECKSUMS
REMEDY = "run `fedpersonal fit` again, as before and with this folder as --out, to rebuild it"
_PATTERNS = (
    records.CODEBOOK,
    records.SELECTION,
    records.ROWS_OF_FIT,
    f"{records.VALIDATION}/*.csv",
    f"{records.MODELS}/[0-9]*/*.safetensors",
    f"{records.MODELS}/{records.SELECTED}/frozen-*.safetensors",
    f"{records.CHECKPOINTS}/blend-*.safetensors",
)


def write_checksums(folder: Path) -> None:
    digests = {name: _digest(folder / name) for name in _names(folder)}
    content = {"format": FORMAT_VERSION, "sha256": digests}
    replace_file(folder / CHECKSUMS, json.dumps(content, indent=1) + "\n")


def damaged_files(folder: Path, among: Collection[Path] | None = None) -> list[Path]:
    if not (path := folder / CHECKSUMS).exists():  # of 207e003: a cut table seldom ends its line
        tables = (folder / name for name in _names(folder) if name.endswith(".csv"))
        return [file for file in tables if not file.read_bytes().endswith(b"\n")]
    try:
        stored = dict(json.loads(path.read_bytes()))
        digests = {folder / name: digest for name, digest in dict(stored["sha256"]).items()}
    except (ValueError, TypeError, KeyError):
        return [path]
    check_format(stored, path)
    asked = (file for file in digests if among is None or file in among)
    inside = (file for file in asked if file.resolve().is_relative_to(folder.resolve()))
    return [file for file in inside if not file.is_file() or _digest(file) != digests[file]]


def damage(file: Path) -> BadInputError:
    return BadInputError(f"{file} is {'damaged' if file.exists() else 'missing'}; {REMEDY}")


def _names(folder: Path) -> list[str]:
    files = (file for pattern in _PATTERNS for file in folder.glob(pattern))
    return sorted(file.relative_to(folder).as_posix() for file in files)


def _digest(file: Path) -> str:
    with file.open("rb") as opened:
        return hashlib.file_digest(opened, "sha256").hexdigest()
