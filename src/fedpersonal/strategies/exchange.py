"""One request to some users, and the accounting of what came back."""

from collections.abc import Iterable

from flwr.app import ArrayRecord, ConfigRecord, Message, RecordDict

from fedpersonal import protocol
from fedpersonal.core.learner import Tensors, under_prefix
from fedpersonal.errors import BadMessageError
from fedpersonal.protocol import Report, Request
from fedpersonal.strategies.replies import answers
from fedpersonal.strategies.roster import Roster


class Exchange:
    """Every user asked ends up in `report`, whatever its node answers."""

    def __init__(self, roster: Roster, message_type: str, request: Request) -> None:
        self.request, self.report = request, Report()
        self.sent_bytes = self.received_bytes = self.faults = 0
        self._roster, self._type = roster, message_type
        self._shares = roster.by_node(request.users, at_home=request.method.keeps_state)
        self._sent: dict[int, Message] = {}

    def messages(self, tensors: Tensors, config: ConfigRecord) -> list[Message]:
        """One message for each node, naming its share of the users."""
        arrays = ArrayRecord(tensors) if self.request.private else protocol.pack(tensors)
        for node, users in self._shares.items():
            if node in self._roster.away:
                continue
            content = protocol.write(
                self.request.model_copy(update={"users": users}), arrays, config
            )
            self.sent_bytes += protocol.message_bytes(content)
            self._sent[node] = Message(content, node, self._type, group_id=str(self.request.round))
        return list(self._sent.values())

    def collect(self, replies: Iterable[Message]) -> list[tuple[list[str], Tensors]]:
        """Each sound reply's tensors, with the users who were asked, in partition order."""
        by_node, found = answers(self._sent, replies), []
        for node, users in self._shares.items():
            answer = by_node.get(node, protocol.AWAY)
            try:
                if isinstance(answer, str):
                    raise BadMessageError(answer)
                found.append((users, self._open(answer, users)))
            except BadMessageError as error:
                self.report.failed.update(dict.fromkeys(users, str(error)))
                self.faults += 1
        return found

    def models(self, users: list[str], tensors: Tensors, like: Tensors) -> dict[str, Tensors]:
        """Those of an export. Their tensors are named by their user's position in the request."""
        if self._type not in (protocol.EXPORT, protocol.BACKUP):
            return {}
        found, expected = {}, like if self._type == protocol.EXPORT else None
        for at, user in enumerate(users):
            if user not in self.report.failed:
                try:
                    found[user] = protocol.checked_model(under_prefix(f"{at}/", tensors), expected)
                except BadMessageError as error:
                    self.report.failed[user] = str(error)
        return found

    def _open(self, content: RecordDict, users: list[str]) -> Tensors:
        self.received_bytes += protocol.message_bytes(content)
        report = protocol.read_body(content, Report)
        by_type = {protocol.TRAIN: list(report.trained), protocol.EVALUATE: list(report.scored)}
        done = by_type.get(self._type)
        named = [user for _, outcomes in report for user in outcomes]
        accounted = [*(done or ()), *report.skipped, *report.failed]
        if named != accounted or len(set(named)) < len(named) or not set(named) <= set(users):
            raise BadMessageError("its reply speaks of users or work that it was not asked for")
        if done is not None and len(named) < len(users):
            raise BadMessageError("its reply leaves out some of its users")
        if any(sorted(s.by_epochs) != self.request.epochs for s in report.scored.values()):
            raise BadMessageError("its scores are not those that were asked for")
        for user, training in report.trained.items():
            if training.weight > max(rows := self._roster.about(user).train_rows, 1):
                raise BadMessageError(
                    f"{user} claims a weight of {training.weight:g} for {rows} rows"
                )
        tensors = {} if self._type == protocol.EVALUATE else protocol.read_tensors(content)
        self.report.add(report)
        self.faults += len(report.failed)
        return tensors
