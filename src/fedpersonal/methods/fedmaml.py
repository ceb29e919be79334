"""FedMAML: FedMeta (Chen et al. 2019) with MAML (Finn et al. 2017) or Meta-SGD (Li et al. 2017).

A user adapts the shared weights w on its support set S, and sends the gradient for w of the loss
that the adapted weights have on its query set Q. The server takes a step on the mean gradient.
"""

from collections.abc import Iterator
from typing import ClassVar, Literal

import torch
from torch import Tensor

from fedpersonal.core.aggregation import adam_step
from fedpersonal.core.examples import Examples, Randomness, TrainRows
from fedpersonal.core.learner import Learner
from fedpersonal.core.sgd import SGD, Order, after_epochs
from fedpersonal.core.tensors import Tensors, as_leaves, descend, gradient, under_prefix
from fedpersonal.methods.base import Client, ClientUpdate, Server, SGDMethod
from fedpersonal.settings import Count, NonNegative, Positive, Several

# Meta-SGD's rates, one for each weight, are shared under this prefix.
LEARNED_RATE = "rate/"


class MetaGradient(SGDMethod):
    """Users send gradients, and the server takes one step of Adam or SGD on their plain mean."""

    sends_weights: ClassVar[bool] = False
    needs_query: ClassVar[bool] = True
    tuned: ClassVar[tuple[str, ...]] = ("inner_rate", "server_rate")

    inner_rate: NonNegative = 0.3
    """The learning rate on the support set, in training and in personalizing."""
    server_optimizer: Literal["adam", "sgd"] = "adam"
    """What the server does with the mean gradient."""
    server_rate: Positive = 6e-3
    """The learning rate of the server's optimizer."""
    server_decay: bool = False
    """Whether the server's rate falls in a line to 0 over the rounds."""
    clip_norm: Positive | None = 1.0
    """The largest norm of one user's gradient, or `null` for no limit. Without one, the few largest
    gradients decide every round."""

    @property
    def first_clip_norm(self) -> float:
        return self.clip_norm or super().first_clip_norm

    def server_update(self, weights: Tensors, mean: Tensors, server: Server) -> Tensors:
        rate = self.server_rate
        if self.server_decay and server.rounds:
            rate *= 1 - (server.round - 1) / server.rounds
        if self.server_optimizer == "sgd":
            return descend(weights, mean, rate)
        return adam_step(weights, mean, rate, server.state)


class MAMLBase(MetaGradient):
    """The gradient is taken through epochs of SGD on the support set."""

    loss_after_epochs: Several[Count] = [1, 5]
    """The query loss is the mean of those after these numbers of inner epochs. Weights that are
    trained for one epoch alone get worse in five."""

    def query_loss(
        self, sgd: SGD, learner: Learner, weights: Tensors, rows: TrainRows, generator: Randomness
    ) -> Tensor:
        """The mean over k of L(w after k epochs on S; Q), as a function of w."""
        trajectory, query = sgd.epochs(learner, weights, rows.support, generator), rows.query
        adapted = after_epochs(trajectory, self.loss_after_epochs)
        return torch.stack([learner.loss(own, query) for _, own in adapted]).mean(0)


class FedMAML(MAMLBase):
    """Learns a start from which a few steps on a user's support set fit its query set."""

    stacks: ClassVar[bool] = True

    inner_rate: NonNegative = 0.15
    order: Literal["exact", "first-order"] = "exact"
    """Whether the gradient has the second derivatives of the inner steps."""
    adapt: Literal["all", "head"] = "all"
    """Which weights the inner steps move."""
    learn_rates: bool = False
    """Meta-SGD: learn an inner rate for each weight."""

    @property
    def needs_head(self) -> bool:  # type: ignore[override]
        return self.adapt == "head"

    def init(self, weights: Tensors, server: Server) -> Tensors:
        return {
            LEARNED_RATE + name: torch.full_like(weights[name], self.inner_rate)
            for name in sorted(server.network.trainable)
            if self.learn_rates and (self.adapt == "all" or name in server.network.head)
        }

    def client_update(self, client: Client) -> ClientUpdate:
        rates = [name for name in client.weights if name.startswith(LEARNED_RATE)]
        weights = as_leaves(client.weights, rates)
        part, inputs = self._adapting(client)
        rows = client.rows.with_inputs(inputs)
        start = self.inner_start(part, weights, rows.support)
        loss = self.query_loss(self._sgd(weights, self.order), part, start, rows, client.generator)
        gradients = gradient(loss, weights, [*client.learner.trainable, *rates])
        return ClientUpdate(client.learner.clipped(gradients, self.clip_norm), loss.detach())

    def personalize(self, client: Client) -> Iterator[Tensors]:
        with torch.no_grad():
            part, inputs = self._adapting(client)
            examples = client.rows.all.with_inputs(inputs)
            start = self.inner_start(part, client.weights, examples)
        sgd = self._sgd(client.weights, "plain")
        return sgd.epochs(part, as_leaves(start, part.trainable), examples, client.generator)

    def inner_start(self, part: Learner, weights: Tensors, support: Examples) -> Tensors:
        """Where the inner steps begin."""
        return weights

    def _adapting(self, client: Client) -> tuple[Learner, Tensor]:
        """The part that adapts, and its inputs. Under a head, the encoder runs only once."""
        learner, rows = client.learner, client.rows.all
        if self.adapt == "all":
            return learner, rows.inputs
        return learner.head, learner.encode(client.weights, rows).inputs

    def _sgd(self, weights: Tensors, order: Order) -> SGD:
        return SGD(under_prefix(LEARNED_RATE, weights) or self.inner_rate, self.batch_size, order)
