"""A node under Flower's privacy wrappers and mods: what it answers, and what it keeps to itself."""

import secrets
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from logging import getLogger

import numpy as np
import torch
from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.client.mod import make_ffn
from flwr.clientapp import ClientApp
from flwr.clientapp.typing import ClientAppCallable, Mod

from fedpersonal import protocol
from fedpersonal.clients.node import Node
from fedpersonal.core.tensors import Tensors
from fedpersonal.errors import BadInputError
from fedpersonal.methods.exchange import Result
from fedpersonal.protocol import Reply, Request

logger = getLogger("fedpersonal")

NOT_PRIVATE = "the node's privacy mods would not cover this answer"
WITHHELD = "it failed, and only its node's log says why, since the reason may quote its rows"


def checked_mods(app: ClientApp, mods: Sequence[Mod]) -> list[Mod]:
    """The mods for our training messages."""
    for mod in (*app._mods, *mods):
        if mod.__module__.startswith("flwr.client.mod.secure_aggregation"):
            raise BadInputError(
                f"Flower's `{getattr(mod, '__name__', mod)}` masks only the messages of its legacy "
                "API, and would let ours pass in the clear; remove it"
            )
    return [partial(_with_fresh_noise, mods)] if mods else []


def _with_fresh_noise(
    mods: Sequence[Mod], message: Message, context: Context, call_next: ClientAppCallable
) -> Message:
    """Flower's mods draw noise from `np.random`, which the app's own code may just have seeded.

    The app gets its state back, so that its later draws tell nothing of the noise.
    """
    with ExitStack() as afterwards:

        def answer(message: Message, context: Context) -> Message:
            reply = call_next(message, context)
            afterwards.callback(np.random.set_state, np.random.get_state())
            np.random.seed([secrets.randbits(32) for _ in range(8)])
            return reply

        return make_ffn(answer, list(mods))(message, context)


@contextmanager
def withholding_errors(private: bool) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if not private:
            raise
        logger.exception("The server is not told of this error")
        kind = BadInputError if isinstance(error, BadInputError) else RuntimeError
        raise kind(WITHHELD) from None


def stays_private(request: Request, message_type: str) -> bool:
    """Only one user's weights may leave, through the mods: no score, loss, sample or model."""
    covered = request.task in (protocol.TRAIN, protocol.EVALUATE)
    covered &= message_type == protocol.message_type(request.task)
    return covered and request.private and len(request.users) == 1 and not request.epochs


def private_reply(
    node: Node, request: Request, results: list[Result], update: Tensors, received: Tensors
) -> RecordDict:
    """Named tensors in the order in which they came, and no other figure from the user's rows."""
    told = []
    for user, result in zip(request.users, results, strict=True):
        if result.error:
            logger.warning("User %s failed: %s", user, result.error)
        error, weight = result.error and WITHHELD, result.weight and 1
        told.append(Result(error=error, note=result.note, weight=weight))
    if request.task != protocol.TRAIN:
        return protocol.write(Reply(results=told), protocol.pack({}))
    weights = {
        name: update.get(node.network.aliases.get(name, name), tensor).to(tensor)
        for name, tensor in received.items()
    }
    # Flower's mods divide by the length of an update.
    if node.has_privacy_mods and all(torch.equal(weights[n], t) for n, t in received.items()):
        name, tensor = next(iter(weights.items()))
        weights[name] = tensor + 1e-6 * (1 + tensor.abs())
    content = protocol.write(Reply(results=told), ArrayRecord(weights))
    content["metrics"] = MetricRecord()  # where adaptive clipping leaves its bit
    return content
