"""The ClientApp's handlers: a node registers, and then answers requests."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace

from flwr.app import ConfigRecord, Context, Message, RecordDict
from flwr.clientapp import ClientApp
from flwr.clientapp.typing import Mod

from fedpersonal import protocol
from fedpersonal.clients import secure_sums, wrappers
from fedpersonal.clients.consent import Consent, allowed_imports, is_simulated, state_folder
from fedpersonal.clients.node import Node
from fedpersonal.clients.privacy import check_counted, withheld, without_row_counts
from fedpersonal.clients.tasks import Tasks
from fedpersonal.core.tensors import Tensors
from fedpersonal.errors import BadInputError
from fedpersonal.frozen import Frozen
from fedpersonal.metrics import load_metric
from fedpersonal.protocol import Refusal, Registration, Reply, Request
from fedpersonal.registry import importing_only
from fedpersonal.secure_sums import wire

OpenNode = Callable[[Context, ConfigRecord], Node]


def add_handlers(
    app: ClientApp,
    open_node: OpenNode,
    privacy_mods: Sequence[Mod] = (),
    imports: Collection[str] = (),
) -> None:
    train_mods = wrappers.checked_mods(app, privacy_mods)

    def answer(message: Message, context: Context) -> Message:
        config, kind = context.node_config, message.metadata.message_type
        try:
            with importing_only(allowed_imports(config, imports)):
                given = message.content.config_records[protocol.CONFIG]
                hides = protocol.WRAPPED in given or bool(privacy_mods)
                hides |= protocol.HAS_EPSILON in given and not is_simulated(config)
                with wrappers.withholding_errors(hides):
                    node = open_node(context, given)
                folder = state_folder(config) or node.folder
                node = replace(
                    node,
                    consent=Consent.of(config, folder),
                    folder=folder,
                    state=context.state,
                    has_privacy_mods=bool(privacy_mods),
                    simulated=is_simulated(config),
                )
                if kind == protocol.REGISTER:
                    content = register(node, protocol.HAS_EPSILON in given)
                elif kind == wire.MESSAGE_TYPE:
                    content = secure_sums.answer_step(node, message.content)
                else:
                    request = protocol.read_body(message.content, Request)
                    plain = reply(node, kind, request, protocol.read_tensors(message.content))
                    content = secure_sums.conceal(node, request, message.content, plain)
        except BadInputError as error:
            # Flower would wrap a raised error in tracebacks, and this one is for the user.
            content = protocol.write(Refusal(reason=str(error)))
        return Message(content, reply_to=message)

    for message_type in (protocol.REGISTER, wire.MESSAGE_TYPE, *protocol.MESSAGE_TYPES.values()):
        category, action = message_type.split(".")
        mods = train_mods if category == protocol.TRAIN else None
        getattr(app, category)(action, mods=mods)(answer)


def register(node: Node, has_epsilon: bool = False) -> RecordDict:
    users, data_hash = list(node.users()), node.data_hash
    if has_epsilon and not node.simulated:  # a hash tells any data set from its neighbours
        users, data_hash = without_row_counts(users), ""
    if node.has_privacy_mods:  # whether a user can train is all that the server needs
        users = [replace(u, train_rows=min(u.train_rows, 2), validation_rows=0) for u in users]
    return protocol.write(
        Registration(
            partition=node.partition,
            partitions=node.partitions,
            users=users,
            numbered=node.numbered or None,
            data_schema=node.schema,
            data_hash=data_hash,
            network=node.network.info,
            frozen_hashes=Frozen(node.network.frozen).hashes,
            serves_anyone=node.serves_anyone,
            shares_samples=node.consent.given,
            keeps_models=node.folder is not None,
            has_privacy_mods=node.has_privacy_mods,
            simulated=node.simulated,
            stacking=node.stacking.rule,
            stacking_methods=list(node.stacking.methods),
        )
    )


def reply(
    node: Node, message_type: str, request: Request, received: Tensors, withhold: bool = True
) -> RecordDict:
    """A site does not `withhold` here, since it keeps its users' scores and errors first."""
    if node.has_privacy_mods and not wrappers.stays_private(request, message_type):
        raise BadInputError(wrappers.NOT_PRIVATE)
    for name in request.metrics:  # so that one that may not be imported is refused as a whole
        load_metric(name)
    if request.privacy.epsilon:
        check_counted(request, node.simulated)
    tasks = Tasks(node, request, received)
    withholds = withhold and bool(request.privacy.epsilon) and not node.simulated
    with wrappers.withholding_errors(request.private or withholds):
        results = tasks.run()
    if request.private:
        return wrappers.private_reply(node, request, results, tasks.update, received)
    if withholds:
        results, tasks.stack_error = withheld(request, results), ""
    tensors = tasks.update | {
        f"{at}/{name}": tensor
        for at, result in enumerate(results)
        for name, tensor in result.tensors.items()
    }
    body = Reply(results=results, stack_error=tasks.stack_error)
    return protocol.write(body, protocol.pack(tensors))
