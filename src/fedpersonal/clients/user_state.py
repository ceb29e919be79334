"""What a user carries from round to round, such as a private classifier."""

from collections.abc import Iterable

from fedpersonal import protocol
from fedpersonal.clients.store import Store
from fedpersonal.core.learner import Tensors, with_prefix

_WHAT = "state"


class UserState:
    """Each version is tagged with its round, so a run can go back to a checkpoint."""

    def __init__(self, store: Store, user: str) -> None:
        self._store, self._user = store, user

    def versions(self) -> Tensors:
        """All of them, as `round/name`."""
        try:
            return self._store.get(_WHAT, self._user)
        except LookupError:
            return {}

    def restore(self, versions: Tensors) -> None:
        self._store.put(_WHAT, self._user, versions)

    def after(self, server_round: int) -> Tensors:
        by_round = protocol.by_number(self.versions())
        return by_round.get(_latest(by_round, server_round), {})

    def keep(self, server_round: int, state: Tensors, needed_rounds: list[int]) -> None:
        by_round, kept = protocol.by_number(self.versions()), with_prefix(f"{server_round}/", state)
        for needed in needed_rounds:
            version = _latest(by_round, min(needed, server_round - 1))
            kept |= with_prefix(f"{version}/", by_round.get(version, {}))
        self.restore({name: tensor.detach().clone() for name, tensor in kept.items()})


def _latest(rounds: Iterable[int | None], until: int) -> int:
    return max((each for each in rounds if each and each <= until), default=0)
