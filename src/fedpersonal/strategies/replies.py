"""Finding each node's reply, or the reason why there is none."""

from collections.abc import Iterable, Mapping

from flwr.app import Message, RecordDict
from flwr.common.constant import ErrorCode

from fedpersonal import protocol

# Worth asking again: nothing was wrong with the work.
ABSENCES = protocol.LATE, protocol.AWAY, protocol.LOST

_REASONS = {
    ErrorCode.MESSAGE_UNAVAILABLE: protocol.LATE,
    ErrorCode.REPLY_MESSAGE_UNAVAILABLE: protocol.LATE,
    ErrorCode.NODE_UNAVAILABLE: protocol.LOST,
    ErrorCode.CLIENT_APP_CRASHED: protocol.LOST,
}


def answers(sent: Mapping[int, Message], replies: Iterable[Message]) -> dict[int, RecordDict | str]:
    """By node. The SuperLink itself answers for a lost node, so a reply's sender may be no help."""
    asked = {message.metadata.message_id: node for node, message in sent.items()}
    asked.pop("", None)
    found: dict[int, RecordDict | str] = dict.fromkeys(sent, protocol.LATE)
    for reply in replies:
        sender = reply.metadata.src_node_id
        node = sender if sender in sent else asked.get(reply.metadata.reply_to_message_id)
        if node is None:
            continue
        if reply.has_error():
            reason = protocol.one_line(str(reply.error.reason))
            found[node] = _REASONS.get(reply.error.code, reason)
        else:
            found[node] = reply.content
    return found
