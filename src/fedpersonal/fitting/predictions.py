"""Each row's prediction, by its own user's model."""

import re
import sys
from collections.abc import Iterator
from functools import cache
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import nn

from fedpersonal.config.own import OwnSettings
from fedpersonal.core.devices import using_threads
from fedpersonal.core.inputs import SCORING_BATCH, predict
from fedpersonal.datasets.own.codebook import Codebook, Scaling
from fedpersonal.datasets.own.files import as_text
from fedpersonal.datasets.own.labels import typed_labels
from fedpersonal.datasets.own.source import Source
from fedpersonal.datasets.own.tokens import TokenSource
from fedpersonal.errors import BadInputError
from fedpersonal.fitting.fitted import Fitted
from fedpersonal.fitting.learning import OpenVocabulary
from fedpersonal.models.blend import BlendedModel
from fedpersonal.models.learning import can_learn, in_turns, learning
from fedpersonal.terminal_text import harmless

UNKNOWN_USER = "unknown user: the shared model answered"
LOOKS_LIKE, NO_USERS = "looks like the known user", "the users' column"
# With more labels than this, only the likeliest few get columns.
MAX_LISTED, LIKELIEST = 30, 5
ROWS_AT_ONCE = 16 * SCORING_BATCH


def predictions(
    fitted: Fitted, source: Source, settings: OwnSettings, learn: bool = False
) -> dict[str, list[Any]]:
    """As columns, with the rows in the order of the input."""
    labels, target = fitted.book.labels, fitted.book.target
    lists_all = fitted.book.kind != "tokens" and len(labels) <= MAX_LISTED
    width = 3 if target else len(labels) if lists_all else min(LIKELIEST, len(labels))
    values, numbers = np.empty((len(source), width)), np.empty((len(source), width), np.int32)
    if learn:
        tokens = OpenVocabulary(source, fitted.book)
        labels, answers = tokens.names, _learning_outputs(fitted, source, tokens)
    else:
        answers = ((*own, np.arange(len(labels))) for own in _outputs(fitted, source))
    for rows, outputs, known in answers:
        if target:
            values[rows] = outputs.numpy()
        else:
            order = _likeliest(outputs, width)
            values[rows], numbers[rows] = (
                outputs.softmax(1).gather(1, order).numpy(),
                known[order.numpy()],
            )
    columns = _about(source)
    if target:
        columns["prediction"] = values[:, 0].tolist()
        if not np.isnan(values[:, 1]).all():
            columns |= {"lower": values[:, 1].tolist(), "upper": values[:, 2].tolist()}
    else:
        names, chances = np.array(labels, object), values.round(6)
        for place in range(1 if lists_all else width):
            suffix = f" {place + 1}" * bool(place)
            columns[f"prediction{suffix}"] = names[numbers[:, place]].tolist()
            columns[f"probability{suffix}"] = chances[:, place].tolist()
        for number, label in enumerate(labels if lists_all else ()):
            columns[f"probability of {label}"] = chances[numbers == number].tolist()
    return columns | {"note": _notes(fitted, source, settings)}


def _likeliest(logits: torch.Tensor, count: int) -> torch.Tensor:
    """The first as `argmax` finds it, since that broke ties in the scoring."""
    first = logits.argmax(1, keepdim=True)
    return torch.cat([first, logits.scatter(1, first, -torch.inf).topk(count - 1).indices], 1)


def all_outputs(fitted: Fitted, source: Source) -> np.ndarray:
    """Each row's quantity, or its probability of each label."""
    found = np.empty((len(source), fitted.book.data_schema.outputs))
    for rows, outputs in _outputs(fitted, source):
        found[rows] = (outputs[:, :1] if fitted.book.target else outputs.softmax(1)).numpy()
    return found


def _models(fitted: Fitted, source: Source) -> Iterator[tuple[nn.Module, np.ndarray]]:
    """Each user's model and rows."""
    strangers = [user for user in source.users if not fitted.knows(user)]
    if strangers and not fitted.has_shared_model:
        raise BadInputError(
            f"the fit does not know the user {strangers[0]!r}, and has no shared "
            "model because `shared` failed; see `fedpersonal adapt`"
        )
    shared = cache(lambda: fitted.network(None))
    for user, rows in zip(source.users, source.rows_by_user(np.arange(len(source))), strict=True):
        yield fitted.network(user) if fitted.knows(user) else shared(), rows


def _learning_outputs(
    fitted: Fitted, source: Source, tokens: OpenVocabulary
) -> Iterator[tuple[np.ndarray, torch.Tensor, np.ndarray]]:
    """Some rows at a time: their logits, and for each of those its place in `tokens.names`."""
    for model, rows in _models(fitted, source):
        if not can_learn(model):
            user = source.users[source.owner[rows[0]]]
            print(
                harmless(f"Note: the model for {user!r} has no counts, so it stays frozen"),
                file=sys.stderr,
            )
        examples, known = tokens.rows(rows)
        with using_threads(1):
            outputs = learning(model, examples, len(fitted.book.labels))
            for part, logits in zip(in_turns(examples), outputs, strict=True):
                yield rows[part.numpy()], logits, known


def _outputs(fitted: Fitted, source: Source) -> Iterator[tuple[np.ndarray, torch.Tensor]]:
    """Some rows at a time: their logits, or their quantity and its interval in the label's unit."""
    encode, target = source.encoder(fitted.book), fitted.book.target
    width = fitted.shared_width if target else np.nan
    for network, rows in _models(fitted, source):
        for part in np.split(rows, range(ROWS_AT_ONCE, len(rows), ROWS_AT_ONCE)):
            yield part, outputs_of(network, torch.from_numpy(encode(part)), target, width)


@torch.no_grad()
def outputs_of(
    model: nn.Module, inputs: torch.Tensor, target: Scaling | None, width: float
) -> torch.Tensor:
    with using_threads(1):
        outputs = predict(model, inputs)
        if not target:
            return outputs
        outputs = torch.cat([outputs, *interval(model, inputs, outputs, width)], 1)
    return outputs.double() * target.scale + target.center


def interval(
    model: nn.Module, inputs: torch.Tensor, outputs: torch.Tensor, width: float
) -> tuple[torch.Tensor, torch.Tensor]:
    """A plain network, which is the shared model or of a fit of 207e003, has one `width`."""
    if isinstance(model, BlendedModel):
        return model.interval(inputs, outputs)
    return outputs - width, outputs + width


def _notes(fitted: Fitted, source: Source, settings: OwnSettings) -> list[str]:
    def of_user(user: str) -> str:
        if fitted.knows(user):
            return ""
        if not source.names_users:
            return f"{UNKNOWN_USER}; {NO_USERS} `{settings.user}` is missing"
        known = fitted.look_alike(user)
        return UNKNOWN_USER + (f"; `{user}` {LOOKS_LIKE} `{known}`" if known else "")

    notes = np.array(list(map(of_user, source.users)), object)[source.owner]
    for note, rows in source.row_notes(fitted.book).items():
        notes[rows] = [f"{earlier}; {note}" if earlier else note for earlier in notes[rows]]
    return list(notes)


def as_frame(columns: dict[str, list[Any]], book: Codebook, index: pd.Index) -> pd.DataFrame:
    frame = pd.DataFrame(columns, index)
    if book.labels:
        labels = typed_labels(book.labels, book.label_type).array
        for name in filter(re.compile(r"prediction( \d)?").fullmatch, columns):
            frame[name] = labels.take(book.numbers_of(columns[name]))
    return frame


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
