"""The ClientApp's handlers: a node registers, and then answers requests."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace

import torch
from flwr.app import ArrayRecord, ConfigRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.clientapp.typing import Mod

from fedpersonal import protocol
from fedpersonal.clients.consent import Consent, allowed_imports, state_folder
from fedpersonal.clients.node import Node
from fedpersonal.clients.tasks import Tasks
from fedpersonal.core.tensors import Tensors
from fedpersonal.errors import BadInputError
from fedpersonal.frozen import Frozen
from fedpersonal.methods.exchange import Result
from fedpersonal.metrics import load_metric
from fedpersonal.protocol import Refusal, Registration, Reply, Request
from fedpersonal.registry import importing_only

OpenNode = Callable[[Context, ConfigRecord], Node]

NOT_PRIVATE = "the node's privacy mods would not cover this answer"


def add_handlers(
    app: ClientApp,
    open_node: OpenNode,
    privacy_mods: Sequence[Mod] = (),
    imports: Collection[str] = (),
) -> None:
    def answer(message: Message, context: Context) -> Message:
        config, kind = context.node_config, message.metadata.message_type
        try:
            with importing_only(allowed_imports(config, imports)):
                node = open_node(context, message.content.config_records[protocol.CONFIG])
                folder = state_folder(config) or node.folder
                node = replace(
                    node,
                    consent=Consent.of(config, folder),
                    folder=folder,
                    state=context.state,
                    has_privacy_mods=bool(privacy_mods),
                )
                registering = kind == protocol.REGISTER
                content = register(node) if registering else reply(node, kind, message.content)
        except BadInputError as error:
            # Flower would wrap a raised error in tracebacks, and this one is for the user.
            content = protocol.write(Refusal(reason=str(error)))
        return Message(content, reply_to=message)

    for message_type in (protocol.REGISTER, *protocol.MESSAGE_TYPES.values()):
        category, action = message_type.split(".")
        mods = list(privacy_mods) if category == protocol.TRAIN else None
        getattr(app, category)(action, mods=mods)(answer)


def register(node: Node) -> RecordDict:
    users = list(node.users())
    if node.has_privacy_mods:  # whether a user can train is all that the server needs
        users = [replace(u, train_rows=min(u.train_rows, 2), validation_rows=0) for u in users]
    return protocol.write(
        Registration(
            partition=node.partition,
            partitions=node.partitions,
            users=users,
            data_schema=node.schema,
            data_hash=node.data_hash,
            network=node.network.info,
            frozen_hashes=Frozen(node.network.frozen).hashes,
            serves_anyone=node.serves_anyone,
            shares_samples=node.consent.given,
            keeps_models=node.folder is not None,
            has_privacy_mods=node.has_privacy_mods,
            stacking=node.stacking.rule,
        )
    )


def reply(node: Node, message_type: str, content: RecordDict) -> RecordDict:
    request, received = protocol.read_body(content, Request), protocol.read_tensors(content)
    if node.has_privacy_mods and not _stays_private(request, message_type):
        raise BadInputError(NOT_PRIVATE)
    for name in request.metrics:  # so that one that may not be imported is refused as a whole
        load_metric(name)
    tasks = Tasks(node, request, received)
    results = tasks.run()
    if request.private and request.task == protocol.TRAIN:
        return _private_reply(results, tasks.update, received, node.network.aliases)
    tensors = tasks.update | {
        f"{at}/{name}": tensor
        for at, result in enumerate(results)
        for name, tensor in result.tensors.items()
    }
    body = Reply(results=results, stack_error=tasks.stack_error)
    return protocol.write(body, protocol.pack(tensors))


def _stays_private(request: Request, message_type: str) -> bool:
    """Only one user's weights may leave, through the mods: no score, loss, sample or model."""
    covered = request.task in (protocol.TRAIN, protocol.EVALUATE)
    covered &= message_type == protocol.message_type(request.task)
    return covered and request.private and len(request.users) == 1 and not request.epochs


def _private_reply(
    results: list[Result], update: Tensors, received: Tensors, aliases: dict[str, str]
) -> RecordDict:
    """Named tensors in the order in which they came, and no other figure from the user's rows."""
    weights = {
        name: update.get(aliases.get(name, name), tensor).to(tensor)
        for name, tensor in received.items()
    }
    # Flower's wrappers void a round for one error, and divide by the length of an update. So a
    # user who failed says so, beside weights that have all but stood still.
    if all(torch.equal(weights[name], tensor) for name, tensor in received.items()):
        name, tensor = next(iter(weights.items()))
        weights[name] = tensor + 1e-6 * (1 + tensor.abs())
    plain = [Result(weight=1) if result.weight else result for result in results]
    content = protocol.write(Reply(results=plain), ArrayRecord(weights))
    content["metrics"] = MetricRecord()  # where adaptive clipping leaves its bit
    return content
