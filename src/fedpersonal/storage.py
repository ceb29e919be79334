"""Writing files so that a reader, or a crash, never meets half of one."""

import csv
import hashlib
import json
import os
import re
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import safetensors
import safetensors.numpy
import safetensors.torch
import torch

from fedpersonal.core.tensors import Tensors, cloned
from fedpersonal.errors import BadInputError

# Of run folders and of every file in them.
FORMAT_VERSION = 1
# Of a model or checkpoint whose frozen tensors are in another file.
FORMAT_WITH_FROZEN = 2
PARTIAL = ".partial"
# A plain signed number is no formula. Apostrophes count too, so that the guard can be taken off.
_FORMULA = re.compile(r"(?![-+]?\d+(\.\d+)?([eE][-+]?\d+)?\Z)'*(\s*[-+=@]|[\t\r])")


@contextmanager
def writing(target: Path | str) -> Iterator[None]:
    """A failed write names no file by itself."""
    try:
        yield
    except OSError as error:
        raise OSError(error.errno, f"cannot write {target}: {error.strerror or error}") from None


def replace_file(
    path: Path, content: str | bytes, private: bool = False, durably: bool = True
) -> None:
    """A `private` file is readable by its owner alone from the first moment.

    One that is not written `durably` outlasts its process, but perhaps not a power cut.
    """
    with writing(path):
        _replace_file(path, content, 0o600 if private else 0o666, durably)


def _replace_file(path: Path, content: str | bytes, mode: int, durably: bool) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(path.name + PARTIAL)
    try:
        with open(partial, "wb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            file.write(content.encode() if isinstance(content, str) else content)
            if durably:
                file.flush()
                os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    if durably:
        sync_folder(path.parent)


def sync_folder(path: Path) -> None:
    """Or a power cut could keep a later file's new name and lose this folder's."""
    folder = os.open(path, os.O_RDONLY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)


def write_table(path: Path, columns: list[str], rows: Iterable[Sequence[Any]]) -> None:
    replace_file(path, table_text(columns, rows))


def table_text(columns: list[str], rows: Iterable[Sequence[Any]]) -> str:
    """Text that a spreadsheet would run as a formula gets an apostrophe before it."""
    lines: list[str] = []
    # The writer quotes only those line breaks that its own line ending has.
    writer = csv.writer(SimpleNamespace(write=lines.append), lineterminator="\r\n")
    for row in chain([columns], rows):
        writer.writerow(["'" + c if isinstance(c, str) and _FORMULA.match(c) else c for c in row])
    return "".join(f"{line[:-2]}\n" for line in lines)


def read_table(path: Path) -> Iterator[dict[str, str]]:
    """One that `write_table` wrote, with its text as it was given."""
    with path.open(encoding="utf-8-sig", newline="") as file:
        for row in csv.DictReader(file):
            yield {key: _unguarded(cell) for key, cell in row.items()}


def _unguarded(cell: str) -> str:
    return cell[1:] if cell[:1] == "'" and _FORMULA.match(cell[1:]) else cell


def storable(tensors: Tensors) -> Tensors:
    return {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}


def serialized(tensors: Tensors, metadata: dict[str, str] | None = None) -> bytes:
    stored = storable(tensors)
    if any(t.is_floating_point() and t.itemsize < 4 for t in stored.values()):
        # NumPy lacks bfloat16. Torch's writer refuses tensors that share their memory.
        return safetensors.torch.save(cloned(stored), metadata)
    # The same bytes, several times sooner.
    return safetensors.numpy.save({name: t.numpy() for name, t in stored.items()}, metadata)


def deserialized(content: bytes) -> Tensors:
    # The format keeps no order, and the last bit of a norm depends on it.
    return dict(sorted(safetensors.torch.load(content).items()))


def save_tensors(path: Path, tensors: Tensors, notes: dict[str, Any]) -> None:
    stored = storable(tensors)
    notes = {"format": FORMAT_VERSION, **notes, "crc32": checksum(stored)}
    replace_file(path, serialized(stored, {"fedpersonal": json.dumps(notes)}))


def open_tensors(path: Path, remedy: str) -> tuple[Any, dict[str, Any]]:
    """The mapped file, of which no tensor has been read, and its notes."""
    try:
        file = safetensors.safe_open(path, "pt")
        notes = json.loads((file.metadata() or {})["fedpersonal"])
    except (OSError, KeyError, ValueError, safetensors.SafetensorError) as error:
        raise BadInputError(f"{path} is missing, damaged or not ours ({error}); {remedy}") from None
    check_format(notes, path, FORMAT_WITH_FROZEN)
    return file, notes


def load_tensors(path: Path, remedy: str) -> tuple[Tensors, dict[str, Any]]:
    file, notes = open_tensors(path, remedy)
    tensors = {name: file.get_tensor(name).clone() for name in sorted(file.keys())}
    if notes.pop("crc32", None) not in (None, checksum(tensors)):  # 207e003 stored none
        raise BadInputError(f"{path} is damaged; {remedy}")
    return tensors, notes


def as_bytes(tensor: torch.Tensor) -> memoryview:
    # A tensor of one value counts as contiguous whatever its stride.
    return tensor.contiguous().as_strided([tensor.numel()], [1]).view(torch.uint8).numpy().data


def checksum(tensors: Tensors) -> int:
    found = 0
    for name in sorted(tensors):
        found = zlib.crc32(as_bytes(tensors[name]), found)
    return found


def check_format(notes: dict[str, Any], path: Path, latest: int = FORMAT_VERSION) -> None:
    if notes.get("format") not in range(1, latest + 1):
        raise BadInputError(
            f"{path} has format version {notes.get('format')}, and this fedpersonal reads "
            f"up to version {latest}; upgrade fedpersonal"
        )


def file_name(number: int, text: str) -> str:
    """The number makes it unique. The text, made harmless, is only there to be recognized."""
    return f"{number:03}-{_harmless(text)}".rstrip("-")


def model_file(user: str | None) -> str:
    """Without a user, the shared model's. The same in every folder, so no index is needed."""
    if user is None:
        return "shared.safetensors"
    return f"{digest(user)}-{_harmless(user)}".rstrip("-") + ".safetensors"


def digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:16]


def _harmless(text: str) -> str:
    return re.sub(r"[^a-z0-9]+", "-", text.lower())[-40:].strip("-")
