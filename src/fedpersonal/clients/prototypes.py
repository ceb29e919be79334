"""Methods whose last layer starts from the user's class prototypes."""

from collections.abc import Iterator

import torch

from fedpersonal.clients.fedmaml import FedMAML
from fedpersonal.clients.method import ClientMethod
from fedpersonal.config.rivals import ProtoMAMLSettings, ProtoPriorSettings
from fedpersonal.core.examples import Examples, Randomness, TrainRows
from fedpersonal.core.jitter import jittered
from fedpersonal.core.learner import Learner, Tensors, as_leaves, gradient
from fedpersonal.core.prototypes import PRIOR, PriorHead, Seen, head_names, prototype_head
from fedpersonal.core.sgd import SGD, Outcome


class ProtoMAML(FedMAML[ProtoMAMLSettings]):
    def start(self, part: Learner, weights: Tensors, support: Examples) -> Tensors:
        # New nodes of the graph, or the first inner step would also go back through the prototypes.
        apart = {name: weights[name].view_as(weights[name]) for name in part.trainable}
        return weights | apart | prototype_head(part, weights, support, self.settings.sharpness)


class ProtoPrior(ClientMethod[ProtoPriorSettings]):
    def update(self, weights: Tensors, rows: TrainRows, generator: Randomness) -> Outcome:
        settings, learner, weights = self.settings, self.learner, as_leaves(weights, [PRIOR])
        assert isinstance(generator, torch.Generator)
        rows = rows.with_inputs(
            jittered(rows.all.inputs, settings.jitter, settings.mirror, generator)
        )
        query_loss, shared_loss = PriorHead(learner, weights).losses(rows, settings.episodes)
        total = query_loss + settings.shared_weight * shared_loss
        slope = gradient(total, weights, [*learner.trainable, PRIOR])
        return Outcome(learner.clipped(slope, settings.clip_norm), query_loss.detach())

    def personalize(
        self, weights: Tensors, examples: Examples, generator: Randomness
    ) -> Iterator[Tensors]:
        learner, names = self.learner, head_names(self.learner)
        with torch.no_grad():
            seen = Seen.by(learner, weights, examples)
            head = dict(zip(names, PriorHead(learner, weights)(seen, seen.labels), strict=True))
        sgd = SGD(self.settings.inner_rate, self.settings.batch_size)
        return sgd.epochs(
            learner.training_only(names), as_leaves(weights | head, names), examples, generator
        )
