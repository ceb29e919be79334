"""What a node keeps for its users: their state between messages, and their finished models."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from shutil import rmtree
from typing import Any, cast

import torch
from flwr.app import ArrayRecord

from fedpersonal import protocol
from fedpersonal.clients.node import Node
from fedpersonal.core.tensors import Tensors, with_prefix
from fedpersonal.frozen import Frozen
from fedpersonal.models.factory import saved_arguments
from fedpersonal.protocol import STATE
from fedpersonal.storage import (
    deserialized,
    digest,
    load_tensors,
    model_file,
    replace_file,
    save_tensors,
    serialized,
)

# A user's state after each round that a run may go back to. It is stored as `round/name`.
Versions = dict[int | None, Tensors]


class Store:
    """Under a tag for the run and trial. The tag is a hash, so nothing from a peer names a file.

    It is on the node's disk, which outlives its process. A node without one has a scratch
    folder or else Flower's state, where earlier trials' entries are dropped.
    """

    prefix = "fedpersonal/"

    def __init__(self, node: Node, request: protocol.Request) -> None:
        self._node, self._request = node, request
        self._frozen = Frozen(node.network.frozen if request.method.uses_network else {})
        self._tag = self.tag_of(request)
        self._folder = node.folder and node.folder / "state" / self._tag
        if node.scratch and not node.folder:
            self._folder = node.scratch / self.prefix / self._tag
            for earlier in set(self._folder.parent.glob("*")) - {self._folder}:
                rmtree(earlier)
        for key in list(node.state):
            if key.startswith(self.prefix) and not key.startswith(self.prefix + self._tag):
                del node.state[key]

    def tag_of(self, request: protocol.Request) -> str:
        # A stored format: a killed run finds its users' state only if this text stays the same.
        return digest(request.model_dump_json(include={"run", "method", "seed"}))

    def has(self, what: str, user: str) -> bool:
        path = self._path(what, user)
        return path.exists() if path else self._key(what, user) in self._node.state

    def put(self, what: str, user: str, tensors: Tensors) -> None:
        if not (path := self._path(what, user)):
            self._node.state[self._key(what, user)] = protocol.pack(tensors)
        elif self._node.folder:
            save_tensors(path, tensors, self._notes(user))
        else:
            replace_file(path, serialized(tensors), durably=False)

    def get(self, what: str, user: str) -> Tensors:
        if self._node.folder and (path := self._path(what, user)) and path.exists():
            tensors = load_tensors(path, "run again")[0]
        elif blob := self._blob(what, user):
            tensors = deserialized(blob)
        else:
            raise LookupError(f"its node has lost its {what}")
        return {name: tensor.to(self._node.device) for name, tensor in tensors.items()}

    def _blob(self, what: str, user: str) -> bytes:
        """An entry as it is kept, in the safetensors format. It is empty if there is none."""
        if path := self._path(what, user):
            with suppress(FileNotFoundError):
                return path.read_bytes()
        packed = self._node.state.get(self._key(what, user))
        return protocol.blob_of(cast(ArrayRecord, packed)) if packed else b""

    def remove(self, what: str, user: str) -> None:
        self._node.state.pop(self._key(what, user), None)
        if path := self._path(what, user):
            path.unlink(missing_ok=True)

    def versions(self, user: str) -> Versions:
        with suppress(LookupError):
            return protocol.by_number(self.get(STATE, user))
        return {}

    def backup(self, user: str) -> Tensors:
        """The bytes of the user's versions, which a checkpoint keeps without reading them."""
        blob = bytearray(self._blob(STATE, user))
        return {STATE: torch.asarray(blob, dtype=torch.uint8)} if blob else {}

    def keep_state(self, user: str, state: Tensors, earlier: Versions) -> None:
        now = self._request.round
        kept = with_prefix(f"{now}/", state)
        # A disk keeps what a worker wrote before it died, so the round must be repeatable from it.
        for needed in (*self._request.needed_rounds, *([now] if self._folder else [])):
            version = _latest(earlier, min(needed, now - 1))
            kept |= with_prefix(f"{version}/", earlier.get(version, {}))
        self.put(STATE, user, kept)

    def keep_model(self, user: str | None, tensors: Tensors, epochs: int | None = None) -> None:
        """For the owner to load. Without a user, the shared model."""
        node, architecture = self._node, self._request.method.architecture
        if node.folder:
            notes = self._notes(user) | {
                "network": saved_arguments(node.network_arguments, architecture, user is not None),
                "architecture": {} if user is None else architecture,
                "schema": node.schema.as_json(),
                "epochs": epochs,
            }
            models = node.folder / "models"
            self._frozen.save_with(models / self._tag / model_file(user), tensors, notes, models)

    def _notes(self, user: str | None) -> dict[str, Any]:
        return {"user": user} | self._request.model_dump(include={"run", "round", "method", "seed"})

    def _key(self, what: str, user: str) -> str:
        return f"{self.prefix}{self._tag}/{what}/{user}"

    def _path(self, what: str, user: str) -> Path | None:
        return self._folder and self._folder / f"{digest(what)}-{model_file(user)}"


@dataclass(frozen=True)
class OwnStore:
    """One user's entries."""

    _store: Store
    _user: str

    def has(self, what: str) -> bool:
        return self._store.has(what, self._user)

    def get(self, what: str) -> Tensors:
        return self._store.get(what, self._user)

    def put(self, what: str, tensors: Tensors) -> None:
        self._store.put(what, self._user, tensors)


def state_after(versions: Versions, server_round: int) -> Tensors:
    return versions.get(_latest(versions, server_round), {})


def _latest(rounds: Iterable[int | None], until: int) -> int:
    return max((each for each in rounds if each and each <= until), default=0)
