"""Predictions as the command writes them."""

import sys
from collections import Counter
from pathlib import Path
from typing import Any

from fedpersonal.datasets.own.summary import some
from fedpersonal.errors import BadInputError
from fedpersonal.fitting.predictions import UNKNOWN_USER
from fedpersonal.storage import table_text, write_table


def write_predictions(columns: dict[str, list[Any]], out: Path | None, data: Path) -> None:
    rows = zip(*columns.values(), strict=True)
    if out is None:
        sys.stdout.buffer.write(table_text(list(columns), rows).encode())
    elif out.is_dir() or out.resolve() == data.resolve():
        raise BadInputError(f"--out {out} is a folder, or the data itself; name another file")
    else:
        write_table(out, list(columns), rows)
        print(f"Wrote {len(columns['note']):,} predictions to {out.absolute()}")
    noted = zip(columns["user"], columns["note"], strict=True)
    strangers = sorted({user or "(none named)" for user, note in noted if UNKNOWN_USER in note})
    for note, count in Counter(
        part for each in columns["note"] for part in each.split("; ")
    ).items():
        if note:
            who = f" ({some(strangers)}); see `fedpersonal adapt`" * (note == UNKNOWN_USER)
            print(f"Note on {count:,} row(s): {note}{who}", file=sys.stderr)
