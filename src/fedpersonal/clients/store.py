"""What a node keeps for its users: their state between messages, and their finished models."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from fedpersonal import protocol
from fedpersonal.clients.node import Node
from fedpersonal.core.learner import Tensors
from fedpersonal.storage import digest, load_tensors, model_file, save_tensors

_OURS = "fedpersonal/"


class Store:
    """Under a tag for the run and trial. The tag is a hash, so nothing from a peer names a file.

    On the node's disk, which outlives its process. A node without one has only Flower's state,
    and there earlier trials' entries are dropped.
    """

    def __init__(self, node: Node, order: protocol.Order) -> None:
        self._node, self._order = node, order
        self._tag = digest(order.model_dump_json(include={"run", "method", "seed"}))
        for key in list(node.state):
            if key.startswith(_OURS) and not key.startswith(_OURS + self._tag):
                del node.state[key]

    def put(self, what: str, user: str, tensors: Tensors) -> None:
        if path := self._path(what, user):
            save_tensors(path, tensors, self._notes(user))
        else:
            self._node.state[self._key(what, user)] = protocol.pack(tensors)

    def get(self, what: str, user: str) -> Tensors:
        path, key = self._path(what, user), self._key(what, user)
        if path and path.exists():
            return load_tensors(path, "run again")[0]
        if key not in self._node.state:
            raise LookupError(f"its node has lost its {what}")
        return protocol.unpack(self._node.state.array_records[key])

    def remove(self, what: str, user: str) -> None:
        self._node.state.pop(self._key(what, user), None)
        if path := self._path(what, user):
            with suppress(FileNotFoundError):
                path.unlink()

    def keep_model(self, user: str | None, tensors: Tensors, epochs: int | None = None) -> None:
        """For the owner to load. Without a user, the shared model."""
        node, method = self._node, self._order.method
        if node.folder:
            notes = self._notes(user) | {
                "network": node.network if user is None else method.personal_network(node.network),
                "schema": node.schema.as_json(),
                "epochs": epochs,
            }
            save_tensors(node.folder / "models" / self._tag / model_file(user), tensors, notes)

    def _notes(self, user: str | None) -> dict[str, Any]:
        return {"user": user} | self._order.model_dump(include={"run", "round", "method", "seed"})

    def _key(self, what: str, user: str) -> str:
        return f"{_OURS}{self._tag}/{what}/{user}"

    def _path(self, what: str, user: str) -> Path | None:
        folder = self._node.folder
        return folder and folder / "state" / self._tag / f"{digest(what)}-{model_file(user)}"
