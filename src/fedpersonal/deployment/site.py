"""A site's side: a node that stays in one process, and runs only the ClientApp that it is given."""

import json
import math
import time
from collections.abc import Callable
from datetime import UTC, datetime
from logging import getLogger
from pathlib import Path

from flwr.app import Context, Error, Message, RecordDict, UserConfig
from flwr.clientapp import ClientApp
from flwr.common.constant import ErrorCode

from fedpersonal.deployment.connection import Connection
from fedpersonal.deployment.credentials import NODE_KEY, PrivateKey, read_node_key, write_node_key
from fedpersonal.deployment.files import CONNECTION, FORMAT, occupied
from fedpersonal.deployment.flower import to_bytes
from fedpersonal.deployment.greeting import summary
from fedpersonal.deployment.invitations import Invitation
from fedpersonal.deployment.status import STATUS, Status
from fedpersonal.errors import RunFailedError, describe, one_line
from fedpersonal.storage import writing

logger = getLogger("fedpersonal")

MESSAGES = "messages.jsonl"
STATUS_SECONDS = 1.0


def _message_type(message: Message) -> str:
    return message.metadata.message_type


def _kept_at_site(error: Exception) -> str:
    return f"{type(error).__name__}: the site has the details"


def serve(
    invitation: Invitation,
    folder: Path,
    app: ClientApp,
    node_config: UserConfig | None = None,
    kind_of: Callable[[Message], str] = _message_type,
    tell_error: Callable[[Exception], str] = _kept_at_site,
    key: PrivateKey | None = None,
    patience: Callable[[], float] = lambda: math.inf,
) -> bool:
    """Answers the organizer until the run has finished. Without a `key`, the folder has its own.

    `kind_of` names a request in the log. `tell_error` is what the organizer learns of an error
    that `app` raises. It returns False if the organizer was silent for `patience` seconds.
    """
    with occupied(folder):
        site = _Site(invitation, folder, app, node_config or {}, kind_of, tell_error, key)
        ending = site.connection.serve(site.answer, patience)
        error = ending.error if ending else ""
        site.status.state, site.status.progress = "failed" if error else "finished", ""
        site.save_status()
    if error:
        raise RunFailedError(one_line(error))
    return ending is not None


def _own_key(path: Path) -> PrivateKey:
    if not path.exists():
        write_node_key(path)
    return read_node_key(path, "delete it, and ask the organizer for a new invitation")


class _Site:
    def __init__(
        self,
        invitation: Invitation,
        folder: Path,
        app: ClientApp,
        node_config: UserConfig,
        kind_of: Callable[[Message], str],
        tell_error: Callable[[Exception], str],
        key: PrivateKey | None,
    ) -> None:
        self._folder, self._app, self._node_config = folder, app, node_config
        self._kind_of, self._tell_error = kind_of, tell_error
        self.status, self._saved_at = Status(title=f"Node {invitation.site or folder.name}"), 0.0
        key = key or _own_key(folder / CONNECTION / NODE_KEY)
        self.connection = Connection(invitation, key, self._say)
        self._context: Context | None = None
        self._last: Message | None = None

    def _say(self, text: str) -> None:
        if text != self.status.progress:
            logger.warning("%s", text)
            self.status.progress = text
            self.save_status()

    def save_status(self) -> None:
        self.status.write(self._folder / STATUS)
        self._saved_at = time.monotonic()

    def answer(self, message: Message) -> Message:
        kind = self._kind_of(message)
        self._log("received", kind, message)
        self.status.last_message = summary(message, kind)
        if time.monotonic() - self._saved_at > STATUS_SECONDS:
            self.save_status()
        # If only the reply was lost, the work is not done again.
        if not self._last or self._last.metadata.reply_to_message_id != message.metadata.message_id:
            self._last = self._reply(message)
        self._log("sent", kind, self._last)
        return self._last

    def _reply(self, message: Message) -> Message:
        run, node = message.metadata.run_id, message.metadata.dst_node_id
        if not self._context or self._context.run_id != run:
            if other := self.connection.fleet.other_app(run):
                reason = "this node runs only the fedpersonal that is installed on it"
                self._say(f"Refused the server's app {one_line(other)!r}: {reason}")
                return Message(Error(ErrorCode.LOAD_CLIENT_APP_EXCEPTION, reason), reply_to=message)
            self._context = Context(run, node, dict(self._node_config), RecordDict(), {})
        try:
            return self._app(message, self._context)
        except Exception as error:
            logger.exception("No answer to %s: %s", one_line(summary(message)), describe(error))
            told = Error(ErrorCode.CLIENT_APP_RAISED_EXCEPTION, self._tell_error(error))
            return Message(told, reply_to=message)

    def _log(self, direction: str, kind: str, message: Message) -> None:
        """A message is on record before it leaves."""
        line = {
            "format": FORMAT,
            "time": datetime.now(UTC).isoformat(timespec="seconds"),
            "direction": direction,
            "kind": "error" if message.has_error() else kind,
            "round": message.metadata.group_id,
            "bytes": len(to_bytes(message)),
        }
        with writing(path := self._folder / MESSAGES), path.open("a") as file:
            file.write(json.dumps(line) + "\n")
