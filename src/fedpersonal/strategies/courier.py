"""Carrying errands to their users' nodes, in as few messages as the size limit allows."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import NamedTuple

from flwr.app import ConfigRecord, Message
from flwr.serverapp import Grid

from fedpersonal import protocol
from fedpersonal.config.personal import PersonalSettings
from fedpersonal.errands import Errand, Errands, Receipt, Receipts
from fedpersonal.errors import BadInputError
from fedpersonal.learning.learner import Tensors, with_prefix
from fedpersonal.strategies.roster import Roster

# Allowances for what is not a tensor's values: a message's settings, a tensor's name and shape,
# an errand and its receipt, a row's number.
MESSAGE_BYTES, TENSOR_BYTES, ERRAND_BYTES, ROW_BYTES = 2000, 150, 500, 8


class Task(NamedTuple):
    errand: Errand
    enclosed: Tensors | None = None
    reply_bytes: int = 0


class Done(NamedTuple):
    receipt: Receipt
    tensors: Tensors


def packed_bytes(tensors: Tensors) -> int:
    return protocol.tensor_bytes(tensors) + TENSOR_BYTES * len(tensors)


@dataclass
class Courier:
    grid: Grid
    roster: Roster
    config: ConfigRecord
    settings: PersonalSettings
    seed: int
    timeout: float
    sent_bytes: int = 0
    received_bytes: int = 0

    @property
    def room(self) -> int:
        """For the tensors and rows of one errand."""
        return self.settings.message_bytes - MESSAGE_BYTES - ERRAND_BYTES

    def check_room(self, size: int) -> None:
        if size > self.room:
            raise BadInputError(
                f"methods.{self.settings.label}.message_bytes: one model or selector needs "
                f"{size + MESSAGE_BYTES + ERRAND_BYTES}; raise it"
            )

    def send(self, message_type: str, tasks: Sequence[Task]) -> list[Done]:
        """In the order of `tasks`. A node has one message in flight at a time."""
        by_node = defaultdict(list)
        for position, task in enumerate(tasks):
            by_node[self.roster.host(task.errand.user)].append(position)
        queues = [
            [(node, chunk) for chunk in self._chunks(tasks, positions)]
            for node, positions in by_node.items()
        ]
        done: dict[int, Done] = {}
        for wave in zip_longest(*queues):
            chunks = dict(filter(None, wave))
            messages = [
                self._message(message_type, node, [tasks[position] for position in chunk])
                for node, chunk in chunks.items()
            ]
            replies = self.grid.send_and_receive(messages, timeout=self.timeout)
            by_sender = {reply.metadata.src_node_id: reply for reply in replies}
            for node, chunk in chunks.items():
                done.update(zip(chunk, self._open(by_sender.get(node), len(chunk)), strict=True))
        return [done[position] for position in range(len(tasks))]

    def _chunks(self, tasks: Sequence[Task], positions: list[int]) -> list[list[int]]:
        """The request and its reply are counted together, so each is under the limit."""
        chunks: list[list[int]] = []
        left, enclosed = 0, set[int]()
        for position in positions:
            errand, tensors, reply_bytes = tasks[position]
            own = ROW_BYTES * len(errand.rows) + reply_bytes
            alone = own + packed_bytes(tensors or {})
            self.check_room(alone)
            size = ERRAND_BYTES + (own if id(tensors) in enclosed else alone)
            if size > left:
                chunks.append([])
                left, enclosed, size = self.room + ERRAND_BYTES, set(), ERRAND_BYTES + alone
            chunks[-1].append(position)
            enclosed.add(id(tensors))
            left -= size
        return chunks

    def _message(self, message_type: str, node: int, tasks: list[Task]) -> Message:
        numbers: dict[int, int] = {}
        tensors: Tensors = {}
        errands = []
        for errand, enclosed, _ in tasks:
            if enclosed is not None and id(enclosed) not in numbers:
                numbers[id(enclosed)] = len(numbers)
                tensors |= with_prefix(f"{numbers[id(enclosed)]}/", enclosed)
            errands.append(errand.model_copy(update={"enclosure": numbers.get(id(enclosed))}))
        body = Errands(method=self.settings, seed=self.seed, errands=errands)
        content = protocol.write(body, protocol.pack(tensors))
        content[protocol.CONFIG] = self.config
        self.sent_bytes += protocol.message_bytes(content)
        return Message(content, node, message_type)

    def _open(self, reply: Message | None, count: int) -> list[Done]:
        if reply is None or reply.has_error():
            return [Done(Receipt(error=protocol.why_no_answer(reply)), {})] * count
        self.received_bytes += protocol.message_bytes(reply.content)
        receipts = protocol.read_body(reply.content, Receipts).receipts
        enclosed = protocol.by_number(protocol.read_tensors(reply.content))
        return [Done(receipt, enclosed.get(at, {})) for at, receipt in enumerate(receipts)]
