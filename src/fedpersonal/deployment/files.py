"""The small files in which a machine keeps its part in a federation."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Self

from filelock import FileLock, Timeout
from pydantic import BaseModel

from fedpersonal.errors import BadInputError
from fedpersonal.records import CONNECTION as CONNECTION
from fedpersonal.storage import check_format, replace_file

FORMAT = 1
MAX_BYTES = 2**22


class Stored(BaseModel):
    """A JSON file with a format version, which its owner alone can read."""

    format: int = FORMAT

    @classmethod
    def read(cls, path: Path, remedy: str) -> Self:
        try:
            with path.open("rb") as file:
                content = json.loads(file.read(MAX_BYTES))
            check_format({"format": content["format"]}, path, FORMAT)
            return cls.model_validate(content)
        except BadInputError:
            raise
        except OSError as error:
            raise BadInputError(f"cannot read {path}: {error.strerror}; {remedy}") from None
        except (ValueError, KeyError, TypeError, RecursionError):
            # The parser's own words could show a secret.
            raise BadInputError(f"{path} is damaged or not ours; {remedy}") from None

    def write(self, path: Path) -> None:
        replace_file(path, self.model_dump_json(indent=2) + "\n", private=True)


@contextmanager
def occupied(folder: Path) -> Iterator[None]:
    """One process works in a folder at a time. The system frees the lock if it is killed."""
    (folder / CONNECTION).mkdir(mode=0o700, parents=True, exist_ok=True)
    try:
        held = _lock(folder).acquire(timeout=1)  # `status` takes it for a moment
    except Timeout:
        raise BadInputError(f"another fedpersonal is running in {folder}; stop it first") from None
    with held:
        yield


def is_occupied(folder: Path) -> bool:
    try:
        with _lock(folder).acquire(blocking=False):
            return False
    except Timeout:
        return True


def _lock(folder: Path) -> FileLock:
    return FileLock(folder / CONNECTION / "lock")
