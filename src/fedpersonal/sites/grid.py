"""The organizer's Grid, in which no site is ever left out."""

from collections.abc import Iterable, Mapping
from concurrent.futures import FIRST_COMPLETED, Future, wait
from logging import getLogger
from typing import Any

from flwr.app import Message, RecordDict

from fedpersonal import protocol
from fedpersonal.errors import BadMessageError, RunFailedError, one_line
from fedpersonal.runtime.grid import FutureGrid
from fedpersonal.sites.messages import OutOfStep, Stopped

logger = getLogger("fedpersonal")


class OutOfStepError(RunFailedError):
    """The sites must agree on their data again."""


class SitesGrid(FutureGrid):
    """A site that has stopped gets its message again once it is back. `names` are by node id."""

    def __init__(self, grid: FutureGrid, names: Mapping[int, str]) -> None:
        super().__init__()
        self._grid, self._names = grid, names
        self.sites = {name: node for node, name in sorted(names.items(), key=lambda own: own[1])}

    def get_node_ids(self) -> list[int]:
        return list(self.sites.values())

    def deliver(self, message: Message) -> Future[Any]:
        return self._grid.deliver(message)

    def finish(self, message: Message, work: Future[Any]) -> Message | Future[Any]:
        reply, site = work.result(), self._names[message.metadata.dst_node_id]
        if reply.has_error():
            raise RunFailedError(
                f"the site `{site}` gave no answer: {one_line(reply.error.reason)}"
            )
        if not protocol.holds(reply.content, Stopped):
            return super().finish(message, work)
        kind = protocol.read_body(reply.content, Stopped).kind
        logger.warning("%s has stopped (%s), and has the details; waiting for it", site, kind)
        return self.deliver(message)

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> list[Message]:
        waiting, replies = self.push_messages(messages), []
        while waiting:
            wait([self._pending[each][1] for each in waiting], return_when=FIRST_COMPLETED)
            replies += self.pull_messages(waiting)
            waiting = [each for each in waiting if each in self._pending]
        for reply in (reply for reply in replies if protocol.holds(reply.content, OutOfStep)):
            raise OutOfStepError(f"{self._names[reply.metadata.src_node_id]} has other data now")
        return replies

    def ask(
        self, message_type: str, contents: Mapping[str, RecordDict], kind: type[protocol.B]
    ) -> dict[str, protocol.B]:
        """By the sites' names, in their order."""
        sent = [Message(own, self.sites[site], message_type) for site, own in contents.items()]
        replies = {self._names[r.metadata.src_node_id]: r for r in self.send_and_receive(sent)}
        answers = {}
        for site in sorted(replies):
            try:
                answers[site] = protocol.read_body(replies[site].content, kind)
            except BadMessageError as error:
                raise RunFailedError(f"the site `{site}`: {error}") from None
        return answers
