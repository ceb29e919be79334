"""Flower's own Grid, with its replies fetched as soon as they are there."""

import time
from collections.abc import Iterable

from flwr.app import Message, RecordDict
from flwr.serverapp import Grid
from flwr.supercore.run import Run

MIN_PAUSE, MAX_PAUSE = 0.005, 1.0
MIN_TTL = 1.0


class PollingGrid(Grid):
    """Flower sleeps 0.1 s between looks in a simulation, and 3 s in a deployment.

    This pauses for a twentieth of the time already waited, so a quick round is not held up and
    a slow one costs the SuperLink few calls.
    """

    def __init__(self, grid: Grid) -> None:
        self._grid = grid

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> list[Message]:
        messages = list(messages)
        for message in messages if timeout else ():
            # Or a node that returns would work through requests that nobody waits for.
            message.metadata.ttl = max(timeout or 0, MIN_TTL)
        # A message to a node that has just left gets no id.
        pending, started = set(filter(None, self.push_messages(messages))), time.monotonic()
        replies: list[Message] = []
        while pending:
            waited = time.monotonic() - started
            if timeout is not None and waited > timeout:
                break
            time.sleep(min(max(waited / 20, MIN_PAUSE), MAX_PAUSE))
            for reply in self.pull_messages(list(pending)):
                pending.discard(reply.metadata.reply_to_message_id)
                replies.append(reply)
        return replies

    def set_run(self, run: Run) -> None:
        self._grid.set_run(run)

    @property
    def run(self) -> Run:
        return self._grid.run

    def create_message(
        self,
        content: RecordDict,
        message_type: str,
        dst_node_id: int,
        group_id: str,
        ttl: float | None = None,
    ) -> Message:
        return self._grid.create_message(content, message_type, dst_node_id, group_id, ttl)

    def get_node_ids(self) -> Iterable[int]:
        return self._grid.get_node_ids()

    def push_messages(self, messages: Iterable[Message]) -> Iterable[str]:
        return self._grid.push_messages(list(messages))  # a deployment's Grid reads them twice

    def pull_messages(self, message_ids: Iterable[str]) -> Iterable[Message]:
        return self._grid.pull_messages(message_ids)
