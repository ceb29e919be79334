"""LEAF's JSON (Caldas et al. 2018): each user has a list `x` of inputs, and one `y` of labels."""

import math
import re
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from fedpersonal.config.own import OwnSettings
from fedpersonal.datasets.own.codebook import Codebook
from fedpersonal.datasets.own.files import Places, as_text, suffix_of
from fedpersonal.datasets.own.frames import from_frame
from fedpersonal.datasets.own.pictures import PictureSource
from fedpersonal.datasets.own.reader import Reader, parse_json
from fedpersonal.datasets.own.source import Source
from fedpersonal.datasets.own.table_source import TableSource
from fedpersonal.datasets.own.tokens import Streams, TokenSource
from fedpersonal.errors import BadInputError

MIN_SIDE = 16
_LEAF = re.compile(r'"user_data"\s*:\s*\{\s*"(\\.|[^"\\])*"\s*:\s*\{\s*"(x|y|raw)"')


def leaf_files(files: list[Path], reader: Reader) -> list[Path]:
    """Beside `train` and `test`, LEAF keeps all rows once more."""
    found = [f for f in files if suffix_of(f) == ".json" and _LEAF.search(reader.peek(f))]
    parts = [file for file in found if file.parent.name in ("train", "test")]
    return parts if len({file.parent.name for file in parts}) == 2 else found


def read_leaf(
    files: list[Path], reader: Reader, settings: OwnSettings, fitted: Codebook | None
) -> Source:
    """Its rows have no lines, so they are numbered in each file. A `test` folder is respected."""
    by_file = {file: _rows(file, reader) for file in files}
    rows = [row for own in by_file.values() for row in own]
    if not rows:
        raise BadInputError(f"{files[0]} has no rows")
    places = Places.of({file: range(1, len(own) + 1) for file, own in by_file.items()}, "row")
    users, labels = (np.array([row[at] for row in rows], object) for at in (0, 2))
    inputs = [row[1] for row in rows]
    source: Source
    texts = all(isinstance(x, str) and x for x in inputs) and all(len(row[2]) <= 1 for row in rows)
    if texts and (fitted or not all(row[2].isdigit() for row in rows)):
        ends = np.cumsum([len(x) for x in inputs])
        streams = Streams(
            np.array(list(as_text("".join(inputs))), object), np.append(0, ends[:-1]), ends - 1
        )
        source = TokenSource(places, users, labels, streams, "characters", settings)
    else:
        source = _of_fields(_fields(inputs, files[0]), places, users, labels, settings, fitted)
    in_test = np.array([file.parent.name == "test" for file in files])[places.file]
    source.is_test = in_test if 0 < in_test.sum() < len(in_test) else None
    return source


def _rows(file: Path, reader: Reader) -> list[tuple[str, Any, str]]:
    content = parse_json(reader.text(file), file, numbers_as_text=False)
    try:
        return [
            (as_text(user), x, "" if y is None else as_text(str(y)))
            for user, own in content["user_data"].items()
            for x, y in zip(own["x"], own.get("y") or [None] * len(own["x"]), strict=True)
        ]
    except (AttributeError, KeyError, TypeError, ValueError):
        raise BadInputError(
            f"{file}: `user_data` must give each user an `x` and a `y` of the same length"
        ) from None


def _fields(inputs: list[Any], file: Path) -> np.ndarray:
    """A row of numbers for each `x`, or of texts, as for a tweet."""
    for kind in (np.float64, np.dtypes.StringDType()):
        with suppress(TypeError, ValueError):
            return np.array(inputs, kind).reshape(len(inputs), -1)
    raise BadInputError(
        f"{file}: each `x` must be as many numbers or texts as the others, "
        "or a text whose `y` is its next character"
    )


def _of_fields(
    vectors: np.ndarray,
    places: Places,
    users: np.ndarray,
    labels: np.ndarray,
    settings: OwnSettings,
    fitted: Codebook | None,
) -> Source:
    side = math.isqrt(vectors.shape[1])
    square = side >= MIN_SIDE and side**2 == vectors.shape[1] and settings.task != "regression"
    square &= vectors.dtype == np.float64
    if square and (fitted.kind == "images" if fitted else ((vectors >= 0) & (vectors <= 1)).all()):
        pixels = (vectors.clip(0, 1) * 255).round().astype(np.uint8).reshape(-1, 1, side, side)
        return PictureSource(places, users, labels, pixels)
    frame = pd.DataFrame(vectors if vectors.dtype == np.float64 else vectors.tolist())
    table = from_frame(frame.add_prefix("x.").assign(user=users, y=labels), places.files[0])
    del table.dtypes["y"]  # it was made text here, and may have been a number
    named = settings.model_copy(update={"user": "user", "label": "y", "decimal": "point"})
    separators = [""] * len(places.files)
    return TableSource(replace(table, places=places, separators=separators), named, fitted)
