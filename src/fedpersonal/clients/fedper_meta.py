"""FedPer-Meta's client: several of Per-FedAvg's meta-steps, and back come the weights."""

from collections.abc import Iterator

import torch

from fedpersonal.clients.method import ClientMethod
from fedpersonal.config.methods import FedPerMetaSettings
from fedpersonal.core.examples import Examples, Randomness, TrainRows
from fedpersonal.core.learner import Tensors, as_leaves, descend
from fedpersonal.core.per_fedavg import PerFedAvg
from fedpersonal.core.sgd import SGD, Outcome


class FedPerMeta(ClientMethod[FedPerMetaSettings]):
    @property
    def _inner(self) -> SGD:
        return SGD(self.settings.inner_rate, self.settings.batch_size)

    def update(self, weights: Tensors, rows: TrainRows, generator: Randomness) -> Outcome:
        settings, losses = self.settings, []
        rule = PerFedAvg(self._inner, settings.order, settings.probe_distance or 0)
        for _ in range(settings.local_steps):
            slope, loss = rule.meta_gradient(self.learner, weights, rows, generator)
            slope = self.learner.clipped(slope, settings.clip_norm)
            moved = descend(weights, slope, settings.outer_rate)
            weights = as_leaves(moved, slope)
            losses.append(loss)
        return Outcome(weights, torch.stack(losses).mean(0))

    def personalize(
        self, weights: Tensors, examples: Examples, generator: Randomness
    ) -> Iterator[Tensors]:
        return self._inner.epochs(self.learner, weights, examples, generator)

    def rows_per_pass(self, rows: TrainRows) -> tuple[int, int]:
        (support, query), size = super().rows_per_pass(rows), self.settings.batch_size
        return min(support, size), min(query, size)
