"""Saying what was understood of someone's data. Each guess names the setting that changes it."""

from typing import get_args

import numpy as np

from fedpersonal.config.own import ColumnType
from fedpersonal.datasets.own.codebook import Codebook
from fedpersonal.datasets.own.column_types import MAX_CATEGORIES
from fedpersonal.datasets.own.dataset import OwnDataset
from fedpersonal.datasets.own.features import CONSTANT, EMPTY, RARE
from fedpersonal.datasets.own.files import as_text
from fedpersonal.datasets.own.splits import Split
from fedpersonal.datasets.own.values import look_alike
from fedpersonal.schema import Role
from fedpersonal.terminal_text import harmless, some

MAX_COLUMNS_NAMED = 30
# An outlier lies so many times the span of the middle 90% of the labels beyond that span.
OUTLIER_SPANS = 3

# A heading, which may be "", and its text.
Line = tuple[str, str]


def summary(population: OwnDataset, max_columns: int = MAX_COLUMNS_NAMED) -> list[str]:
    book, first = population.book, _users_and_rows(population)
    return summary_of_codebook(book, first, _notes(population), max_columns)


def summary_of_codebook(
    book: Codebook, first: list[Line], notes: list[str], max_columns: int = MAX_COLUMNS_NAMED
) -> list[str]:
    lines = [*first, *_task(book), *_columns(book, max_columns), *_time(book), *_encoder(book)]
    lines += [("Note", note) for note in notes]
    return [harmless(f"{heading and heading + ':':11} {text}") for heading, text in lines]


def _users_and_rows(population: OwnDataset) -> list[Line]:
    source, splits = population.source, population.splits
    sizes = [sum(map(len, own[1:])) for own in splits.values()]
    train, validation, test = (sum(len(own[part]) for own in splits.values()) for part in (1, 2, 3))
    order = "at random" if source.time is None else "in order"
    if source.is_test is not None:
        order = order if source.groups else "as in the files"
    if group := population.settings.group:
        order = "by group" if population.settings.site else order
        order += f", with each `{group}` in one part"
    span = " to ".join(f"{size:,}" for size in sorted({min(sizes), max(sizes)}))
    each = f"{len(sizes):,}, with {span} rows each"
    lines = [("Users", f"{each}: {some(list(splits))}")]
    if unseen := [user for user, own in splits.items() if own.role is Role.UNSEEN]:
        lines.append(("", f"{len(unseen):,} of them are unseen in training: {some(unseen)}"))
    counts = f"{train:,} to train, {validation:,} to validate and {test:,} to test"
    lines.append(("Rows", f"{counts}, split {order}"))
    if source.skipped:
        names = [as_text(file.name) for file in source.skipped]
        what = f"{len(names):,} file(s), empty, copies or of another kind"
        lines.append(("Skipped", f"{what}: {some(names)}"))
    return lines


def _task(book: Codebook) -> list[Line]:
    if book.kind == "tokens":
        known = f"tokens are {book.tokens} (see dataset.tokens), and {len(book.labels) - 1:,} are"
        return [("Task", f"the next token from the last {book.input_shape[0]}; {known} known")]
    if book.target:
        return [("Task", "regression (for classes, --set dataset.task=classification)")]
    classes = f"{len(book.labels)}{' ordered classes' * book.ordered}: {some(book.labels)}"
    lines = [("Task", f"classification into {classes}")]
    if book.ordered:
        lines.append(("", "(or --set dataset.task=regression, or classification for no order)"))
    elif book.kind == "table" and all(map(str.isdigit, book.labels)) and book.labels[2:]:
        lines.append(("", "(for a quantity, --set dataset.task=regression)"))
    if book.kind == "images" and not book.encoder:
        shape = "{} channel(s) of {} by {} pixels".format(*book.input_shape)
        keys = "dataset.image_size" + " and --encoder" * (not book.base)
        lines.append(("Images", f"{shape} (see {keys})"))
    if levels := book.grey_levels:
        black, white = levels.center, levels.center + levels.scale
        lines.append(("", f"in those of over 8 bits, {black:g} is black and {white:g} is white"))
    return lines


def _columns(book: Codebook, limit: int) -> list[Line]:
    kinds = get_args(ColumnType)
    if book.kind != "table":
        return []
    units = {column.name: f" ({column.unit})" for column in book.columns if column.unit}
    lines = []
    for kind in kinds:
        if names := [name + units.get(name, "") for name, own in book.types.items() if own == kind]:
            lines.append((kind.capitalize(), some(names, limit)))
    if lines:
        lines.append(("", f"(to change a type, --set dataset.types.COLUMN={'|'.join(kinds)})"))
    if names := [column.name for column in book.columns if column.ngrams]:
        lines.append(("N-grams", f"of words and characters are the inputs of {some(names, limit)}"))
    sparse = (column for column in book.columns if column.sparse and column.categories)
    if names := [f"{column.name} ({len(column.categories):,})" for column in sparse]:
        lines.append(("Values", f"are all told apart in {some(names, limit)}"))
    if names := [column.name for column in book.columns if column.has_gaps]:
        lines.append(("Missing", f"in {some(names, limit)} (see dataset.missing)"))
    by_reason: dict[str, list[str]] = {}
    for name, reason in book.dropped.items():
        by_reason.setdefault(reason, []).append(name)
    for reason, names in by_reason.items():
        setting = "" if reason in (EMPTY, CONSTANT, RARE, "as asked") else " (see dataset.keep)"
        lines.append(("Dropped", f"{some(names, limit)}: {reason}{setting}"))
    if names := [
        column.name
        for column in book.columns
        if len(column.categories) == MAX_CATEGORIES and not column.sparse
    ]:
        commonest = f"only the {MAX_CATEGORIES} commonest values are told apart"
        lines.append(("Note", f"{commonest} in {some(names, limit)}"))
    return lines


def _encoder(book: Codebook) -> list[Line]:
    if not (encoder := book.encoder or book.base):
        return []
    what = some([column.name for column in book.columns if column.embedding or column.tokens])
    if book.kind == "images":
        size = f"{encoder.image_size} pixels" if encoder.image_size else "its own size"
        section = "model" if book.base else "dataset.encoder"
        what = f"the images, at {size} (see {section}.image_size)"
    return [
        ("Encoder", f"{encoder.name}, at the revision {encoder.revision[:12]}"),
        ("", f"embeds {what}" + ", and has an adapter" * bool(book.base)),
    ]


def _time(book: Codebook) -> list[Line]:
    lines = []
    if book.time and book.time.parts:
        parts = ", ".join(book.time.parts)
        lines.append(
            ("Time", f"{book.time.name} gives these inputs: {parts} (see dataset.calendar)")
        )
    if book.lags:
        what = f"the user's last {book.lags.count} label(s) at earlier times, their running means"
        lines.append(("Lags", f"{what} and the time since are inputs (see dataset.lags)"))
    return lines


def _notes(population: OwnDataset) -> list[str]:
    source, book, notes = population.source, population.book, list(population.notes)
    if book.absent:
        notes.append(f"these columns of other sites count as missing here: {some(book.absent)}")
    if book.decimal == "comma":
        notes.append("numbers were read with a decimal comma (see dataset.decimal)")
    if book.kind != "tokens" and (unused := int((~source.labelled).sum())):
        markers = ", ".join(["empty", *population.settings.missing])
        notes.append(f"{unused:,} row(s) have no label and are not used (missing: {markers})")
    if book.target:
        notes += _outliers(population)
    for what, names in (("users", source.users), ("labels", book.labels * (book.kind == "images"))):
        if alike := look_alike(names):
            notes.append(f"these {what} look alike, and are kept apart: {some(alike)}")
    by_note: dict[str, list[str]] = {}
    for user, own in user_notes(population).items():
        for note in own:
            by_note.setdefault(note, []).append(user)
    return notes + [f"{len(u):,} user(s) with {note}: {some(u)}" for note, u in by_note.items()]


def _outliers(population: OwnDataset) -> list[str]:
    """Labels that would decide a squared error, as a typing error or a code such as -999 does."""
    source = population.source
    labels = population.targets[rows := source.labelled.nonzero()[0]].astype(float)
    low, middle, high = np.quantile(labels, [0.05, 0.5, 0.95])
    far = np.maximum(low - labels, labels - high) > OUTLIER_SPANS * (high - low)
    squares = (labels - middle) ** 2
    if low == high or squares[far].sum() <= squares.sum() / 2:
        return []
    worst = int(rows[squares.argmax()])
    return [
        f"{far.sum():,} label(s) lie so far from the others that they decide the models and the "
        f"scores, such as {source.label_names[source.label[worst]]} in {source.places.name(worst)}."
        " If they are mistakes or codes, mend them or list them in dataset.missing; if they are "
        "real, consider fitting the label's logarithm"
    ]


def user_notes(population: OwnDataset) -> dict[str, list[str]]:
    def notes(own: Split | None) -> list[str]:
        if own is None:
            return ["no labelled row"]
        classes = np.unique(population.targets[np.append(own.train, own.validation)])
        found = {
            "no train row": not len(own.train),
            "no test row": not len(own.held_out),
            "one class to learn from": bool(population.book.labels) and len(classes) == 1,
            "test labels that training never saw, which count as wrong": population.unknown_labels(
                own.held_out
            ),
        }
        return [note for note, applies in found.items() if applies]

    return {user: notes(population.splits.get(user)) for user in population.source.users if user}
