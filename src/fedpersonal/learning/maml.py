"""MAML's objective (Finn et al. 2017): the query loss after adapting on the support set."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from fedpersonal.learning.examples import Examples, TrainRows
from fedpersonal.learning.learner import Learner, Tensors
from fedpersonal.learning.sgd import SGD, after_epochs

# Meta-SGD (Li et al. 2017) learns a rate for each element, shared under this prefix.
LEARNED_RATE = "rate/"


@dataclass(frozen=True)
class InnerLoop:
    sgd: SGD
    loss_after_epochs: Sequence[int]

    def loss(
        self, learner: Learner, weights: Tensors, rows: TrainRows, generator: torch.Generator
    ) -> Tensor:
        """The mean over k of L(w after k epochs on S; Q), as a function of w."""
        trajectory = self.sgd.epochs(learner, weights, rows.support, generator)
        losses = [
            learner.loss(adapted, rows.query)
            for _, adapted in after_epochs(trajectory, self.loss_after_epochs)
        ]
        return torch.stack(losses).mean()

    def head_only_loss(
        self, learner: Learner, weights: Tensors, rows: TrainRows, generator: torch.Generator
    ) -> Tensor:
        """The same where only the classifier adapts, so that the encoder runs once."""
        latents = replace(rows, all=learner.encode(weights, rows.all))
        return self.loss(learner.classifier, weights, latents, generator)


def head_only_epochs(
    sgd: SGD, learner: Learner, weights: Tensors, examples: Examples, generator: torch.Generator
) -> Iterator[Tensors]:
    with torch.no_grad():
        latents = learner.encode(weights, examples)
    return sgd.epochs(learner.classifier, weights, latents, generator)
