"""The message handlers: each works through the users that a request names, one by one."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from flwr.app import ConfigRecord, Context, Message, RecordDict
from flwr.clientapp import ClientApp

from fedpersonal import protocol
from fedpersonal.clients.cost import update_flops
from fedpersonal.clients.method import ClientMethod
from fedpersonal.clients.node import Node
from fedpersonal.config.methods import METHODS
from fedpersonal.datasets.users import User
from fedpersonal.errors import BadInputError
from fedpersonal.learning.aggregation import WeightedMean
from fedpersonal.learning.examples import Examples
from fedpersonal.learning.learner import Tensors, all_finite
from fedpersonal.learning.sgd import after_epochs
from fedpersonal.protocol import Greeting, Refusal, Report, Request, Score, Training
from fedpersonal.seeding import derive_seed

OpenNode = Callable[[Context, ConfigRecord], Node]
Handler = Callable[[Node, RecordDict], RecordDict]


def add_handlers(app: ClientApp, open_node: OpenNode) -> None:
    def register(message_type: str, handler: Handler) -> None:
        def answer(message: Message, context: Context) -> Message:
            try:
                node = open_node(context, message.content.config_records[protocol.CONFIG])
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


def greet(node: Node, content: RecordDict) -> RecordDict:
    learner, latent_width = node.learner, None
    if hasattr(learner.module, "encoder") and node.users:
        inputs = node.load_user(node.users[0].id).train.all.inputs[:1].to(node.device)
        latent_width = learner.encoder.predict(learner.module.state_dict(), inputs).shape[-1]
    return protocol.write(
        Greeting(
            partition=node.partition,
            partitions=node.partitions,
            users=node.users,
            data_schema=node.schema,
            data_hash=node.data_hash,
            trainable=list(learner.trainable),
            latent_width=latent_width,
        )
    )


def train(node: Node, content: RecordDict) -> RecordDict:
    work, mean = _Work(node, content), WeightedMean()
    method, learner = work.method, node.learner

    def train_user(name: str, user: User) -> None:
        rows = user.train.to(node.device)
        if not len(rows.all) or (method.needs_query and not 0 < rows.support_size < len(rows.all)):
            raise _SkipError("too few train rows")
        weights = learner.working_copy(work.shared)
        update, loss = method.update(
            weights, rows, work.generator("train", work.request.round, name)
        )
        update |= {buffer: weights[buffer] for buffer in learner.buffers}
        if not all_finite(update | {"the loss": loss}):
            raise FloatingPointError("its update is not finite; try a lower rate")
        flops = update_flops(method, work.shared, rows)
        training = Training(loss=float(loss), weight=method.weight(rows), flops=flops)
        mean.add(update, training.weight)
        work.report.trained[name] = training

    work.for_each_user(train_user)
    return protocol.write(work.report, protocol.pack(mean.result()))


def evaluate(node: Node, content: RecordDict) -> RecordDict:
    work = _Work(node, content)

    def score_user(name: str, user: User) -> None:
        if not len(user.held_out):
            raise _SkipError("no rows to score")
        held_out = user.held_out.to(node.device)
        scores = {
            epochs: node.learner.score(weights, held_out)
            for epochs, weights in work.personalized(name, user.train.all)
        }
        if not torch.tensor(list(scores.values())).isfinite().all():
            raise FloatingPointError("its score is not finite; try a lower rate")
        work.report.scored[name] = Score(examples=len(held_out), by_epochs=scores)

    work.for_each_user(score_user)
    return protocol.write(work.report)


def export(node: Node, content: RecordDict) -> RecordDict:
    """The one message that carries personal weights, as `position in the request/name`."""
    work = _Work(node, content)
    tensors: Tensors = {}

    def export_user(name: str, user: User) -> None:
        *_, (_, weights) = work.personalized(name, user.train.all)
        position = work.request.users.index(name)
        tensors.update({f"{position}/{key}": weights[key].clone() for key in node.learner.names})

    work.for_each_user(export_user)
    return protocol.write(work.report, protocol.pack(tensors))


class _SkipError(Exception):
    """This user has nothing to contribute, which is nobody's fault."""


class _Work:
    """One request on one node."""

    def __init__(self, node: Node, content: RecordDict) -> None:
        self.node, self.report = node, Report()
        self.request = request = protocol.read_body(content, Request)
        self.shared = {
            name: tensor.to(node.device) for name, tensor in protocol.read_tensors(content).items()
        }
        client_half = METHODS[request.method.name].load("clients")
        self.method: ClientMethod[Any] = client_half(request.method, node.learner, request.round)

    def for_each_user(self, action: Callable[[str, User], None]) -> None:
        """One user's failure is reported, and costs the others nothing."""
        device = self.node.device
        with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
            for name in self.request.users:
                try:
                    action(name, self.node.load_user(name))
                except _SkipError as reason:
                    self.report.skipped[name] = str(reason)
                except Exception as error:
                    self.report.failed[name] = f"{type(error).__name__}: {error}"

    def generator(self, purpose: str, *keys: int | str) -> torch.Generator:
        """Also seeds the global generator, from which a network's dropout draws."""
        seed = self.request.seed
        dropout_seed = derive_seed(seed, f"{purpose} dropout", *keys)
        torch.default_generator.manual_seed(dropout_seed)
        if self.node.device.type == "cuda":
            torch.cuda.manual_seed(dropout_seed)
        return torch.Generator().manual_seed(derive_seed(seed, purpose, *keys))

    def personalized(self, name: str, rows: Examples) -> Iterator[tuple[int, Tensors]]:
        """A user's weights after each requested number of epochs. It sees train rows alone."""
        epochs = self.request.epochs
        # A user without train rows is served by the shared model.
        for count in epochs:
            if count == 0 or not len(rows):
                yield count, self.shared
        if len(rows) and any(epochs):
            weights = self.node.learner.working_copy(self.shared)
            generator = self.generator("personalize", name)
            trajectory = self.method.personalize(weights, rows.to(self.node.device), generator)
            yield from after_epochs(trajectory, epochs)
