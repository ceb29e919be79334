"""The server's record of its sites: who is connected, and which messages await an answer."""

import threading
import time
from collections.abc import Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass, field
from logging import getLogger
from pathlib import Path
from typing import Any

from cryptography.hazmat.primitives.serialization import load_pem_public_key
from flwr.app import Error, Message
from flwr.common.constant import ErrorCode

from fedpersonal.deployment.credentials import checked_key
from fedpersonal.deployment.flower import SuperLink, public_bytes, with_metadata
from fedpersonal.deployment.greeting import Ending, Greeting, Welcome, summary
from fedpersonal.deployment.invitations import VERSION, PublicSettings, Sites
from fedpersonal.deployment.status import STATUS, Status
from fedpersonal.errors import BadInputError, one_line

logger = getLogger("fedpersonal")

CONNECTED, AWAY, NOT_JOINED = "connected", "not connected", "has not joined"


@dataclass
class _Awaited:
    message: Message
    reply: Future[Message] = field(default_factory=Future)
    since: float = field(default_factory=time.monotonic)

    @property
    def node(self) -> int:
        return self.message.metadata.dst_node_id


class Link:
    """Any thread may call it. A site has one node id while this lasts, whatever its key.

    Without `invited` sites, it admits those that are registered. If it `waits_for_all`, every site
    counts as present, and a message's deadline runs only while its site is connected.
    """

    def __init__(
        self,
        folder: Path,
        status: Status,
        invited: Sequence[str] | None = None,
        settings: PublicSettings | None = None,
        waits_for_all: bool = False,
    ) -> None:
        self._folder, self._sites, self.status = folder, Sites(folder), status
        self._invited, self._settings, self._waits_for_all = invited, settings or {}, waits_for_all
        self.superlink, self._lock = SuperLink(self._on_reply), threading.RLock()
        self.nodes: dict[str, int] = {}
        self.ending: Ending | None = None
        self.told: set[int] = set()
        self._awaited: dict[str, _Awaited] = {}
        self._listeners: dict[Future[None], int] = {}
        self._keys: dict[str, str] = {}
        self._states: dict[str, str] = {}
        self._written: Status | None = None
        self._sent = 0
        self.refresh()

    def present(self) -> list[int]:
        return sorted(self.nodes.values() if self._waits_for_all else self.superlink.connected())

    def admit(self, greeting: Greeting) -> Welcome | None:
        """None for a node that has no invitation, and whose key is not registered yet."""
        key = public_bytes(checked_key(load_pem_public_key, greeting.key.encode())).decode()
        with self._lock:
            self._read_keys()
            name = greeting.site or next((n for n, own in self._keys.items() if own == key), "")
            if not name:
                return None
            if greeting.site:
                self._sites.check(name, greeting.secret, key)
            try:
                self._check_fit(name, greeting)
            except BadInputError as error:
                logger.warning("%s cannot join: %s", name, error)
                raise
            if self._keys[name] != key:
                self._sites.bind(name, greeting.secret, key)
                self._read_keys()
            return Welcome(node=self.nodes[name], time=time.time())

    def _check_fit(self, name: str, greeting: Greeting) -> None:
        if name not in self.nodes:
            raise BadInputError(f"{name} is not among this run's sites; the organizer can add it")
        if greeting.version != VERSION:
            raise BadInputError(
                f"the server has fedpersonal {VERSION} and {name} has "
                f"{one_line(greeting.version)}; install the same version on both"
            )
        if greeting.settings != self._settings:
            raise BadInputError(
                f"the run's settings are not those in the invitation of {name}; "
                "join with the invitation that the organizer's folder has now"
            )

    def send(self, message: Message) -> Future[Message]:
        """Its TTL is the deadline. To withdraw it, cancel the result."""
        with self._lock:
            name = self.superlink.send(message)
            awaited = self._awaited[name] = _Awaited(message)
            awaited.reply.add_done_callback(lambda _: self._forget(name))
            self._sent += 1
            self.status.last_message = f"number {self._sent}, {summary(message)}"
            self.wake(awaited.node)
        return awaited.reply

    def _forget(self, name: str) -> None:
        with self._lock:
            del self._awaited[name]
            self.superlink.withdraw(name)

    def _on_reply(self, reply: Message) -> None:
        with self._lock:
            if awaited := self._awaited.get(reply.metadata.reply_to_message_id):
                asked = awaited.message.metadata.message_id
                _resolve(awaited.reply, with_metadata(reply, reply_to_message_id=asked))

    def news_for(self, node: int) -> Future[None]:
        """It is done when the node has a message, or the run has ended."""
        with self._lock:
            self._listeners = {f: own for f, own in self._listeners.items() if not f.done()}
            self._listeners[news := Future[None]()] = node
            if self.ending or any(each.node == node for each in self._awaited.values()):
                self.wake(node)
        return news

    def wake(self, node: int | None = None) -> None:
        with self._lock:
            for news, own in self._listeners.items():
                if node in (None, own):
                    _resolve(news, None)

    def refresh(self) -> None:
        """Takes up changed keys, gives up on overdue messages, and writes the status."""
        with self._lock:
            self._read_keys()
            connected = self.superlink.connected()
            for awaited in list(self._awaited.values()):
                self._check_deadline(awaited, awaited.node in connected)
            busy = {awaited.node for awaited in self._awaited.values()}
            for name, node in self.nodes.items():
                state = CONNECTED if node in connected else AWAY if self._keys[name] else NOT_JOINED
                was_connected = self._states.get(name) == CONNECTED
                if was_connected != (state == CONNECTED) and not self.ending:
                    logger.warning("%s: %s", name, state)
                self._states[name] = state
                self.status.sites[name] = state + "; its answer is awaited" * (node in busy)
            if self.status != self._written:
                (status := self.status.model_copy(deep=True)).write(self._folder / STATUS)
                self._written = status

    def _read_keys(self) -> None:
        sites = self._sites.read()
        names = [name for name in self._invited or sites if name in sites]
        self.nodes = self.nodes | {
            n: self.superlink.add_node() for n in names if n not in self.nodes
        }
        self._keys = dict.fromkeys(self.nodes, "") | {name: sites[name].key for name in names}
        self.superlink.set_keys(
            {key.encode(): self.nodes[n] for n, key in self._keys.items() if key}
        )

    def _check_deadline(self, awaited: _Awaited, connected: bool) -> None:
        now, error = time.monotonic(), None
        if not connected and self._waits_for_all:
            awaited.since = now
        elif not connected:
            error = Error(ErrorCode.NODE_UNAVAILABLE, "the node is not connected")
        elif now - awaited.since > awaited.message.metadata.ttl:
            error = Error(ErrorCode.MESSAGE_UNAVAILABLE, "the node did not answer in time")
        if error:
            _resolve(awaited.reply, Message(error, reply_to=awaited.message))


def _resolve(future: Future[Any], result: Any) -> None:
    with suppress(InvalidStateError):  # whoever waited for it has given up
        future.set_result(result)
