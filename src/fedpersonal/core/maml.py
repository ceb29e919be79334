"""MAML's objective (Finn et al. 2017): the query loss after adapting on the support set."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from fedpersonal.core.examples import Examples, Randomness, TrainRows
from fedpersonal.core.learner import Learner, Tensors
from fedpersonal.core.sgd import SGD, after_epochs

# Meta-SGD (Li et al. 2017) learns a rate for each element, shared under this prefix.
LEARNED_RATE = "rate/"


@dataclass(frozen=True)
class InnerLoop:
    sgd: SGD
    loss_after_epochs: Sequence[int]

    def loss(
        self, learner: Learner, weights: Tensors, rows: TrainRows, generator: Randomness
    ) -> Tensor:
        """The mean over k of L(w after k epochs on S; Q), as a function of w."""
        trajectory = self.sgd.epochs(learner, weights, rows.support, generator)
        query = rows.query
        losses = [
            learner.loss(adapted, query)
            for _, adapted in after_epochs(trajectory, self.loss_after_epochs)
        ]
        return torch.stack(losses).mean(0)


def head_only_epochs(
    sgd: SGD, learner: Learner, weights: Tensors, examples: Examples, generator: Randomness
) -> Iterator[Tensors]:
    with torch.no_grad():
        latents = learner.encode(weights, examples)
    return sgd.epochs(learner.classifier, weights, latents, generator)
