"""The Grids by which a ServerApp reaches real nodes."""

import ssl
import threading
from collections.abc import Iterable
from concurrent.futures import Future
from pathlib import Path

import httpx
from flwr.app import Message

from fedpersonal.deployment import flower
from fedpersonal.deployment.credentials import AUTHORITY
from fedpersonal.deployment.files import CONNECTION, Stored
from fedpersonal.deployment.garbage import Garbage
from fedpersonal.deployment.gate import EXCHANGE, NODES
from fedpersonal.deployment.link import Link
from fedpersonal.errors import RunFailedError
from fedpersonal.runtime.grid import FutureGrid

ACCESS = f"{CONNECTION}/organizer.json"
_START = "start the server with start.sh, and then give this command again"


class _TimedByLink(FutureGrid):
    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> list[Message]:
        """A late node's reply is an error."""
        messages = list(messages)
        for message in messages if timeout is not None else ():
            message.metadata.ttl = max(timeout or 0.0, 1.0)
        return super().send_and_receive(messages)


class LinkGrid(_TimedByLink):
    """In the server's own process."""

    def __init__(self, link: Link) -> None:
        super().__init__()
        self._link = link

    def get_node_ids(self) -> list[int]:
        return self._link.present()

    def deliver(self, message: Message) -> Future[Message]:
        return self._link.send(message)


class Access(Stored):
    """The organizer's rights: a new secret for each start of the server."""

    address: str
    secret: str


class LoopbackGrid(_TimedByLink):
    """In another process of the server's machine, whose user can read the server's folder."""

    def __init__(self, folder: Path) -> None:
        super().__init__()
        access, self._garbage = Access.read(folder / ACCESS, _START), Garbage()
        self._client = httpx.Client(
            base_url=f"https://{access.address}",
            headers={"authorization": f"Bearer {access.secret}"},
            verify=ssl.create_default_context(cafile=folder / AUTHORITY),
            timeout=None,
            limits=httpx.Limits(max_connections=None),
            trust_env=False,
        )

    def _post(self, route: str, content: bytes = b"") -> httpx.Response:
        try:
            return self._client.post(route, content=content).raise_for_status()
        except httpx.HTTPError as error:
            raise RunFailedError(f"the server does not answer ({error}); {_START}") from None

    def get_node_ids(self) -> list[int]:
        return list(self._post(NODES).json())

    def deliver(self, message: Message) -> Future[Message]:
        self._garbage.collect_if_grown()
        reply = Future[Message]()

        def exchange() -> None:
            try:
                content = self._post(EXCHANGE, flower.to_bytes(message)).content
                reply.set_result(flower.from_bytes(content))
            except Exception as error:
                reply.set_exception(error)

        # A pool's threads would hold up Ctrl-C until the nodes had answered.
        threading.Thread(target=exchange, daemon=True).start()
        return reply
