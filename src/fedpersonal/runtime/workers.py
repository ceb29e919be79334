"""A Grid whose nodes are pinned to worker processes, which are replaced if they die or hang."""

from abc import abstractmethod
from collections import Counter, defaultdict
from concurrent.futures import Future
from logging import getLogger
from typing import Any

from flwr.app import ConfigRecord, Message, MetricRecord
from flwr.common.constant import ErrorCode

from fedpersonal.runtime.grid import FIRST_NODE_ID, NodeHost, SimulatedGrid, error_reply
from fedpersonal.runtime.layout import Layout

# A message that has killed this many workers is given up.
MAX_DEATHS = 3

State = dict[str, Any]


class Worker(NodeHost):
    def restore(self, states: dict[int, State]) -> None:
        for node, state in states.items():
            self.context(node).state.update(state)

    def work(self, message: Message) -> tuple[Message, State]:
        """The reply, and each record of the node's state that is new, or None where one is gone."""
        state = self.context(message.metadata.dst_node_id).state
        before = dict(state)
        reply = self.answer(message)
        changes: State = dict.fromkeys(before.keys() - state.keys())
        for key, record in state.items():
            # Arrays are replaced, not changed in place. The small records may be either.
            if before.get(key) is not record or isinstance(record, ConfigRecord | MetricRecord):
                changes[key] = record
        return reply, changes


class WorkerGrid(SimulatedGrid):
    """The nodes' state is mirrored here, so that a new worker can take over from a lost one."""

    def __init__(self, layout: Layout) -> None:
        super().__init__(layout.nodes)
        self._states: dict[int, State] = defaultdict(dict)
        self._sent_to: dict[str, Any] = {}
        self._deaths = Counter[str]()
        self._workers: list[Any] = []

    @abstractmethod
    def _submit(self, worker: Any, message: Message) -> Future[Any]:
        """Has it call `Worker.work`, after the messages before."""

    @abstractmethod
    def _restart(self, worker: Any, states: dict[int, State]) -> Any:
        """Ends it, and returns a new one that has these states."""

    def deliver(self, message: Message) -> Future[Any]:
        worker = self._workers[self._place(message.metadata.dst_node_id)]
        self._sent_to[message.metadata.message_id] = worker
        return self._submit(worker, message)

    def finish(self, message: Message, work: Future[Any]) -> Message | Future[Any]:
        node, message_id = message.metadata.dst_node_id, message.metadata.message_id
        worker = self._sent_to.pop(message_id)
        if error := work.exception():
            # Only the first of its messages is to blame; the others were waiting their turn.
            self._deaths[message_id] += self._replace(worker, "died")
            if self._deaths[message_id] < MAX_DEATHS:
                return self.deliver(message)
            return error_reply(message, ErrorCode.CLIENT_APP_CRASHED, error)
        result: tuple[Message, State] = work.result()
        reply, changes = result
        self._states[node] = {
            k: v for k, v in (self._states[node] | changes).items() if v is not None
        }
        return reply

    def abandon(self, messages: list[Message]) -> None:
        for message in messages:
            self._replace(self._sent_to.pop(message.metadata.message_id), "missed the deadline")

    def _replace(self, worker: Any, why: str) -> bool:
        """False if that has been done already."""
        place = next((at for at, each in enumerate(self._workers) if each is worker), None)
        if place is None:
            return False
        getLogger("fedpersonal").warning("Worker %s %s, and is replaced", place, why)
        states = {n: state for n, state in self._states.items() if self._place(n) == place}
        self._workers[place] = self._restart(worker, states)
        return True

    def _place(self, node: int) -> int:
        return (node - FIRST_NODE_ID) % len(self._workers)
