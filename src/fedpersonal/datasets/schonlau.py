"""Fifty people's UNIX commands (Schonlau et al. 2001), predicting the next command."""

import hashlib
import tarfile
from functools import lru_cache
from pathlib import Path, PurePosixPath

import numpy as np

from fedpersonal.config.datasets import SchonlauSettings
from fedpersonal.datasets.files import damaged, data_folder, download, preparing
from fedpersonal.datasets.sequences import SequenceDataset, fewest_tokens
from fedpersonal.errors import BadInputError
from fedpersonal.storage import replace_file

SITE = "http://www.schonlau.net/masquerade"
ARCHIVE, SUMMARY = "MasqueradeDat.gz", "masquerade_summary.txt"
# Of the users' files joined in order, because the archive around them has changed.
CONTENTS_SHA256 = "1ab5b75cc80d89bdd00dbbdaf47a6c2307f6293e757b6b47991563864d75fac4"
USERS = [f"User{number}" for number in range(1, 51)]
FILES = "schonlau/users/User*", f"schonlau/{SUMMARY}"
# The summary flags blocks of this many commands, after a start that is the user's own.
BLOCK, CLEAN_START = 100, 5000


def load(settings: SchonlauSettings, seed: int) -> SequenceDataset:
    folder, wanted = data_folder() / "schonlau", sum(settings.user_counts.values())
    if wanted > len(USERS):
        raise BadInputError(f"dataset: schonlau has {len(USERS)} users, and {wanted} are asked for")
    tokens, vocabulary, data_hash = read(folder)
    own = ~_typed_by_others(folder, tokens.shape[1]) if settings.drop_masquerades else None
    streams = {
        name: tokens[at] if own is None else tokens[at][own[at]]
        for at, name in enumerate(USERS[:wanted])
    }
    if min(map(len, streams.values())) < fewest_tokens(settings):
        raise BadInputError("dataset.window: the users have too few commands for it; lower it")
    return SequenceDataset(streams, vocabulary, data_hash, settings, seed)


@lru_cache(maxsize=1)
def read(folder: Path) -> tuple[np.ndarray, list[str], str]:
    paths = [folder / "users" / name for name in USERS]
    if not all(path.exists() for path in paths):
        with preparing(folder):
            _unpack(folder / ARCHIVE, [path for path in paths if not path.exists()])
    try:
        content = b"".join(path.read_bytes() for path in paths)
    except OSError as error:
        raise damaged(folder / "users", f"it cannot be read ({error.strerror})") from None
    if hashlib.sha256(content).hexdigest() != CONTENTS_SHA256:
        raise damaged(folder / "users", "its checksum is wrong")
    commands = content.decode().split()
    numbers = {command: number for number, command in enumerate(sorted(set(commands)))}
    tokens = np.array([numbers[command] for command in commands], np.int16)
    return tokens.reshape(len(USERS), -1), list(numbers), CONTENTS_SHA256


def _unpack(archive: Path, missing: list[Path]) -> None:
    if missing:
        download(f"{SITE}/{ARCHIVE}", archive, sha256=None)
    try:
        for path in missing:
            with tarfile.open(archive) as members:
                named = (
                    m for m in members if m.isfile() and PurePosixPath(m.name).name == path.name
                )
                file = members.extractfile(next(named))
                assert file is not None
                content = file.read()
            replace_file(path, content)
    except (tarfile.TarError, EOFError, StopIteration):
        raise damaged(archive, "it does not hold every user's file") from None


def _typed_by_others(folder: Path, commands: int) -> np.ndarray:
    path = folder / SUMMARY
    if not path.exists():
        with preparing(folder):
            download(f"{SITE}/{SUMMARY}", path, sha256=None)
    flags = path.read_bytes().split()
    if len(flags) * BLOCK != len(USERS) * (commands - CLEAN_START) or set(flags) - {b"0", b"1"}:
        raise damaged(path, "it does not hold a 0 or a 1 for each user and block")
    blocks = (np.array(flags) == b"1").reshape(-1, len(USERS)).T
    return np.pad(blocks.repeat(BLOCK, axis=1), ((0, 0), (CLEAN_START, 0)))
