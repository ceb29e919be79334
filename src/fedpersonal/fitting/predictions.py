"""Each row's prediction, by its own user's model."""

from collections.abc import Iterator
from functools import cache
from typing import Any

import numpy as np
import torch

from fedpersonal.core.inputs import SCORING_BATCH, predict
from fedpersonal.datasets.own.reading import as_text
from fedpersonal.datasets.own.source import Source
from fedpersonal.datasets.own.tokens import TokenSource
from fedpersonal.errors import BadInputError
from fedpersonal.experiments.saved_models import load_model
from fedpersonal.fitting.fitted import Fitted

UNKNOWN_USER = "unknown user: the shared model answered"
NEW_VALUE = "the fit knows no such value of"
# With more labels than this, only the likeliest few get columns.
MAX_LISTED, LIKELIEST = 30, 5
ROWS_AT_ONCE = 16 * SCORING_BATCH


def predictions(fitted: Fitted, source: Source) -> dict[str, list[Any]]:
    """As columns, with the rows in the order of the input."""
    labels, target, known = fitted.book.labels, fitted.book.target, fitted.fitted_users()
    own = np.array([user in known or fitted.model_of(user).exists() for user in source.users])
    lists_all = fitted.book.kind != "tokens" and len(labels) <= MAX_LISTED
    width = 1 if target else len(labels) if lists_all else min(LIKELIEST, len(labels))
    values, numbers = np.empty((len(source), width)), np.empty((len(source), width), np.int32)
    for rows, outputs in _outputs(fitted, source, own):
        if target:
            values[rows] = outputs.double().numpy() * target.scale + target.center
        else:
            order = _likeliest(outputs, width)
            values[rows], numbers[rows] = outputs.softmax(1).gather(1, order).numpy(), order.numpy()
    columns = _about(source)
    if target:
        columns["prediction"] = values[:, 0].tolist()
    else:
        names, chances = np.array(labels, object), values.round(6)
        for place in range(1 if lists_all else width):
            suffix = f" {place + 1}" * bool(place)
            columns[f"prediction{suffix}"] = names[numbers[:, place]].tolist()
            columns[f"probability{suffix}"] = chances[:, place].tolist()
        for number, label in enumerate(labels if lists_all else ()):
            columns[f"probability of {label}"] = chances[numbers == number].tolist()
    return columns | {"note": _notes(fitted, source, own)}


def _likeliest(logits: torch.Tensor, count: int) -> torch.Tensor:
    """The first as `argmax` finds it, since that broke ties in the scoring."""
    first = logits.argmax(1, keepdim=True)
    return torch.cat([first, logits.scatter(1, first, -torch.inf).topk(count - 1).indices], 1)


def _notes(fitted: Fitted, source: Source, own: np.ndarray) -> list[str]:
    notes = np.array([UNKNOWN_USER, ""], object)[own[source.owner] * 1]
    for name, rows in source.unknown_values(fitted.book).items():
        notes[rows] = [
            "; ".join(filter(None, [note, f"{NEW_VALUE} `{name}`"])) for note in notes[rows]
        ]
    return list(notes)


def _outputs(
    fitted: Fitted, source: Source, own: np.ndarray
) -> Iterator[tuple[np.ndarray, torch.Tensor]]:
    if not own.all() and not fitted.has_shared_model:
        raise BadInputError(
            f"the fit does not know the user {source.users[own.argmin()]!r}, and has no shared "
            "model because `shared` failed; see `fedpersonal adapt`"
        )
    encode = source.encoder(fitted.book)
    shared = cache(lambda: load_model(fitted.model_of(None)))
    by_user = zip(source.users, own, source.rows_by_user(np.arange(len(source))), strict=True)
    for user, has_model, rows in by_user:
        network = load_model(fitted.model_of(user)) if has_model else shared()
        for part in np.split(rows, range(ROWS_AT_ONCE, len(rows), ROWS_AT_ONCE)):
            yield part, predict(network, torch.from_numpy(encode(part)))


def _about(source: Source) -> dict[str, list[Any]]:
    places = source.places
    columns: dict[str, list[Any]] = {"user": np.array(source.users, object)[source.owner].tolist()}
    if source.kind == "images":
        columns["file"] = np.array([as_text(str(f)) for f in places.files], object)[
            places.file
        ].tolist()
    if isinstance(source, TokenSource):
        columns["after"] = source.last_tokens()
    return columns
