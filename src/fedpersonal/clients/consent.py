"""What may leave a node, and what it may import. No message has a say in it."""

import hashlib
import os
import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

import torch
from filelock import FileLock
from torch import Tensor

from fedpersonal.core.examples import Examples
from fedpersonal.errors import BadInputError

CAP, FOLDER, EXPORT, SIMULATED = "share-samples", "state-dir", "export-models", "simulated"
IMPORTS, NETWORK = "imports", "network"
RECORD = "shared-samples.v1.txt"


@dataclass(frozen=True)
class Consent:
    """At most `cap` distinct samples ever leave, as the file `record` shows. None is no limit."""

    cap: int | None = 0
    record: Path | None = None
    exports: bool = False

    @classmethod
    def of(cls, node_config: Mapping[str, object], folder: Path | None = None) -> "Consent":
        simulated = is_simulated(node_config)
        exports = node_config.get(EXPORT, simulated) is True
        if CAP not in node_config:
            return cls(None if simulated else 0, None, exports)
        cap, folder = node_config[CAP], state_folder(node_config) or folder
        if type(cap) is not int or cap < 0:
            raise BadInputError(f"node config: `{CAP}` must be a whole number, but it is {cap!r}")
        if cap and not folder:
            raise BadInputError(
                f"node config: `{CAP}` needs `{FOLDER}`, an absolute path for the node's record"
            )
        return cls(cap, folder and folder / RECORD, exports)

    @property
    def given(self) -> bool:
        return self.cap != 0

    def release(self, rows: Examples) -> Tensor:
        """Which of the rows may leave. They are on record before this returns.

        A row is known by its content, so no other seed or split makes it new or old.
        """
        if not self.cap or self.record is None:
            return torch.full((len(rows),), self.cap is None)
        self.record.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{self.record}.lock"), self.record.open("a+", encoding="ascii") as file:
            file.seek(0)
            gone, allowed = set(file.read().split()), []
            for inputs, targets in zip(rows.inputs.cpu(), rows.targets.cpu(), strict=True):
                mark = hashlib.sha256(
                    inputs.numpy().tobytes() + targets.numpy().tobytes()
                ).hexdigest()
                if mark not in gone and len(gone) < self.cap:
                    gone.add(mark)
                    file.write(f"\n{mark}")
                allowed.append(mark in gone)
            file.flush()
            os.fsync(file.fileno())
        return torch.tensor(allowed, dtype=torch.bool)


def state_folder(node_config: Mapping[str, object]) -> Path | None:
    folder = node_config.get(FOLDER)
    # Or the record of what has left would depend on where the node was started.
    if folder is not None and not Path(str(folder)).is_absolute():
        raise BadInputError(f"node config: `{FOLDER}` must be an absolute path, not {folder!r}")
    return None if folder is None else Path(str(folder))


def allowed_imports(node_config: Mapping[str, object], more: Iterable[str]) -> set[str] | None:
    """None in a simulation, whose nodes are the server's own processes."""
    if is_simulated(node_config):
        return None
    listed = ",".join(str(node_config.get(key, "")) for key in (IMPORTS, NETWORK))
    return {*more, *(name.strip() for name in listed.split(","))}


def is_simulated(node_config: Mapping[str, object]) -> bool:
    return node_config.get(SIMULATED) is True or _in_flowers_simulation()


def _in_flowers_simulation() -> bool:
    """Its node config looks like a real node's, but only it runs a ClientApp in its Ray actor."""
    ray = sys.modules.get("ray")
    if ray is None or "flwr.simulation.ray_transport.ray_actor" not in sys.modules:
        return False
    return bool(ray.is_initialized() and ray.get_runtime_context().get_actor_id())
