"""One request as one message for each node, and what came back."""

from collections.abc import Iterable, Mapping, Sequence

from flwr.app import ArrayRecord, ConfigRecord, Message, RecordDict
from flwr.common.constant import ErrorCode

from fedpersonal import protocol
from fedpersonal.core.tensors import Tensors, all_finite, with_prefix
from fedpersonal.errors import AWAY, LATE, LOST, BadMessageError, one_line
from fedpersonal.methods.exchange import Call, Result
from fedpersonal.protocol import Reply, Request
from fedpersonal.strategies.directory import UserDirectory

_REASONS = {
    ErrorCode.MESSAGE_UNAVAILABLE: LATE,
    ErrorCode.REPLY_MESSAGE_UNAVAILABLE: LATE,
    ErrorCode.NODE_UNAVAILABLE: LOST,
    ErrorCode.CLIENT_APP_CRASHED: LOST,
}


class Answers(dict[int, RecordDict | str]):
    """By node, its reply's content or the reason why there is none."""

    def __init__(self, sent: Mapping[int, Message], replies: Iterable[Message]) -> None:
        super().__init__(dict.fromkeys(sent, LATE))
        # The SuperLink itself answers for a lost node, so a reply's sender may be no help.
        asked = {message.metadata.message_id: node for node, message in sent.items()}
        asked.pop("", None)
        for reply in replies:
            sender = reply.metadata.src_node_id
            node = sender if sender in sent else asked.get(reply.metadata.reply_to_message_id)
            if node is not None and reply.has_error():
                self[node] = _REASONS.get(reply.error.code, one_line(str(reply.error.reason)))
            elif node is not None:
                self[node] = reply.content

    def content(self, node: int) -> RecordDict:
        if isinstance(answer := self.get(node, AWAY), str):
            raise BadMessageError(answer)
        return answer


class Dispatch:
    """After `collect`, every call has a result, whatever its node answered.

    For `train`, `updates` has each node's. `faults` counts failed users, and a failed node as one.
    """

    def __init__(
        self,
        request: Request,
        calls: Mapping[int, Sequence[Call]],
        shared: Tensors,
        config: ConfigRecord,
        directory: UserDirectory,
    ) -> None:
        self.request, self.calls, self._directory = request, calls, directory
        self.results: dict[int, list[Result]] = {}
        self.updates: dict[int, Tensors] = {}
        self.faults, self.received_bytes, self.stack_error = 0, 0, ""
        self._sent: dict[int, Message] = {}
        for_all = ArrayRecord(shared) if request.private else protocol.pack(shared)
        for node in (node for node in calls if node not in directory.away):
            numbers, payloads = _numbered(calls[node])
            users = [call.user for call in calls[node]]
            parts = {user: request.parts[user] for user in users if user in request.parts}
            body = request.model_copy(update={"users": users, "payloads": numbers, "parts": parts})
            arrays = protocol.pack(shared | payloads) if payloads else for_all
            content, kind = (
                protocol.write(body, arrays, config),
                protocol.message_type(request.task),
            )
            self._sent[node] = Message(content, node, kind, group_id=str(request.round))
        self.messages = list(self._sent.values())
        self.sent_bytes = sum(protocol.message_bytes(each.content) for each in self.messages)

    def collect(self, replies: Iterable[Message]) -> dict[str, Result]:
        """Returns the results by user, in the order of the nodes."""
        answers = Answers(self._sent, replies)
        for node, calls in self.calls.items():
            try:
                self.results[node] = self._read(node, answers.content(node))
                self.faults += sum(bool(result.error) for result in self.results[node])
            except BadMessageError as error:
                self.results[node] = [Result(error=str(error))] * len(calls)
                self.faults += 1
        return {
            call.user: result
            for node, calls in self.calls.items()
            for call, result in zip(calls, self.results[node], strict=True)
        }

    def _read(self, node: int, content: RecordDict) -> list[Result]:
        self.received_bytes += protocol.message_bytes(content)
        reply, calls = protocol.read_body(content, Reply), self.calls[node]
        if len(reply.results) != len(calls):
            raise BadMessageError("its reply does not match the users who were asked")
        for call, result in zip(calls, reply.results, strict=True):
            self._check_result(call.user, result)
        tensors, self.stack_error = (
            protocol.read_tensors(content),
            self.stack_error or reply.stack_error,
        )
        if self.request.task == protocol.TRAIN:
            self.updates[node] = tensors
            return reply.results
        own = protocol.by_number(tensors)
        each = enumerate(zip(calls, reply.results, strict=True))
        return [_with_tensors(call, result, own.get(at, {})) for at, (call, result) in each]

    def _check_result(self, user: str, result: Result) -> None:
        request = self.request
        work = {protocol.TRAIN: result.weight, protocol.EVALUATE: result.scores}.get(
            request.task, 1
        )
        if not (work or result.error or result.note):
            raise BadMessageError("its reply leaves out some of its users")
        if result.weight and (result.error or request.task != protocol.TRAIN):
            raise BadMessageError("its reply speaks of work that it was not asked for")
        rows = self._directory.info(user).train_rows
        # DP-SGD weighs a user by a noisy count.
        if result.weight and result.weight > max(rows, 1) and request.privacy.unit != "row":
            raise BadMessageError(f"{user} claims a weight of {result.weight:g} for {rows} rows")
        if result.scores and (
            sorted(result.scores) != request.epochs
            or any(own.keys() - request.metrics for own in result.scores.values())
        ):
            raise BadMessageError("its scores are not those that were asked for")


def _numbered(calls: Sequence[Call]) -> tuple[list[int | None], Tensors]:
    """Each call's payload's number, and the payloads, of which a shared one travels once."""
    payloads = {id(call.payload): call.payload for call in calls if call.payload}
    numbers = {key: number for number, key in enumerate(payloads)}
    tensors: Tensors = {}
    for key, payload in payloads.items():
        tensors |= with_prefix(f"{protocol.PAYLOAD}{numbers[key]}/", payload)
    return [numbers.get(id(call.payload)) for call in calls] if payloads else [], tensors


def _with_tensors(call: Call, result: Result, tensors: Tensors) -> Result:
    try:
        if call.check and (tensors or not (result.error or result.note)):
            with protocol.reading():
                call.check(tensors)
        if not all_finite(tensors):
            raise BadMessageError("FloatingPointError: its result is not finite")
    except BadMessageError as error:
        return Result(error=str(error))
    result.tensors = tensors
    return result
