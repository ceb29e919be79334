"""One request to some users, and the accounting of what came back."""

from collections.abc import Iterable, Iterator

from flwr.app import ConfigRecord, Message, RecordDict

from fedpersonal import protocol
from fedpersonal.errors import all_failed
from fedpersonal.learning.learner import Tensors
from fedpersonal.protocol import Report, Request
from fedpersonal.strategies.roster import Roster


class Exchange:
    """Every user asked ends up in `report`, even if its node never answers."""

    def __init__(self, roster: Roster, request: Request) -> None:
        self.request, self.report = request, Report()
        self.shares = roster.by_node(request.users)
        self.sent_bytes = self.received_bytes = 0

    def messages(self, message_type: str, tensors: Tensors, config: ConfigRecord) -> list[Message]:
        """One message for each node, naming its share of the users."""
        arrays, messages = protocol.pack(tensors), []
        for node, users in self.shares.items():
            content = protocol.write(self.request.model_copy(update={"users": users}), arrays)
            content[protocol.CONFIG] = config
            self.sent_bytes += protocol.message_bytes(content)
            messages.append(Message(content, node, message_type, group_id=str(self.request.round)))
        return messages

    def gather(self, replies: Iterable[Message]) -> Report:
        list(self.collect(replies))
        return self.report

    def collect(self, replies: Iterable[Message]) -> Iterator[tuple[list[str], Report, RecordDict]]:
        """Each good reply with the users that it is for, in partition order."""
        by_node = {reply.metadata.src_node_id: reply for reply in replies}
        for node, users in self.shares.items():
            reply = by_node.get(node)
            if reply is None or reply.has_error():
                self.report.failed.update(dict.fromkeys(users, protocol.why_no_answer(reply)))
                continue
            self.received_bytes += protocol.message_bytes(reply.content)
            report = protocol.read_body(reply.content, Report)
            for outcome, outcomes in report:
                getattr(self.report, outcome).update(outcomes)
            yield users, report, reply.content
        failed = self.report.failed
        if failed and len(failed) + len(self.report.skipped) == len(self.request.users):
            raise all_failed(f"{self.request.method.label}, round {self.request.round}", failed)
