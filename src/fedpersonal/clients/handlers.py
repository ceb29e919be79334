"""The message handlers: each works through the users that a request names."""

import math
from collections.abc import Callable
from dataclasses import replace

from flwr.app import ConfigRecord, Context, Message, RecordDict
from flwr.clientapp import ClientApp

from fedpersonal import protocol
from fedpersonal.clients.consent import NO_EXPORT, Consent
from fedpersonal.clients.cost import UpdateCost
from fedpersonal.clients.errand_handlers import HANDLERS
from fedpersonal.clients.groups import Group
from fedpersonal.clients.node import Node
from fedpersonal.clients.work import Work
from fedpersonal.datasets.users import User
from fedpersonal.errors import BadInputError
from fedpersonal.learning.aggregation import WeightedMean
from fedpersonal.learning.learner import Tensors, all_finite
from fedpersonal.protocol import Greeting, Refusal, Score, Training

OpenNode = Callable[[Context, ConfigRecord], Node]
Handler = Callable[[Node, RecordDict], RecordDict]


def add_handlers(app: ClientApp, open_node: OpenNode) -> None:
    def register(message_type: str, handler: Handler) -> None:
        def answer(message: Message, context: Context) -> Message:
            try:
                node = open_node(context, message.content.config_records[protocol.CONFIG])
                node = replace(node, consent=Consent.of(context.node_config), state=context.state)
            except BadInputError as error:
                # Flower would wrap a raised error in tracebacks, and this one is for the user.
                return Message(protocol.write(Refusal(reason=str(error))), reply_to=message)
            return Message(handler(node, message.content), reply_to=message)

        category, action = message_type.split(".")
        getattr(app, category)(action)(answer)

    register(protocol.GREET, greet)
    register(protocol.TRAIN, train)
    register(protocol.EVALUATE, evaluate)
    register(protocol.EXPORT, export)
    for message_type, handler in HANDLERS.items():
        register(message_type, handler)


def greet(node: Node, content: RecordDict) -> RecordDict:
    learner, users, latent_width = node.learner, list(node.users()), None
    if hasattr(learner.module, "encoder") and users:
        inputs = node.load_user(users[0].id).train.all.inputs[:1].to(node.device)
        latent_width = learner.encoder.predict(learner.module.state_dict(), inputs).shape[-1]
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
            stacking=node.stacking.rule,
        )
    )


def train(node: Node, content: RecordDict) -> RecordDict:
    work, mean = Work(node, content), WeightedMean()
    request, method = work.request, work.method(node.learner)
    flops = UpdateCost(method, work.shared)

    def too_few_rows(user: User) -> str | None:
        count, support = len(user.train.all), user.train.support_size
        enough = 0 < support < count if method.needs_query else count > 0
        return None if enough else "too few train rows"

    def train_group(group: Group) -> None:
        weights = group.weights(work.shared)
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
        mean.add_stack(update, [user.weight for user in trained.values()])
        work.report.trained.update(trained)

    work.for_each_group(train_group, too_few_rows)
    return protocol.write(work.report, protocol.pack(mean.result()))


def evaluate(node: Node, content: RecordDict) -> RecordDict:
    work = Work(node, content)

    def score_group(group: Group) -> None:
        held_out = group.held_out()
        scores = {
            epochs: group.learner.scores(weights, held_out)
            for epochs, weights in work.personalized(group)
        }
        if not all(math.isfinite(score) for each in scores.values() for score in each):
            raise FloatingPointError("its score is not finite; try a lower rate")
        for at, (name, user) in enumerate(group.users.items()):
            own = {epochs: each[at] for epochs, each in scores.items()}
            work.report.scored[name] = Score(examples=len(user.held_out), by_epochs=own)

    work.for_each_group(score_group, lambda u: None if len(u.held_out) else "no rows to score")
    return protocol.write(work.report)


def export(node: Node, content: RecordDict) -> RecordDict:
    """The one message that carries personal weights, as `position in the request/name`."""
    work = Work(node, content)
    tensors: Tensors = {}

    def export_group(group: Group) -> None:
        if not node.consent.exports:
            raise PermissionError(NO_EXPORT)
        *_, (_, weights) = work.personalized(group)
        stacked = group.by_user({key: weights[key] for key in node.learner.names})
        for at, name in enumerate(group.users):
            position = work.request.users.index(name)
            tensors.update({f"{position}/{key}": each[at].clone() for key, each in stacked.items()})

    work.for_each_group(export_group, lambda user: None)
    return protocol.write(work.report, protocol.pack(tensors))
