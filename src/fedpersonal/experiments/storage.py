"""Writing files so that a reader, or a crash, never meets half of one."""

import csv
import io
import json
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch

from fedpersonal.errors import BadInputError
from fedpersonal.learning.learner import Tensors
from fedpersonal.protocol import storable

# Of run folders and of every file in them.
FORMAT_VERSION = 1
PARTIAL = ".partial"


def replace_file(path: Path, content: str | bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(path.name + PARTIAL)
    try:
        with partial.open("wb") as file:
            file.write(content.encode() if isinstance(content, str) else content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_table(path: Path, columns: list[str], rows: Iterable[list[Any]]) -> None:
    table = io.StringIO()
    csv.writer(table, lineterminator="\n").writerows([columns, *rows])
    replace_file(path, table.getvalue())


def save_tensors(path: Path, tensors: Tensors, notes: dict[str, Any]) -> None:
    metadata = {"fedpersonal": json.dumps({"format": FORMAT_VERSION, **notes})}
    copies = {name: tensor.clone() for name, tensor in storable(tensors).items()}
    replace_file(path, safetensors.torch.save(copies, metadata))


def load_tensors(path: Path, remedy: str) -> tuple[Tensors, dict[str, Any]]:
    try:
        with safetensors.safe_open(path, "pt") as file:
            notes = json.loads((file.metadata() or {})["fedpersonal"])
            tensors = {name: file.get_tensor(name).clone() for name in sorted(file.keys())}
    except (OSError, KeyError, ValueError, safetensors.SafetensorError) as error:
        raise BadInputError(f"{path} is missing, damaged or not ours ({error}); {remedy}") from None
    check_format(notes, path)
    return tensors, notes


def check_format(notes: dict[str, Any], path: Path) -> None:
    if notes.get("format") != FORMAT_VERSION:
        raise BadInputError(
            f"{path} has format version {notes.get('format')}, and this fedpersonal reads "
            f"version {FORMAT_VERSION}; upgrade fedpersonal"
        )


def file_name(number: int, text: str) -> str:
    """The number makes it unique. The text, made harmless, is only there to be recognized."""
    return f"{number:03}-{re.sub(r'[^a-z0-9]+', '-', text.lower())[-40:].strip('-')}".rstrip("-")
