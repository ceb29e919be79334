"""Methods in which only the encoder is averaged."""

from collections.abc import Iterator
from typing import TypeVar

import torch

from fedpersonal.clients.fedavg_ft import Averaging
from fedpersonal.config.rivals import (
    FedBABUSettings,
    FedPerSettings,
    FedRepSettings,
    SharedEncoderSettings,
)
from fedpersonal.core.examples import Examples, Randomness, TrainRows
from fedpersonal.core.learner import Tensors
from fedpersonal.core.maml import head_only_epochs
from fedpersonal.core.sgd import Outcome

S = TypeVar("S", bound=SharedEncoderSettings)


class _SharedEncoder(Averaging[S]):
    def train_encoder(self, weights: Tensors, rows: TrainRows, generator: Randomness) -> Outcome:
        learner = self.learner.training_only(self.learner.encoder.trainable)
        return self.train(learner, weights, rows.all, self.settings.local_epochs, generator)

    def personalize(
        self, weights: Tensors, examples: Examples, generator: Randomness
    ) -> Iterator[Tensors]:
        if self.settings.adapt == "all":
            return super().personalize(weights, examples, generator)
        return head_only_epochs(self.finetuning, self.learner, weights, examples, generator)


class FedPer(_SharedEncoder[FedPerSettings]):
    """Arivazhagan et al. 2019: the encoder trains together with the user's own classifier."""


class FedRep(_SharedEncoder[FedRepSettings]):
    """Collins et al. 2021: first the user's own classifier, then the encoder under it."""

    def update(self, weights: Tensors, rows: TrainRows, generator: Randomness) -> Outcome:
        learner, epochs = self.learner, self.settings.head_epochs
        with torch.no_grad():
            latents = learner.encode(weights, rows.all)
        weights, _ = self.train(learner.classifier, weights, latents, epochs, generator)
        return self.train_encoder(weights, rows, generator)


class FedBABU(_SharedEncoder[FedBABUSettings]):
    """Oh et al. 2022: the encoder trains under one random classifier, which stays as it is."""

    def update(self, weights: Tensors, rows: TrainRows, generator: Randomness) -> Outcome:
        return self.train_encoder(weights, rows, generator)
