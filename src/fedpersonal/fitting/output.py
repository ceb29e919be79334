"""Predictions as the command writes them."""

import sys
from collections import Counter
from pathlib import Path
from typing import Any

from fedpersonal import records
from fedpersonal.errors import BadInputError
from fedpersonal.experiments.swap import STAGING, SWAPPED
from fedpersonal.fitting.predictions import LOOKS_LIKE, NO_USERS, UNKNOWN_USER
from fedpersonal.privacy.ledger import LEDGER
from fedpersonal.storage import table_text, write_table, writing
from fedpersonal.terminal_text import harmless, some

MAX_NOTES = 20
_OF_A_RUN = {*records.FILES, *records.FOLDERS, records.LOCK, STAGING, SWAPPED, LEDGER}


def check_out(out: Path, data: Path) -> None:
    """That writing it loses nothing."""
    target = out.resolve()
    if out.is_dir() or (out.exists() and target.is_relative_to(data.resolve())):
        raise BadInputError(f"--out {out} is a folder, or the data itself; name another file")
    for part in (target, *target.parents):
        if part.name.lower() in _OF_A_RUN and (part.parent / records.MANIFEST).exists():
            raise BadInputError(f"--out {out} belongs to the run {part.parent}; name another file")


def write_predictions(columns: dict[str, list[Any]], out: Path | None) -> None:
    rows = zip(*columns.values(), strict=True)
    if out is None:
        _print_all(table_text(list(columns), rows))
    else:
        write_table(out, list(columns), rows)
        print(f"Wrote {len(columns['note']):,} predictions to {out.absolute()}")
    _print_notes(columns["user"], columns["note"])


def _print_all(text: str) -> None:
    left = memoryview((harmless(text) if sys.stdout.isatty() else text).encode())
    with writing("the standard output"):
        while left:  # an unbuffered stream may take only a part, and say nothing
            left = left[sys.stdout.buffer.write(left) :]
        sys.stdout.flush()


def _print_notes(users: list[str], notes: list[str]) -> None:
    strangers = {
        user
        for user, note in zip(users, notes, strict=True)
        if user and UNKNOWN_USER in note and LOOKS_LIKE not in note and NO_USERS not in note
    }
    counts = Counter(part for note in notes if note for part in note.split("; "))
    for note, count in counts.most_common(MAX_NOTES):
        if note == UNKNOWN_USER and strangers:
            note += f" ({some(sorted(strangers))}); see `fedpersonal adapt`"
        print(harmless(f"Note on {count:,} row(s): {note}"), file=sys.stderr)
    if len(counts) > MAX_NOTES:
        print("The column `note` has more notes.", file=sys.stderr)
