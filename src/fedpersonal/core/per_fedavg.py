"""Per-FedAvg's local step (Fallah et al. 2020).

w <- w - b * (I - a * H(w; B'')) * grad L(w - a * grad L(w; B); B')
"""

from dataclasses import dataclass
from typing import Literal

import torch

from fedpersonal.core.examples import Examples, Randomness, TrainRows
from fedpersonal.core.learner import (
    Learner,
    Tensors,
    as_leaves,
    descend,
    gradient,
    norm,
    scaled,
)
from fedpersonal.core.sgd import SGD, Outcome

SHORTEST = 1e-20  # keeps a vector of zeros from being divided by zero


@dataclass(frozen=True)
class PerFedAvg:
    inner: SGD
    order: Literal["hessian-free", "first-order", "exact"]
    probe_distance: float

    def meta_gradient(
        self, learner: Learner, weights: Tensors, rows: TrainRows, generator: Randomness
    ) -> Outcome:
        adapt_on, test_on, curvature_on = (
            examples.sample(self.inner.batch_size, generator)
            for examples in (rows.support, rows.query, rows.support)
        )
        adapted, _ = self.inner.step(learner, weights, adapt_on)
        loss = learner.loss(adapted, test_on)
        slope = gradient(loss, adapted, learner.trainable)
        if self.order == "first-order":
            return Outcome(slope, loss.detach())
        if self.order == "exact":
            bend = hessian_product(learner, weights, curvature_on, slope)
        else:
            bend = hessian_free_product(learner, weights, curvature_on, slope, self.probe_distance)
        return Outcome(descend(slope, bend, self.inner.rate), loss.detach())


def hessian_product(
    learner: Learner, weights: Tensors, batch: Examples, vector: Tensors
) -> Tensors:
    with learner.twice_differentiable():
        loss = learner.loss(weights, batch)
    slope = gradient(loss, weights, vector, create_graph=True)
    along = torch.stack([(slope[name] * part).sum() for name, part in vector.items()]).sum()
    return gradient(along, weights, vector)


def hessian_free_product(
    learner: Learner, weights: Tensors, batch: Examples, vector: Tensors, distance: float
) -> Tensors:
    """A central difference of gradients, `distance` away whatever the vector's length."""

    def step_along(own: Tensors) -> Tensors:
        return scaled(own, distance / norm(own).clamp(min=SHORTEST))

    def slope_at(sign: float) -> Tensors:
        moved = as_leaves(descend(weights, step, -sign), vector)
        return gradient(learner.loss(moved, batch), moved, vector)

    def rescaled(difference: Tensors, own: Tensors) -> Tensors:
        return scaled(difference, norm(own) / (2 * distance))

    step = learner.per_user(step_along)(vector)
    return learner.per_user(rescaled)(descend(slope_at(1), slope_at(-1), 1), vector)
