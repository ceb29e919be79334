"""Stochastic gradient descent, plain or as an inner loop to differentiate through."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from fedpersonal.core.examples import Examples, Randomness
from fedpersonal.core.learner import Learner
from fedpersonal.core.tensors import Tensors, as_leaves, descend, gradient

# How much of a step stays in the graph: nothing, all but the gradient's own derivative, or all.
Order = Literal["plain", "first-order", "exact"]


@dataclass(frozen=True)
class SGD:
    """`step` and `steps` return the new weights and the mean loss, which is without `penalty`."""

    rate: float | Tensors
    batch_size: int
    order: Order = "plain"
    penalty: Callable[[Tensors], Tensor] | None = None

    def step(
        self, learner: Learner, weights: Tensors, batch: Examples, in_place: bool = False
    ) -> tuple[Tensors, Tensor]:
        exact = self.order == "exact"
        with learner.twice_differentiable() if exact else nullcontext():
            loss = learner.loss(weights, batch)
        total = loss + batch.present * self.penalty(weights) if self.penalty else loss
        gradients = gradient(total, weights, learner.trainable, create_graph=exact)
        if self.order != "plain":
            return descend(weights, gradients, self.rate), loss.detach()
        with torch.no_grad():
            if in_place and not isinstance(self.rate, dict):
                for name, direction in gradients.items():
                    weights[name].add_(direction, alpha=-self.rate)
                return weights, loss.detach()
            moved = descend(weights, gradients, self.rate)
        return as_leaves(moved, gradients), loss.detach()

    def steps(
        self, learner: Learner, weights: Tensors, batches: Iterable[Examples]
    ) -> tuple[Tensors, Tensor]:
        losses: list[Tensor] = []
        counts = []
        for batch in batches:
            # The first step makes new tensors, which nobody else holds.
            weights, loss = self.step(learner, weights, batch, in_place=bool(losses))
            losses.append(loss)
            counts.append(batch.present)
        return weights, torch.stack(losses).sum(0) / sum(counts)

    def epochs(
        self, learner: Learner, weights: Tensors, examples: Examples, generator: Randomness
    ) -> Iterator[Tensors]:
        """The weights after each further epoch, without end."""
        while True:
            weights, _ = self.steps(learner, weights, examples.batches(self.batch_size, generator))
            yield weights

    def head_epochs(
        self, learner: Learner, weights: Tensors, examples: Examples, generator: Randomness
    ) -> Iterator[Tensors]:
        """The same for the head alone, so the encoder runs only once."""
        with torch.no_grad():
            features = learner.encode(weights, examples)
        return self.epochs(learner.head, weights, features, generator)


def after_epochs(
    trajectory: Iterator[Tensors], epochs: Iterable[int]
) -> Iterator[tuple[int, Tensors]]:
    """Follow a trajectory no further than needed, and stop at the given epochs (from 1)."""
    wanted = set(epochs)
    for epoch, weights in zip(range(1, max(wanted, default=0) + 1), trajectory, strict=False):
        if epoch in wanted:
            yield epoch, weights
