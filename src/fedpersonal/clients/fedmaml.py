"""FedMAML's client: adapt on the support set, and send the query loss's gradient."""

from collections.abc import Iterator
from typing import TypeVar

import torch

from fedpersonal.clients.method import ClientMethod
from fedpersonal.config.methods import MAMLSettings
from fedpersonal.core.examples import Examples, Randomness, TrainRows
from fedpersonal.core.learner import Learner, Tensors, as_leaves, gradient, under_prefix
from fedpersonal.core.maml import LEARNED_RATE, InnerLoop
from fedpersonal.core.sgd import SGD, Order, Outcome

S = TypeVar("S", bound=MAMLSettings)


class FedMAML(ClientMethod[S]):
    def update(self, weights: Tensors, rows: TrainRows, generator: Randomness) -> Outcome:
        rates = [name for name in weights if name.startswith(LEARNED_RATE)]
        weights = as_leaves(weights, rates)
        inner = InnerLoop(self._sgd(weights, self.settings.order), self.settings.loss_after_epochs)
        part, inputs = self._adapting(weights, rows.all)
        rows = rows.with_inputs(inputs)
        loss = inner.loss(part, self.start(part, weights, rows.support), rows, generator)
        slope = gradient(loss, weights, [*self.learner.trainable, *rates])
        return Outcome(self.learner.clipped(slope, self.settings.clip_norm), loss.detach())

    def personalize(
        self, weights: Tensors, examples: Examples, generator: Randomness
    ) -> Iterator[Tensors]:
        with torch.no_grad():
            part, inputs = self._adapting(weights, examples)
            examples = examples.with_inputs(inputs)
            start = self.start(part, weights, examples)
        sgd = self._sgd(weights, "plain")
        return sgd.epochs(part, as_leaves(start, part.trainable), examples, generator)

    def start(self, part: Learner, weights: Tensors, support: Examples) -> Tensors:
        """Where the inner steps begin."""
        return weights

    def _adapting(self, weights: Tensors, rows: Examples) -> tuple[Learner, torch.Tensor]:
        """The part that adapts, and its inputs. Under a classifier, the encoder runs once."""
        if self.settings.adapt == "all":
            return self.learner, rows.inputs
        return self.learner.classifier, self.learner.encoder(weights, rows.inputs)

    def _sgd(self, weights: Tensors, order: Order) -> SGD:
        learned = under_prefix(LEARNED_RATE, weights)
        return SGD(learned or self.settings.inner_rate, self.settings.batch_size, order)
