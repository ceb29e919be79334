"""Shakespeare's plays, with a user for each speaking role, predicting the next character."""

import hashlib
from functools import lru_cache
from pathlib import Path

import numpy as np

from fedpersonal.config.datasets import ShakespeareSettings
from fedpersonal.datasets.files import damaged, data_folder, download, preparing
from fedpersonal.datasets.plays import ALPHABET, CLOSING_LINE, speeches_by_role
from fedpersonal.datasets.sequences import SequenceDataset, fewest_tokens
from fedpersonal.errors import BadInputError

URL = "https://www.gutenberg.org/cache/epub/100/pg100.txt"
FILES = ("shakespeare/pg100.txt",)

_TOKENS = np.zeros(128, np.uint8)
_TOKENS[list(ALPHABET.encode())] = np.arange(len(ALPHABET))


def load(settings: ShakespeareSettings, seed: int) -> SequenceDataset:
    """The roles that speak most, up to `longest_role`."""
    speeches, data_hash = read(data_folder() / FILES[0])
    wanted, needed = sum(settings.user_counts.values()), fewest_tokens(settings)
    texts = {
        name: text[: settings.max_characters]
        for name, text in sorted(speeches.items(), key=lambda role: (-len(role[1]), role[0]))
        if len(text) <= (settings.longest_role or len(text))
    }
    usable = [name for name, text in texts.items() if len(text) >= needed]
    if len(usable) < wanted:
        raise BadInputError(
            f"dataset: {wanted} users need {needed} characters each, and {len(usable)} roles "
            "have that many; ask for fewer users, a shorter `window` or more `max_characters`"
        )
    streams = {
        name: _TOKENS[np.frombuffer(texts[name].encode(), np.uint8)] for name in usable[:wanted]
    }
    return SequenceDataset(streams, ALPHABET, data_hash, settings, seed, texts)


@lru_cache(maxsize=1)
def read(path: Path) -> tuple[dict[str, str], str]:
    if not path.exists():
        with preparing(path.parent):
            # Gutenberg revises this file, so its hash is recorded in each run, not pinned.
            download(URL, path, sha256=None)
    try:
        content = path.read_bytes()
        text = content.decode("utf-8-sig")
    except (OSError, UnicodeDecodeError):
        raise damaged(path, "it cannot be read as UTF-8 text") from None
    if CLOSING_LINE not in text:
        raise damaged(path, "Project Gutenberg's closing line is missing, so it is cut short")
    if not (speeches := speeches_by_role(text)):
        raise damaged(path, "it holds no plays")
    return speeches, hashlib.sha256(content).hexdigest()
