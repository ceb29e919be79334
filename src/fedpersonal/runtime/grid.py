"""What our two Grids share."""

import uuid
from abc import abstractmethod
from collections.abc import Iterable
from concurrent.futures import Future, wait

from flwr.app import Context, Error, Message, RecordDict, UserConfig
from flwr.clientapp import ClientApp
from flwr.common.constant import SUPERLINK_NODE_ID, ErrorCode
from flwr.serverapp import Grid
from flwr.supercore.run import Run
from flwr.supercore.task_identity import TaskIdentity

RUN_ID = 1
FIRST_NODE_ID = SUPERLINK_NODE_ID + 1


class NodeHost:
    """Calls a ClientApp for any of a simulation's nodes, and keeps their contexts."""

    def __init__(self, app: ClientApp, nodes: int) -> None:
        self._app, self._nodes = app, nodes
        self._contexts: dict[int, Context] = {}

    def answer(self, message: Message) -> Message:
        node = message.metadata.dst_node_id
        if node not in self._contexts:
            config = {"partition-id": node - FIRST_NODE_ID, "num-partitions": self._nodes}
            own: UserConfig = {**config, "simulated": True}
            self._contexts[node] = Context(RUN_ID, node, own, RecordDict(), {})
        try:
            return self._app(message, self._contexts[node])
        except Exception as error:
            return _error_reply(message, ErrorCode.CLIENT_APP_RAISED_EXCEPTION, error)


class SimulatedGrid(Grid):
    def __init__(self, nodes: int) -> None:
        self._node_ids = range(FIRST_NODE_ID, FIRST_NODE_ID + nodes)
        self._pending: dict[str, tuple[Message, Future[Message]]] = {}
        self.set_run(Run.create_empty(RUN_ID))

    @abstractmethod
    def deliver(self, message: Message) -> Future[Message]:
        """Start work on a message. A node must handle its messages one at a time, in order."""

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

    def get_node_ids(self) -> list[int]:
        return list(self._node_ids)

    def push_messages(self, messages: Iterable[Message]) -> list[str]:
        message_ids = []
        for message in messages:
            if message.metadata.dst_node_id not in self._node_ids:
                raise ValueError(f"there is no node {message.metadata.dst_node_id}")
            # The id has no setter: Flower's own Grids assign it in this way.
            message_id = message.metadata.__dict__["_message_id"] = uuid.uuid4().hex
            self._pending[message_id] = message, self.deliver(message)
            message_ids.append(message_id)
        return message_ids

    def pull_messages(self, message_ids: Iterable[str]) -> list[Message]:
        replies = []
        for message_id in message_ids:
            if message_id in self._pending and self._pending[message_id][1].done():
                message, future = self._pending.pop(message_id)
                error = future.exception()
                lost = error and _error_reply(message, ErrorCode.CLIENT_APP_CRASHED, error)
                replies.append(lost or future.result())
        return replies

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> list[Message]:
        message_ids = self.push_messages(messages)
        wait([self._pending[message_id][1] for message_id in message_ids], timeout)
        replies = self.pull_messages(message_ids)
        for message_id in message_ids:  # too late to matter
            self._pending.pop(message_id, None)
        return replies


def _error_reply(message: Message, code: int, error: BaseException) -> Message:
    return Message(Error(code, f"{type(error).__name__}: {error}"), reply_to=message)
