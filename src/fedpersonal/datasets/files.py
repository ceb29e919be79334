"""The data folder, and downloads into it."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock

from fedpersonal.errors import BadInputError
from fedpersonal.storage import replace_file

DOWNLOAD_TIMEOUT = 30


def data_folder() -> Path:
    folder = os.environ.get("FEDPERSONAL_DATA") or "~/.cache/fedpersonal"
    return Path(folder).expanduser().absolute()


@contextmanager
def preparing(folder: Path) -> Iterator[None]:
    """Let one process at a time add files to a data set's folder."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(folder / ".lock"):
            yield
    except OSError as error:
        raise BadInputError(
            f"data is missing from {folder}, and it cannot be written there ({error.strerror}); "
            "point FEDPERSONAL_DATA at a writable folder"
        ) from None


def download(url: str, target: Path, sha256: str | None) -> None:
    """Fetch `target` unless it is there. It appears whole and verified, or not at all."""
    if target.exists():
        return
    import pooch

    pooch.get_logger().setLevel("ERROR")
    print(f"Downloading {url}", file=sys.stderr)
    try:
        pooch.retrieve(
            url,
            sha256 and f"sha256:{sha256}",
            fname=target.name,
            path=target.parent,
            downloader=pooch.HTTPDownloader(timeout=DOWNLOAD_TIMEOUT),
        )
    except (OSError, ValueError) as error:
        cause = "its checksum is wrong" if type(error) is ValueError else type(error).__name__
        raise BadInputError(
            f"{target} is missing, and downloading it failed ({cause}); "
            f"fetch {url} yourself and save it under that name"
        ) from None


def keep_copy(name: str, content: bytes) -> None:
    """Add another machine's file to this one's data folder."""
    with preparing(data_folder() / Path(name).parts[0]):
        replace_file(data_folder() / name, content)


def damaged(path: Path, symptom: str) -> BadInputError:
    return BadInputError(f"{path} is damaged: {symptom}; delete it, and it is fetched again")
