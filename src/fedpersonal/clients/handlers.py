"""The message handlers: each works through the users that a request names."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from flwr.app import ArrayRecord, ConfigRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.clientapp.typing import Mod

from fedpersonal import protocol
from fedpersonal.clients.consent import NO_EXPORT, Consent, state_folder
from fedpersonal.clients.cost import UpdateCost
from fedpersonal.clients.errand_handlers import HANDLERS
from fedpersonal.clients.groups import Group
from fedpersonal.clients.node import Node
from fedpersonal.clients.user_state import UserState
from fedpersonal.clients.work import Work
from fedpersonal.core.aggregation import WeightedMean
from fedpersonal.core.learner import Tensors, all_finite, under_prefix, with_prefix
from fedpersonal.core.seeding import chance
from fedpersonal.datasets.users import User
from fedpersonal.errors import BadInputError
from fedpersonal.protocol import NO_ROWS, Greeting, Refusal, Score, Training
from fedpersonal.storage import digest

OpenNode = Callable[[Context, ConfigRecord], Node]
Handler = Callable[[Node, RecordDict], RecordDict]

NOT_PRIVATE = "the node's privacy mods would not cover this answer"


def add_handlers(app: ClientApp, open_node: OpenNode, privacy_mods: Sequence[Mod] = ()) -> None:
    def register(message_type: str, handler: Handler) -> None:
        def answer(message: Message, context: Context) -> Message:
            try:
                node = open_node(context, message.content.config_records[protocol.CONFIG])
                folder = state_folder(context.node_config) or node.folder
                node = replace(
                    node,
                    consent=Consent.of(context.node_config, folder),
                    folder=folder,
                    state=context.state,
                    has_privacy_mods=bool(privacy_mods),
                )
                if privacy_mods and not _stays_private(message):
                    raise BadInputError(NOT_PRIVATE)
            except BadInputError as error:
                # Flower would wrap a raised error in tracebacks, and this one is for the user.
                return Message(protocol.write(Refusal(reason=str(error))), reply_to=message)
            return Message(handler(node, message.content), reply_to=message)

        category, action = message_type.split(".")
        mods = list(privacy_mods) if message_type == protocol.TRAIN else None
        getattr(app, category)(action, mods=mods)(answer)

    register(protocol.GREET, greet)
    register(protocol.TRAIN, train)
    register(protocol.EVALUATE, evaluate)
    register(protocol.EXPORT, export)
    register(protocol.BACKUP, back_up)
    register(protocol.RESTORE, restore)
    for message_type, handler in HANDLERS.items():
        register(message_type, handler)


def _stays_private(message: Message) -> bool:
    """Only one user's weights may leave, through the mods: no score, loss, sample or model."""
    kind = message.metadata.message_type
    if kind not in (protocol.TRAIN, protocol.EVALUATE):
        return kind == protocol.GREET
    request = protocol.read_body(message.content, protocol.Request)
    return request.private and len(request.users) == 1 and not request.epochs


def greet(node: Node, content: RecordDict) -> RecordDict:
    learner, users, latent_width = node.learner, list(node.users()), None
    if node.has_privacy_mods:  # whether a user can train is all that the server needs
        users = [replace(u, train_rows=min(u.train_rows, 2), validation_rows=0) for u in users]
    if users:
        someone = node.load_user(max(users, key=lambda user: user.train_rows).id)
        if len(inputs := (someone.train.all or someone.held_out).inputs[:1].to(node.device)):
            latent_width = learner.latent_width(inputs)
    return protocol.write(
        Greeting(
            partition=node.partition,
            partitions=node.partitions,
            users=users,
            data_schema=node.schema,
            data_hash=node.data_hash,
            trainable=list(learner.trainable),
            latent_width=latent_width,
            serves_anyone=node.serves_anyone,
            shares_samples=node.consent.given,
            keeps_models=node.folder is not None,
            has_privacy_mods=node.has_privacy_mods,
            stacking=node.stacking.rule,
        )
    )


def train(node: Node, content: RecordDict) -> RecordDict:
    work, mean = Work(node, content), WeightedMean()
    request, method = work.request, work.method(node.learner)
    flops = UpdateCost(method, work.shared, lambda: work.store)
    for name in request.users if node.failure_rate else ():
        if chance(request.seed, "failure", request.round, name) < node.failure_rate:
            work.report.failed[name] = protocol.DROPPED

    def too_few_rows(user: User) -> str | None:
        count, support = len(user.train.all), user.train.support_size
        enough = 0 < support < count if method.needs_query else count > 0
        return None if enough else "too few train rows"

    def train_group(group: Group) -> None:
        weights = work.weights(group, request.round - 1)
        generator = group.generator(request.seed, "train", request.round)
        update, loss = work.method(group.learner).update(weights, group.train_rows(), generator)
        update = group.by_user(update | {name: weights[name] for name in node.learner.buffers})
        if not all_finite(update | {"the loss": loss}):
            raise FloatingPointError("its update is not finite; try a lower rate")
        trained = {
            name: Training(
                loss=own,
                weight=method.weight(user.train),
                flops=flops(user.train),
                stacked=len(group.users) > 1,
            )
            for (name, user), own in zip(group.users.items(), loss.view(-1).tolist(), strict=True)
        }
        mean.add_stack(work.uploaded(group, update), [user.weight for user in trained.values()])
        work.report.trained.update(trained)

    work.for_each_group(train_group, too_few_rows)
    if request.private:
        return _private_reply(work, mean.result())
    return protocol.write(work.report, protocol.pack(mean.result()))


def _private_reply(work: Work, update: Tensors) -> RecordDict:
    """Named tensors in the order in which they came, and no other figure from the user's rows."""
    # Flower's wrappers void a round for one error, and divide by the length of an update. So a
    # user who failed says so, beside weights that have all but stood still.
    weights = {name: update.get(name, tensor) for name, tensor in work.shared.items()}
    if all(torch.equal(weights[name], tensor) for name, tensor in work.shared.items()):
        name, tensor = next(iter(weights.items()))
        weights[name] = tensor + 1e-6 * (1 + tensor.abs())
    trained = dict.fromkeys(work.report.trained, Training(weight=1))
    report = work.report.model_copy(update={"trained": trained})
    content = protocol.write(report, ArrayRecord(weights))
    content["metrics"] = MetricRecord()  # where adaptive clipping leaves its bit
    return content


def evaluate(node: Node, content: RecordDict) -> RecordDict:
    work = Work(node, content)

    keep = work.request.keep if node.folder else None
    if keep is not None:
        work.store.keep_model(None, {name: work.shared[name] for name in node.learner.names})

    def score_group(group: Group) -> None:
        held_out, scores, models = group.held_out(), {}, {}
        wanted = {*work.request.epochs, *([] if keep is None else [keep])}
        for epochs, weights in work.personalized(group, wanted):
            if epochs in work.request.epochs and len(held_out):
                scores[epochs] = group.learner.scores(weights, held_out)
            if epochs == keep:
                models = group.models(weights)
        if not all(math.isfinite(score) for each in scores.values() for score in each):
            raise FloatingPointError("its score is not finite; try a lower rate")
        if not all(map(all_finite, models.values())):
            raise FloatingPointError("its model is not finite; try a lower rate")
        for name, model in models.items():
            work.store.keep_model(name, model, keep)
        for at, (name, user) in enumerate(group.users.items()):
            own = {epochs: each[at] * node.schema.unit for epochs, each in scores.items()}
            if own and len(user.held_out):
                work.report.scored[name] = Score(examples=len(user.held_out), by_epochs=own)
            else:
                work.report.skipped[name] = NO_ROWS

    def idle(user: User) -> str | None:
        return NO_ROWS if keep is None and not len(user.held_out) else None

    work.for_each_group(score_group, idle)
    return protocol.write(work.report)


def export(node: Node, content: RecordDict) -> RecordDict:
    """Personal weights, as `position in the request/name`."""
    work = Work(node, content)
    tensors: Tensors = {}

    def export_group(group: Group) -> None:
        if not node.consent.exports:
            raise PermissionError(NO_EXPORT)
        *_, (_, weights) = work.personalized(group, work.request.epochs)
        for name, own in group.models(weights).items():
            tensors.update(with_prefix(f"{work.request.users.index(name)}/", own))

    work.for_each_group(export_group, lambda user: None)
    return protocol.write(work.report, protocol.pack(tensors))


def back_up(node: Node, content: RecordDict) -> RecordDict:
    work, tensors = Work(node, content), Tensors()
    if not node.consent.exports:
        raise PermissionError(NO_EXPORT)
    for at, user in enumerate(work.request.users):
        tensors |= with_prefix(f"{at}/", UserState(work.store, user).versions())
    return protocol.write(work.report, protocol.pack(tensors))


def restore(node: Node, content: RecordDict) -> RecordDict:
    work = Work(node, content)
    for user in work.request.users:
        UserState(work.store, user).restore(under_prefix(f"{digest(user)}/", work.shared))
    return protocol.write(work.report, protocol.pack({}))
