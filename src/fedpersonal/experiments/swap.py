"""Replacing the run in a folder with a newer one, so that one of the two is always whole.

One rename, to SWAPPED, makes the newer run the one that counts. It then stays whole there, for
readers to use, until each of its files is in the folder itself too. The folder never moves, and
files that no run wrote are left alone.
"""

import fcntl
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from fedpersonal import records
from fedpersonal.experiments.folder import locked
from fedpersonal.storage import PARTIAL, sync_folder, writing

# Where a newer run is made, and where it is while it takes the older one's place.
STAGING, SWAPPED = ".update", ".updated"

_MODEL = r"(shared|[0-9a-f]{16}(-[a-z0-9-]+)?)\.safetensors"
_TRIAL = r"\d{3,}[a-z0-9-]*"
_TABLE = r"(scores|metrics|against-\d+)-[a-z]+|floors|sites|confusions|columns|users|sharing"
_OF_A_RUN = re.compile(
    "|".join(
        [
            *map(re.escape, records.FILES),
            rf"{records.MODELS}/({_TRIAL}|{records.SELECTED})/((un)?seen/)?{_MODEL}",
            rf"{records.MODELS}/([a-z0-9-]+/)?frozen-[0-9a-f]+\.safetensors",
            rf"{records.CHECKPOINTS}/({_TRIAL}|blend-\d+)[./].*(safetensors|sqlite(-journal)?)",
            rf"{records.VALIDATION}/{_TRIAL}\.csv",
            rf"{records.SHARING}/{_TRIAL}/(users|ledger)\.csv",
            rf"{records.TABLES}/({_TABLE})\.(md|csv|tex)",
            rf"{records.FIGURES}/({records.FIGURE_FILE.pattern})",
        ]
    )
)


def swap(folder: Path, newer: Path) -> None:
    """`newer` is a finished run under the folder's STAGING. The caller holds the folder's lock."""
    with _turn(folder, fcntl.LOCK_EX), writing(folder):
        newer.rename(folder / SWAPPED)
        sync_folder(folder)
    _install(folder)


def finish_swap(folder: Path) -> None:
    """For whoever is about to write in the folder, in case a swap was killed."""
    if (folder / SWAPPED).is_dir():
        with locked(folder):
            _install(folder)


def _install(folder: Path) -> None:
    if not (newer := folder / SWAPPED).is_dir():
        return
    with writing(folder):
        for name in set(files_of_run(folder)) - set(_files(newer)):
            (folder / name).unlink()
            with suppress(OSError):  # up to the first that is not empty
                os.removedirs((folder / name).parent)
        link_files(_files(newer), newer, folder)
        shutil.rmtree(folder / STAGING, ignore_errors=True)
        with _turn(folder, fcntl.LOCK_EX):
            newer.rename(folder / STAGING)
        sync_folder(folder)
        shutil.rmtree(folder / STAGING)


@contextmanager
def whole_run(folder: Path) -> Iterator[Path]:
    """For a reader: where the folder's run is. It stays there, unchanged, until the block ends."""
    with _turn(folder, fcntl.LOCK_SH):
        yield folder / SWAPPED if (folder / SWAPPED).is_dir() else folder


def files_of_run(folder: Path) -> list[str]:
    return [name for name in _files(folder) if _OF_A_RUN.fullmatch(name)]


def link_files(names: list[str], source: Path, target: Path) -> None:
    """Each takes the place of any older one at one stroke."""
    for name in names:
        (file := target / name).parent.mkdir(parents=True, exist_ok=True)
        (partial := file.with_name(file.name + PARTIAL)).unlink(missing_ok=True)
        try:
            partial.hardlink_to(source / name)
        except OSError:  # a file system without links
            shutil.copyfile(source / name, partial)
            with partial.open("rb+") as copy:
                os.fsync(copy.fileno())
        partial.replace(file)
        partial.unlink(missing_ok=True)  # it stays if both names were of one file already
    for parent in {(target / name).parent for name in names}:
        sync_folder(parent)


def _files(folder: Path) -> list[str]:
    names = (file.relative_to(folder).as_posix() for file in folder.rglob("*") if file.is_file())
    return [name for name in names if name != records.LOCK]


@contextmanager
def _turn(folder: Path, kind: int) -> Iterator[None]:
    """A lock on the folder itself, which a reader can take without the right to write."""
    handle = None
    try:
        with suppress(OSError):  # there is no such folder, or its file system cannot lock one
            handle = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
            fcntl.flock(handle, kind)
        yield
    finally:
        if handle is not None:
            os.close(handle)
