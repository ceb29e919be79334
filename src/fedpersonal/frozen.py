"""A network's frozen tensors, which are saved once, however many models use them."""

import hashlib
import os
from collections.abc import Mapping, Set
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from fedpersonal.core.tensors import Tensors, upcast
from fedpersonal.storage import FORMAT_WITH_FROZEN, as_bytes, load_tensors, save_tensors, storable

REMEDY = (
    "it holds the network's frozen weights, so keep it beside the models; "
    "run `fedpersonal fit` again to rebuild a fit's"
)


@dataclass
class Frozen:
    tensors: Tensors = field(default_factory=dict)

    @classmethod
    def of(cls, path: Path, notes: dict[str, Any]) -> "Frozen":
        """Those that the file at `path` refers to."""
        if "frozen" not in notes:
            return cls()
        return cls(load_tensors(Path(os.path.normpath(path.parent / notes["frozen"])), REMEDY)[0])

    @cached_property
    def digest(self) -> str:
        whole = hashlib.sha256()
        for name, tensor in sorted(storable(self.tensors).items()):
            whole.update(name.encode())
            whole.update(as_bytes(upcast(tensor)))
        return whole.hexdigest()[:16]

    @cached_property
    def hashes(self) -> dict[str, str]:
        """Of each tensor. `peft` keeps the random first head of a model, which never runs."""
        return {
            name: Frozen({name: tensor}).digest
            for name, tensor in self.tensors.items()
            if "original_module" not in name.split(".")
        }

    def unlike(self, hashes: Mapping[str, Set[str | None]]) -> Tensors:
        """Those for which someone has another hash."""
        own = self.hashes
        return {n: self.tensors[n] for n in own if n in hashes and hashes[n] != {own[n]}}

    def save_with(self, path: Path, tensors: Tensors, notes: dict[str, Any], folder: Path) -> None:
        """Saves the other `tensors` at `path`, with a reference to these in `folder`."""
        if self.tensors:
            own = folder / f"frozen-{self.digest}.safetensors"
            if not own.exists():
                save_tensors(own, self.tensors, {})
            notes = notes | {
                "format": FORMAT_WITH_FROZEN,
                "frozen": os.path.relpath(own, path.parent),
            }
        save_tensors(path, tensors, notes)
