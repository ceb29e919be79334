"""A simulation's copy of its users' state, beside a checkpoint. Real nodes have their own disks."""

import sqlite3
import zlib
from collections.abc import Iterator
from contextlib import closing, contextmanager
from itertools import islice
from pathlib import Path

from fedpersonal import protocol
from fedpersonal.core.tensors import Tensors
from fedpersonal.errors import BadInputError, RunFailedError
from fedpersonal.methods.exchange import Call
from fedpersonal.storage import (
    FORMAT_VERSION,
    as_bytes,
    check_format,
    deserialized,
    load_tensors,
)
from fedpersonal.strategies.directory import in_batches
from fedpersonal.strategies.strategy import PersonalizedStrategy

# Of the models of the users who are fetched together.
BYTES_AT_ONCE = 2**23
MIN_USERS_AT_ONCE = 10
REMEDY = "run in a new folder"
# For someone who is reading the file.
WAIT_SECONDS = 600


class Backups:
    """A user's state also has the versions that the checkpoint before needs, so it may be newer.

    It is in one SQLite file, since a file for each user would wait for the disk thousands of times.
    """

    def __init__(self, strategy: PersonalizedStrategy, checkpoint: Path, model_bytes: int) -> None:
        self._strategy, self._path = strategy, checkpoint.with_suffix(".sqlite")
        self.needed = strategy.round_method.keeps_state and not strategy.directory.keeps_models
        self._at_once = max(BYTES_AT_ONCE // max(model_bytes, 1), MIN_USERS_AT_ONCE)
        self.changed = set[str]()

    def save(self) -> None:
        if self.needed:
            directory = self._strategy.directory
            present = sorted(u for u in self.changed if directory.host(u) not in directory.away)
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with self._database() as database:
                database.executemany("REPLACE INTO states VALUES (?, ?, ?)", self._fetch(present))
        self.changed.clear()

    def restore(self, written: bool) -> None:
        """`written` if the checkpoint says that it has a backup."""
        if self.needed:
            if written and not (self._path.exists() and self._path.stat().st_size):
                raise BadInputError(f"{self._path} is missing or empty; put it back, or {REMEDY}")
            for saved in self._of_single_files(), self._of_database():
                while calls := list(islice(saved, self._at_once)):
                    self._call(protocol.RESTORE, calls)

    def discard(self) -> None:
        """Without its checkpoint, it is of rounds that will be run again."""
        for path in self._path, *self._single_files():
            path.unlink(missing_ok=True)

    def _fetch(self, users: list[str]) -> Iterator[tuple[str, memoryview, int]]:
        for batch in in_batches(users, self._at_once):
            for user, sent in self._call(protocol.BACKUP, list(map(Call, batch))).items():
                if sent:
                    yield user, (state := as_bytes(sent[protocol.STATE])), zlib.crc32(state)

    def _of_database(self) -> Iterator[Call]:
        if not self._path.exists():
            return
        with self._database() as database:
            for user, state, crc32 in database.execute("SELECT user, state, crc32 FROM states"):
                if zlib.crc32(state) != crc32:
                    raise BadInputError(f"{self._path} is damaged; {REMEDY}")
                yield Call(user, deserialized(state))

    def _single_files(self) -> list[Path]:
        """The first release kept one for each user."""
        return sorted(self._path.with_suffix("").glob("*.safetensors"))

    def _of_single_files(self) -> Iterator[Call]:
        for path in self._single_files():
            state, notes = load_tensors(path, REMEDY)
            yield Call(notes["user"], state)

    @contextmanager
    def _database(self) -> Iterator[sqlite3.Connection]:
        """What the block changes is kept whole or not at all."""
        try:
            with closing(sqlite3.connect(self._path, WAIT_SECONDS)) as database, database:
                (version,) = database.execute("PRAGMA user_version").fetchone()
                if version:
                    check_format({"format": version}, self._path)
                else:
                    database.executescript(
                        "BEGIN; CREATE TABLE states (user TEXT PRIMARY KEY, state BLOB, crc32 INT);"
                        f"PRAGMA user_version = {FORMAT_VERSION}; COMMIT;"
                    )
                yield database
        except sqlite3.DataError:
            raise RunFailedError("a user's state is over a checkpoint's limit of 1 GB") from None
        except sqlite3.OperationalError as error:  # such as a full disk
            raise OSError(f"cannot use {self._path}: {error}") from None
        except sqlite3.DatabaseError as error:
            raise BadInputError(f"{self._path} is damaged ({error}); {REMEDY}") from None

    def _call(self, task: str, calls: list[Call]) -> dict[str, Tensors]:
        results = self._strategy.federation.call(task, calls, method=self._strategy.round_method)
        for call, result in zip(calls, results, strict=True):
            if result.error:
                raise RunFailedError(
                    f"the state of {call.user} cannot be checkpointed: {result.error}"
                )
        return {call.user: result.tensors for call, result in zip(calls, results, strict=True)}
