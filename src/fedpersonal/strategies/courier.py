"""Carrying errands to their users' nodes, in as few messages as the size limit allows."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import NamedTuple

from flwr.app import Message, RecordDict

from fedpersonal import protocol
from fedpersonal.core.learner import Tensors, with_prefix
from fedpersonal.errands import Errand, Errands, Receipt, Receipts
from fedpersonal.errors import BadInputError, BadMessageError
from fedpersonal.strategies.reception import Reception
from fedpersonal.strategies.replies import ABSENCES, answers

# Allowances for what is not a tensor's values: a message's settings, a tensor's name and shape,
# an errand and its receipt, a row's number.
MESSAGE_BYTES, TENSOR_BYTES, ERRAND_BYTES, ROW_BYTES = 2000, 150, 500, 8


class Task(NamedTuple):
    errand: Errand
    enclosed: Tensors | None = None
    reply_bytes: int = 0
    # Raises BadMessageError if the reply's tensors are not what was asked for.
    check: Callable[[Tensors], object] | None = None


class Done(NamedTuple):
    receipt: Receipt
    tensors: Tensors


def packed_bytes(tensors: Tensors) -> int:
    return protocol.tensor_bytes(tensors) + TENSOR_BYTES * len(tensors)


@dataclass
class Traffic:
    sent_bytes: int = 0
    received_bytes: int = 0


@dataclass
class Courier:
    """`blank` is the body of every message, still without its errands."""

    reception: Reception
    blank: Errands
    message_bytes: int
    timeout: float
    traffic: Traffic

    @property
    def room(self) -> int:
        """For the tensors and rows of one errand."""
        return self.message_bytes - MESSAGE_BYTES - ERRAND_BYTES

    def check_room(self, size: int) -> None:
        if size > self.room:
            raise BadInputError(
                f"methods.{self.blank.method.label}.message_bytes: one model or selector needs "
                f"{size + MESSAGE_BYTES + ERRAND_BYTES}; raise it"
            )

    def send(self, message_type: str, tasks: Sequence[Task]) -> list[Done]:
        """In the order of `tasks`. An absent node is awaited, and asked once more."""
        done = self._attempt(message_type, tasks) if tasks else []
        if again := [at for at, (receipt, _) in enumerate(done) if receipt.error in ABSENCES]:
            second = self._attempt(message_type, [tasks[at] for at in again])
            for at, one in zip(again, second, strict=True):
                done[at] = one
        return done

    def _attempt(self, message_type: str, tasks: Sequence[Task]) -> list[Done]:
        """A node has one message in flight at a time."""
        roster = self.reception.await_users([task.errand.user for task in tasks])
        by_node = defaultdict(list)
        for position, task in enumerate(tasks):
            by_node[roster.host(task.errand.user)].append(position)
        silent = dict.fromkeys(roster.away, protocol.AWAY)
        queues = [
            [(node, chunk) for chunk in self._chunks(tasks, positions)]
            for node, positions in by_node.items()
        ]
        done: dict[int, Done] = {}
        for wave in zip_longest(*queues):
            chunks = dict(filter(None, wave))
            own = {node: [tasks[position] for position in chunk] for node, chunk in chunks.items()}
            sent = {n: self._message(message_type, n, own[n]) for n in chunks if n not in silent}
            grid, messages = self.reception.grid, list(sent.values())
            replies = grid.send_and_receive(messages, timeout=self.timeout) if sent else []
            by_sender = answers(sent, replies)
            silent |= {n: a for n, a in by_sender.items() if isinstance(a, str) and a in ABSENCES}
            for node, chunk in chunks.items():
                answer = silent[node] if node in silent else by_sender[node]
                done.update(zip(chunk, self._open(answer, own[node]), strict=True))
        return [done[position] for position in range(len(tasks))]

    def _chunks(self, tasks: Sequence[Task], positions: list[int]) -> list[list[int]]:
        """The request and its reply are counted together, so each is under the limit."""
        chunks: list[list[int]] = []
        left, enclosed = 0, set[int]()
        for position in positions:
            errand, tensors, reply_bytes, _ = tasks[position]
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
        for errand, enclosed, *_ in tasks:
            if enclosed is not None and id(enclosed) not in numbers:
                numbers[id(enclosed)] = len(numbers)
                tensors |= with_prefix(f"{numbers[id(enclosed)]}/", enclosed)
            errands.append(errand.model_copy(update={"enclosure": numbers.get(id(enclosed))}))
        body = self.blank.model_copy(update={"errands": errands})
        content = protocol.write(body, protocol.pack(tensors), self.reception.config)
        self.traffic.sent_bytes += protocol.message_bytes(content)
        return Message(content, node, message_type)

    def _open(self, answer: RecordDict | str, tasks: list[Task]) -> list[Done]:
        try:
            if isinstance(answer, str):
                raise BadMessageError(answer)
            self.traffic.received_bytes += protocol.message_bytes(answer)
            receipts = protocol.read_body(answer, Receipts).receipts
            if len(receipts) != len(tasks):
                raise BadMessageError("its reply does not match its errands")
            enclosed = protocol.by_number(protocol.read_tensors(answer))
        except BadMessageError as error:
            return [Done(Receipt(error=str(error)), {})] * len(tasks)
        return [_checked(task, receipts[at], enclosed.get(at, {})) for at, task in enumerate(tasks)]


def _checked(task: Task, receipt: Receipt, tensors: Tensors) -> Done:
    try:
        if tensors and task.check:
            with protocol.reading():
                task.check(tensors)
    except BadMessageError as error:
        return Done(Receipt(error=str(error)), {})
    return Done(receipt, tensors)
