"""What our own Grids share."""

import time
import uuid
from abc import abstractmethod
from collections.abc import Iterable
from concurrent.futures import Future, wait
from typing import Any

from flwr.app import Context, Error, Message, RecordDict, UserConfig
from flwr.clientapp import ClientApp
from flwr.common.constant import SUPERLINK_NODE_ID, ErrorCode
from flwr.serverapp import Grid
from flwr.supercore.run import Run
from flwr.supercore.task_identity import TaskIdentity

RUN_ID = 1
FIRST_NODE_ID = SUPERLINK_NODE_ID + 1


class NodeHost:
    """Calls a ClientApp for any of a simulation's nodes, and keeps their contexts.

    `config` is added to each node's own.
    """

    def __init__(self, app: ClientApp, nodes: int, config: UserConfig | None = None) -> None:
        self._app, self._nodes, self._config = app, nodes, config or {}
        self._contexts: dict[int, Context] = {}

    def context(self, node: int) -> Context:
        if node not in self._contexts:
            config = {"partition-id": node - FIRST_NODE_ID, "num-partitions": self._nodes}
            own: UserConfig = {**self._config, **config, "simulated": True}
            self._contexts[node] = Context(RUN_ID, node, own, RecordDict(), {})
        return self._contexts[node]

    def answer(self, message: Message) -> Message:
        try:
            return self._app(message, self.context(message.metadata.dst_node_id))
        except Exception as error:
            return error_reply(message, ErrorCode.CLIENT_APP_RAISED_EXCEPTION, error)


class FutureGrid(Grid):
    """Each reply is a Future, so nothing polls."""

    def __init__(self) -> None:
        self._pending: dict[str, tuple[Message, Future[Any]]] = {}
        self.set_run(Run.create_empty(RUN_ID))

    @abstractmethod
    def deliver(self, message: Message) -> Future[Any]:
        """Start work on a message. A node must handle its messages one at a time, in order."""

    def finish(self, message: Message, work: Future[Any]) -> Message | Future[Any]:
        """The reply, or the work begun again."""
        reply: Message = work.result()
        return reply

    def abandon(self, messages: list[Message]) -> None:
        """Stop work whose replies would come too late."""

    def set_run(self, run: Run) -> None:
        self._run = run
        # Flower's Message cannot be built without these, and only its own runtimes set them.
        TaskIdentity.run_id = TaskIdentity.task_id = run.run_id
        TaskIdentity.node_id = SUPERLINK_NODE_ID

    @property
    def run(self) -> Run:
        return self._run

    def create_message(
        self,
        content: RecordDict,
        message_type: str,
        dst_node_id: int,
        group_id: str,
        ttl: float | None = None,
    ) -> Message:
        return Message(content, dst_node_id, message_type, ttl=ttl, group_id=group_id)

    def push_messages(self, messages: Iterable[Message]) -> list[str]:
        message_ids = []
        for message in messages:
            # The id has no setter: Flower's own Grids assign it in this way.
            message_id = message.metadata.__dict__["_message_id"] = uuid.uuid4().hex
            self._pending[message_id] = message, self.deliver(message)
            message_ids.append(message_id)
        return message_ids

    def pull_messages(self, message_ids: Iterable[str]) -> list[Message]:
        replies = []
        for message_id in message_ids:
            if message_id in self._pending and self._pending[message_id][1].done():
                message, work = self._pending.pop(message_id)
                if isinstance(outcome := self.finish(message, work), Message):
                    replies.append(outcome)
                else:
                    self._pending[message_id] = message, outcome
        return replies

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> list[Message]:
        waiting, replies, started = self.push_messages(messages), [], time.monotonic()
        while waiting:
            left = None if timeout is None else max(started + timeout - time.monotonic(), 0)
            late = wait([self._pending[message_id][1] for message_id in waiting], left).not_done
            replies += self.pull_messages(waiting)
            waiting = [message_id for message_id in waiting if message_id in self._pending]
            if late:
                self.abandon([self._pending.pop(message_id)[0] for message_id in waiting])
                break
        return replies


class SimulatedGrid(FutureGrid):
    def __init__(self, nodes: int) -> None:
        super().__init__()
        self._node_ids = range(FIRST_NODE_ID, FIRST_NODE_ID + nodes)

    def get_node_ids(self) -> list[int]:
        return list(self._node_ids)

    def push_messages(self, messages: Iterable[Message]) -> list[str]:
        return super().push_messages(map(self._checked, messages))

    def _checked(self, message: Message) -> Message:
        if message.metadata.dst_node_id not in self._node_ids:
            raise ValueError(f"there is no node {message.metadata.dst_node_id}")
        return message


def error_reply(message: Message, code: int, error: BaseException) -> Message:
    return Message(Error(code, f"{type(error).__name__}: {error}"), reply_to=message)
