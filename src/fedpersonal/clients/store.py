"""What a node keeps for its users between messages."""

from flwr.app import RecordDict

from fedpersonal import protocol
from fedpersonal.learning.learner import Tensors

_OURS = "fedpersonal/"


class Store:
    """In the node's Flower state, under a tag for the cell. Earlier cells' entries are dropped."""

    def __init__(self, state: RecordDict, tag: str) -> None:
        self._state, self._prefix = state, f"{_OURS}{tag}/"
        for key in list(state):
            if key.startswith(_OURS) and not key.startswith(self._prefix):
                del state[key]

    def put(self, what: str, user: str, tensors: Tensors) -> None:
        self._state[f"{self._prefix}{what}/{user}"] = protocol.pack(tensors)

    def get(self, what: str, user: str, *, remove: bool = False) -> Tensors:
        key = f"{self._prefix}{what}/{user}"
        if key not in self._state:
            raise LookupError(f"its node has lost its {what}")
        tensors = protocol.unpack(self._state.array_records[key])
        if remove:
            del self._state[key]
        return tensors
