"""A simulation's copy of its users' state, beside a checkpoint. Real nodes have their own disks."""

from collections.abc import Iterator
from pathlib import Path

from fedpersonal import protocol
from fedpersonal.core.tensors import Tensors
from fedpersonal.errors import RunFailedError
from fedpersonal.methods.exchange import Call
from fedpersonal.storage import load_tensors, model_file, open_tensors, save_tensors
from fedpersonal.strategies.directory import in_batches
from fedpersonal.strategies.strategy import PersonalizedStrategy

USERS_AT_ONCE = 10


class Backups:
    """A user's file also has the versions that the checkpoint before needs, so it may be newer."""

    def __init__(self, strategy: PersonalizedStrategy, folder: Path) -> None:
        self._strategy, self._folder = strategy, folder
        self._needed = strategy.round_method.keeps_state and not strategy.directory.keeps_models
        self.changed = set[str]()

    def save(self) -> None:
        directory = self._strategy.directory
        present = [
            u for u in self.changed if self._needed and directory.host(u) not in directory.away
        ]
        for users in in_batches(sorted(present), USERS_AT_ONCE):
            for user, versions in self._call(protocol.BACKUP, list(map(Call, users))):
                save_tensors(self._folder / model_file(user), versions, {"user": user})
        self.changed.clear()

    def restore(self) -> None:
        paths = self._folder.glob("*.safetensors") if self._needed else ()
        saved = sorted(open_tensors(path, "run in a new folder")[1]["user"] for path in paths)
        for users in in_batches(saved, USERS_AT_ONCE):
            files = {user: self._folder / model_file(user) for user in users}
            calls = [
                Call(u, load_tensors(file, "run in a new folder")[0]) for u, file in files.items()
            ]
            list(self._call(protocol.RESTORE, calls))

    def _call(self, task: str, calls: list[Call]) -> Iterator[tuple[str, Tensors]]:
        results = self._strategy.federation.call(task, calls, method=self._strategy.round_method)
        for call, result in zip(calls, results, strict=True):
            if result.error:
                raise RunFailedError(
                    f"the state of {call.user} cannot be checkpointed: {result.error}"
                )
            yield call.user, result.tensors
