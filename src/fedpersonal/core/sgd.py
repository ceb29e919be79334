"""Stochastic gradient descent, plain or as an inner loop to differentiate through."""

from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from fedpersonal.core.examples import Examples, Randomness
from fedpersonal.core.learner import Learner, Tensors, as_leaves, descend, gradient

# How much of a step stays in the graph: nothing, all but the gradient's own slope, or all.
Order = Literal["plain", "first-order", "exact"]


class Outcome(NamedTuple):
    """New weights or a gradient, and the loss that was met on the way to it."""

    tensors: Tensors
    loss: Tensor


@dataclass(frozen=True)
class SGD:
    rate: float | Tensors
    batch_size: int
    order: Order = "plain"

    def step(self, learner: Learner, weights: Tensors, batch: Examples) -> Outcome:
        exact = self.order == "exact"
        with learner.twice_differentiable() if exact else nullcontext():
            loss = learner.loss(weights, batch)
        slope = gradient(loss, weights, learner.trainable, create_graph=exact)
        if self.order != "plain":
            return Outcome(descend(weights, slope, self.rate), loss.detach())
        with torch.no_grad():
            moved = descend(weights, slope, self.rate)
        return Outcome(as_leaves(moved, slope), loss.detach())

    def steps(self, learner: Learner, weights: Tensors, batches: Iterable[Examples]) -> Outcome:
        losses, counts = [], []
        for batch in batches:
            weights, loss = self.step(learner, weights, batch)
            losses.append(loss)
            counts.append(batch.present)
        return Outcome(weights, torch.stack(losses).sum(0) / sum(counts))

    def epochs(
        self, learner: Learner, weights: Tensors, examples: Examples, generator: Randomness
    ) -> Iterator[Tensors]:
        """The weights after each further epoch, without end."""
        while True:
            weights, _ = self.steps(learner, weights, examples.batches(self.batch_size, generator))
            yield weights


def after_epochs(
    trajectory: Iterator[Tensors], epochs: Iterable[int]
) -> Iterator[tuple[int, Tensors]]:
    """Follow a trajectory no further than needed, and stop at the given epochs (from 1)."""
    wanted = set(epochs)
    for epoch, weights in zip(range(1, max(wanted, default=0) + 1), trajectory, strict=False):
        if epoch in wanted:
            yield epoch, weights
