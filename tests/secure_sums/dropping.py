"""A federation in which chosen nodes go silent at one step of a secure sum."""

from concurrent.futures import Future

from flwr.common.constant import ErrorCode

from fedpersonal import protocol
from fedpersonal.runtime.grid import FIRST_NODE_ID, error_reply
from fedpersonal.secure_sums import wire

# The first rides on the task itself.
STEPS = ["keys", "share", "mask", "unmask"]
SECURE = {"secure_sums": True}


def step_of(message):
    if message.metadata.message_type == wire.MESSAGE_TYPE:
        return protocol.read_body(message.content, wire.SumRequest).step.step
    return "register" if message.metadata.message_type == protocol.REGISTER else "keys"


def dropping(federation, partitions, at, times=float("inf")):
    """Their messages of the step `at` are lost, so many `times` in all."""
    deliver, lost = federation.grid.deliver, []

    def unless_lost(message):
        chosen = message.metadata.dst_node_id - FIRST_NODE_ID in partitions
        if not (chosen and step_of(message) == at and len(lost) < times):
            return deliver(message)
        lost.append(reply := Future())
        reply.set_result(error_reply(message, ErrorCode.NODE_UNAVAILABLE, OSError()))
        return reply

    federation.grid.deliver = unless_lost
    return federation


def steps(federation):
    return [step_of(message) for message, _ in federation.traffic]
