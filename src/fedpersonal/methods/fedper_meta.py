"""FedPer-Meta, which is Per-FedAvg (Fallah et al. 2020) and unrelated to FedPer.

A user takes several steps of

    w <- w - b * (I - a * H(w; B'')) * grad L(w - a * grad L(w; B); B')

where H is the Hessian, B and B'' are batches of its support set, and B' is one of its query set.
The server takes the plain mean of the users' weights.
"""

from collections.abc import Iterator
from typing import ClassVar, Literal, Self

import torch
from pydantic import model_validator
from torch import Tensor

from fedpersonal.core.examples import Examples, TrainRows
from fedpersonal.core.learner import Learner
from fedpersonal.core.sgd import SGD
from fedpersonal.core.tensors import Tensors, as_leaves, descend, gradient, norm, scaled
from fedpersonal.methods.base import Client, ClientUpdate, SGDMethod
from fedpersonal.settings import Count, NonNegative, Positive

MIN_NORM = 1e-20  # keeps a vector of zeros from being divided by zero


class FedPerMeta(SGDMethod):
    """Per-FedAvg: users take several meta-steps, and the server averages their weights."""

    needs_query: ClassVar[bool] = True
    stacks: ClassVar[bool] = True
    tuned: ClassVar[tuple[str, ...]] = ("inner_rate", "outer_rate")

    order: Literal["hessian-free", "first-order", "exact"] = "hessian-free"
    """How the Hessian-vector product is found, if at all."""
    local_steps: Count = 5
    """The meta-steps that a user takes in a round."""
    inner_rate: NonNegative = 0.15
    """The paper's alpha, the rate of the inner step and of personalizing."""
    outer_rate: Positive = 0.5
    """The paper's beta, the rate of a meta-step."""
    clip_norm: Positive | None = 1.0
    """The largest norm of a step's meta-gradient, or `null` for no limit."""
    probe_distance: Positive | None = None
    """How far from the weights the Hessian-free difference is taken; 0.1 by default."""

    def client_update(self, client: Client) -> ClientUpdate:
        weights, losses = client.weights, []
        for _ in range(self.local_steps):
            direction, loss = self.meta_gradient(client, weights)
            direction = client.learner.clipped(direction, self.clip_norm)
            weights = as_leaves(descend(weights, direction, self.outer_rate), direction)
            losses.append(loss)
        return ClientUpdate(weights, torch.stack(losses).mean(0))

    def personalize(self, client: Client) -> Iterator[Tensors]:
        sgd = SGD(self.inner_rate, self.batch_size)
        return sgd.epochs(client.learner, client.weights, client.rows.all, client.generator)

    def meta_gradient(self, client: Client, weights: Tensors) -> tuple[Tensors, Tensor]:
        learner, rows = client.learner, client.rows
        adapt_on, test_on, hessian_on = (
            examples.sample(self.batch_size, client.generator)
            for examples in (rows.support, rows.query, rows.support)
        )
        adapted, _ = SGD(self.inner_rate, self.batch_size).step(learner, weights, adapt_on)
        loss = learner.loss(adapted, test_on)
        vector = gradient(loss, adapted, learner.trainable)
        if self.order == "first-order":
            return vector, loss.detach()
        if self.probe_distance:
            product = finite_difference(learner, weights, hessian_on, vector, self.probe_distance)
        else:
            product = hessian_vector_product(learner, weights, hessian_on, vector)
        return descend(vector, product, self.inner_rate), loss.detach()

    def rows_per_pass(self, rows: TrainRows, server_round: int) -> tuple[int, int]:
        support, query = super().rows_per_pass(rows, server_round)
        return min(support, self.batch_size), min(query, self.batch_size)

    @model_validator(mode="after")
    def _resolve(self) -> Self:
        self._only_when(self.order == "hessian-free", "`order: hessian-free`", probe_distance=0.1)
        return self


def hessian_vector_product(
    learner: Learner, weights: Tensors, batch: Examples, vector: Tensors
) -> Tensors:
    with learner.twice_differentiable():
        loss = learner.loss(weights, batch)
    first = gradient(loss, weights, vector, create_graph=True)
    along = torch.stack([(first[name] * part).sum() for name, part in vector.items()]).sum()
    return gradient(along, weights, vector)


def finite_difference(
    learner: Learner, weights: Tensors, batch: Examples, vector: Tensors, distance: float
) -> Tensors:
    """The same product from the gradients `distance` away on each side, whatever its norm."""

    def step_along(own: Tensors) -> Tensors:
        return scaled(own, distance / norm(own).clamp(min=MIN_NORM))

    def gradient_at(sign: float) -> Tensors:
        moved = as_leaves(descend(weights, step, -sign), vector)
        return gradient(learner.loss(moved, batch), moved, vector)

    def rescaled(difference: Tensors, own: Tensors) -> Tensors:
        return scaled(difference, norm(own) / (2 * distance))

    step = learner.per_user(step_along)(vector)
    return learner.per_user(rescaled)(descend(gradient_at(1), gradient_at(-1), 1), vector)
