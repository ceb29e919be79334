"""A frozen encoder's embeddings, which are made once and kept on disk by content and model."""

import hashlib
import sqlite3
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image

from fedpersonal.config.models import EncoderSettings
from fedpersonal.datasets.files import data_folder
from fedpersonal.errors import BadInputError
from fedpersonal.pretrained.encoders import Kind, kind_of, load_encoder
from fedpersonal.pretrained.hub import check_loadable, locate
from fedpersonal.schema import EncoderInfo
from fedpersonal.storage import digest

# It is part of a file's name, so a release that embeds in another way begins another file.
CACHE_VERSION = 1
BATCH_SIZES = {"images": 16, "text": 32}
# Rows are looked up so many at a time, and all of their files are in memory meanwhile.
ROWS_AT_ONCE = {"images": 32, "text": 2048}
LOCK_SECONDS = 600


class Row(NamedTuple):
    """`content` is all that its embedding depends on. `decoded` gives its image or text."""

    content: bytes
    decoded: Callable[[], Any]


def pixel_rows(pixels: np.ndarray) -> Iterator[Row]:
    """Of bytes, as (image, channel, row, column), with one channel or three."""
    shape = repr(pixels.shape[1:]).encode()
    return (Row(shape + image.tobytes(), partial(_picture, image)) for image in pixels)


def _picture(channels: np.ndarray) -> Image.Image:
    return Image.fromarray(np.broadcast_to(channels, (3, *channels.shape[1:])).transpose(1, 2, 0))


def encoder_info(settings: EncoderSettings, kind: Kind) -> EncoderInfo:
    """It downloads the model if need be. Once the cache has the width, it loads nothing."""
    snapshot = locate(settings.name_for(kind), settings.revision)
    if (reads := kind_of(snapshot)) != kind:
        raise BadInputError(f"{snapshot.name} reads {reads}, and the data has {kind}")
    known = snapshot.name, snapshot.revision, settings.image_size
    with _database(*known[1:]) as database:
        if not (width := database.execute("PRAGMA user_version").fetchone()[0]):
            width = load_encoder(*known).width
            database.execute(f"PRAGMA user_version = {width:d}")
    return EncoderInfo(*known, width)


def embed(
    encoder: EncoderInfo, kind: Kind, rows: Iterable[Row], device: torch.device | str = "cpu"
) -> np.ndarray:
    """The encoder is loaded only if the cache lacks one of the rows."""
    check_loadable(encoder.name)
    rows, parts = iter(rows), [np.empty((0, encoder.width), np.float32)]
    with _database(encoder.revision, encoder.image_size) as database:
        while part := list(islice(rows, ROWS_AT_ONCE[kind])):
            keys = [hashlib.sha256(row.content).digest() for row in part]
            query = f"SELECT key, vector FROM embeddings WHERE key IN ({','.join('?' * len(keys))})"
            found = dict(database.execute(query, keys))
            missing = {key: row for key, row in zip(keys, part, strict=True) if key not in found}
            # Texts of like length need little padding.
            order = sorted(missing, key=lambda key: len(missing[key].content))
            for start in range(0, len(order), BATCH_SIZES[kind]):
                batch = order[start : start + BATCH_SIZES[kind]]
                made = zip(
                    batch, _vectors(encoder, [missing[k] for k in batch], device), strict=True
                )
                with database:
                    database.executemany("INSERT OR IGNORE INTO embeddings VALUES (?, ?)", made)
            # Read again, so that a worker who lost a race for a row uses the winner's bits.
            found = dict(database.execute(query, keys)) if missing else found
            vectors = np.frombuffer(b"".join(found[key] for key in keys), np.float32)
            parts.append(vectors.reshape(len(keys), encoder.width))
    return np.concatenate(parts)


def _vectors(encoder: EncoderInfo, rows: Sequence[Row], device: torch.device | str) -> list[bytes]:
    model = load_encoder(encoder.name, encoder.revision, encoder.image_size)
    return [own.tobytes() for own in model.embed((row.decoded() for row in rows), device).numpy()]


def cache_file(revision: str, image_size: int | None) -> Path:
    name = digest(f"{CACHE_VERSION} {revision} {image_size}")
    return data_folder() / "embeddings" / f"{name}.sqlite"


@contextmanager
def _database(revision: str, image_size: int | None) -> Iterator[sqlite3.Connection]:
    path = cache_file(revision, image_size)
    try:
        # An embedding tells much of its row, so the folder is its owner's alone.
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with closing(sqlite3.connect(path, timeout=LOCK_SECONDS)) as database:
            database.execute(
                "CREATE TABLE IF NOT EXISTS embeddings (key BLOB PRIMARY KEY, vector BLOB)"
            )
            yield database
    except (OSError, sqlite3.Error) as error:
        raise BadInputError(
            f"the cache of embeddings {path} cannot be used ({error}); delete it if it is damaged, "
            "or point FEDPERSONAL_DATA at a writable folder"
        ) from None
