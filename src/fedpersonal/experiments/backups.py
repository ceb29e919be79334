"""A simulation's copy of its users' state, beside a checkpoint. Real nodes have their own disks."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from fedpersonal import protocol
from fedpersonal.core.learner import Tensors, with_prefix
from fedpersonal.errors import RunFailedError
from fedpersonal.storage import digest, load_tensors, model_file, save_tensors
from fedpersonal.strategies.base import PersonalizedStrategy
from fedpersonal.strategies.roster import in_batches

USERS_AT_ONCE = 10


class Backups:
    """A user's file also has the versions that the checkpoint before needs, so it may be newer."""

    def __init__(self, strategy: PersonalizedStrategy[Any], folder: Path, timeout: float) -> None:
        self._strategy, self._folder, self._timeout = strategy, folder, timeout
        self._needed = strategy.settings.keeps_state and not strategy.roster.keeps_models
        self.changed = set[str]()

    def save(self) -> None:
        roster = self._strategy.roster
        if self._needed:
            present = sorted(user for user in self.changed if roster.host(user) not in roster.away)
            for users in self._batches(present):
                for user, versions in self._ask(protocol.BACKUP, users, {}).items():
                    save_tensors(self._folder / model_file(user), versions, {"user": user})
        self.changed.clear()

    def restore(self) -> None:
        if not self._needed:
            return
        everyone = (user for own in self._strategy.roster.users.values() for user in own)
        saved = [u for u in everyone if (self._folder / model_file(u)).exists()]
        for users in self._batches(saved):
            tensors: Tensors = {}
            for user in users:
                versions, _ = load_tensors(self._folder / model_file(user), "run in a new folder")
                tensors |= with_prefix(f"{digest(user)}/", versions)
            self._ask(protocol.RESTORE, users, tensors)

    def _batches(self, users: list[str]) -> Iterator[list[str]]:
        """Each of one node."""
        for own in self._strategy.roster.by_node(users, at_home=True).values():
            yield from in_batches(own, USERS_AT_ONCE)

    def _ask(self, message_type: str, users: list[str], tensors: Tensors) -> dict[str, Tensors]:
        report, found = self._strategy.ask(message_type, 0, users, tensors, self._timeout)
        for user, reason in report.failed.items():
            raise RunFailedError(f"the state of {user} cannot be checkpointed: {reason}")
        return found
