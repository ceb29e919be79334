"""Saying what was understood of someone's data."""

from collections import Counter
from collections.abc import Sequence
from unicodedata import normalize

import numpy as np

from fedpersonal.datasets.own.dataset import OwnDataset
from fedpersonal.datasets.own.reading import as_text
from fedpersonal.datasets.own.splits import Split

MAX_NAMED = 8


def summary(population: OwnDataset) -> list[str]:
    source, book, splits = population.source, population.book, population.splits.values()
    sizes = [sum(map(len, own[1:])) for own in splits]
    train, validation, test = (sum(len(own[part]) for own in splits) for part in (1, 2, 3))
    order = "at random" if source.time is None else "in order"
    lines = [
        f"Users:   {len(sizes):,}, with {min(sizes):,} to {max(sizes):,} rows each: "
        + some(list(population.splits)),
        f"Rows:    {train:,} to train, {validation:,} to validate and {test:,} to test, "
        f"split {order if source.is_test is None else 'as in the files'}",
    ]
    if book.kind == "tokens":
        lines.append(
            f"Task:    the next token from the last {book.input_shape[0]}; tokens are "
            f"{book.tokens} (see dataset.tokens), and {len(book.labels) - 1:,} are known"
        )
    elif book.target:
        lines.append("Task:    regression (for classes, --set dataset.task=classification)")
    else:
        lines.append(f"Task:    classification into {len(book.labels)}: {some(book.labels)}")
        if book.kind == "table" and all(map(str.isdigit, book.labels)) and book.labels[2:]:
            lines.append("         (for a quantity, --set dataset.task=regression)")
    if book.kind == "images":
        lines.append("Images:  {} channel(s) of {} by {} pixels".format(*book.input_shape))
    kinds = {
        "Numbers:": [column.name for column in book.columns if column.scaling],
        "Missing:": [c.name for c in book.columns if c.flags_missing or "" in c.categories],
        "Texts:  ": [column.name for column in book.columns if column.categories],
    }
    lines += [
        f"{kind} in {len(names)} column(s): {some(names)}" for kind, names in kinds.items() if names
    ]
    lines += [f"Dropped: {some([name])}: {reason}" for name, reason in book.dropped.items()]
    if source.skipped:
        names = [as_text(file.name) for file in source.skipped]
        lines.append(
            f"Skipped: {len(names):,} file(s), empty, copies or of another kind: {some(names)}"
        )
    if book.kind != "tokens" and (unused := int((~source.labelled).sum())):
        markers = ", ".join(["empty", *population.settings.missing])
        lines.append(
            f"Note:    {unused:,} row(s) have no label and are not used (missing: {markers})"
        )
    for what, names in (("users", source.users), ("labels", book.labels * (book.kind != "tokens"))):
        if alike := _alike(names):
            lines.append(f"Note:    these {what} look alike, and are kept apart: {some(alike)}")
    by_note: dict[str, list[str]] = {}
    for user, notes in user_notes(population).items():
        for note in notes:
            by_note.setdefault(note, []).append(user)
    return lines + [
        f"Note:    {len(u):,} user(s) with {note}: {some(u)}" for note, u in by_note.items()
    ]


def _alike(names: Sequence[str]) -> list[str]:
    plain = [normalize("NFKC", name).casefold().rstrip(".") for name in names]
    counts = Counter(plain)
    return [name for name, each in zip(names, plain, strict=True) if counts[each] > 1]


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


def some(names: Sequence[str]) -> str:
    shown = (name if name.isprintable() else repr(name) for name in names[:MAX_NAMED])
    more = f" and {len(names) - MAX_NAMED:,} more" if len(names) > MAX_NAMED else ""
    return ", ".join(name[:40] for name in shown) + more
