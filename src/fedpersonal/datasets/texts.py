"""Someone's own texts, a file or a folder for each user, as windows of UTF-8 bytes."""

from collections import defaultdict
from logging import getLogger
from pathlib import Path

import numpy as np

from fedpersonal.config.datasets import SequenceSettings
from fedpersonal.config.own import TextsSettings
from fedpersonal.datasets.own.files import IMAGES, TABLES, files_under, suffix_of, user_of
from fedpersonal.datasets.own.reader import Reader
from fedpersonal.datasets.sequences import SequenceDataset, long_enough
from fedpersonal.errors import BadInputError
from fedpersonal.terminal_text import harmless

FILES = ()
BYTES = [chr(byte) if byte < 128 else f"\\x{byte:x}" for byte in range(256)]


def read_texts(root: Path, reader: Reader) -> tuple[dict[str, str], str]:
    """By user, with a hash of them. A user's files are joined in the order of their names."""
    files = [file for file in files_under(root) if suffix_of(file) not in IMAGES + TABLES]
    if not files:
        raise BadInputError(f"{root} holds no texts; give a folder with a text file for each user")
    parts = defaultdict(list)
    for file in files:
        parts[user_of(file, root)].append(reader.text(file).rstrip())
    for note in reader.notes.values():
        getLogger("fedpersonal").warning(harmless(note))
    return {user: "\n".join(own) for user, own in parts.items()}, reader.hash_of(files, root)


def load(settings: TextsSettings, seed: int) -> SequenceDataset:
    texts, data_hash = read_texts(Path(settings.path), Reader(settings.encoding))
    keys = settings.model_dump(exclude={"path", "encoding"})
    keys |= {"partition": "natural", "scored": "every", "training_users": 1}
    streams = {user: np.frombuffer(text.encode(), np.uint8) for user, text in texts.items()}
    streams = long_enough(streams, sequences := _Sequences.parse(keys, "dataset"))
    if (training := len(streams) - settings.validation_users - settings.unseen_users) < 1:
        raise BadInputError(
            f"dataset: the validation and unseen users leave none of {len(streams)} to train"
        )
    sequences = sequences.model_copy(update={"training_users": training})
    return SequenceDataset(streams, BYTES, data_hash, sequences, seed, texts)


class _Sequences(SequenceSettings):
    default_scored = "every"
