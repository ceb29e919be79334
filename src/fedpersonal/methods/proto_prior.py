"""Our own recipe: a last layer from the user's prototypes, with the shared layer as a prior.

With c_k the mean features of the user's class k, and (S, b) the shared last layer:

    W_k  = sharpness * c_k / |c_k| / sqrt(width) + sum_j a_kj S_j        and the bias likewise
    a_kj = g * trust * [j = k] + (1 - g) * trust' * p(shared class j | the rows of class k)

g is the probability that the user's labels are the shared ones.
"""

from collections.abc import Iterator
from typing import Annotated, ClassVar

import torch
from pydantic import Field
from torch import Tensor
from torch.nn.functional import cross_entropy, linear, normalize

from fedpersonal.core.augmentation import jittered
from fedpersonal.core.examples import send
from fedpersonal.core.sgd import SGD
from fedpersonal.core.tensors import Tensors, as_leaves, gradient
from fedpersonal.methods.base import Client, ClientUpdate, Server
from fedpersonal.methods.fedmaml import MetaGradient
from fedpersonal.methods.proto_maml import LastLayer
from fedpersonal.settings import Natural, NonNegative, Positive

# Logarithms of: the prototypes' sharpness; the trust in the shared layer where a user's labels
# agree with it, and where they do not; and the handicap of a class that the user has not shown.
PRIOR = "prior"
FIRST_PRIOR = 8.0, 1.0, 0.5, 8.0
# Rows of one class are not independent evidence of which shared class it is.
EVIDENCE = 0.3


class ProtoPrior(MetaGradient):
    """A last layer from the user's prototypes, plus what the shared one knows of those classes."""

    stacks: ClassVar[bool] = True

    inner_rate: NonNegative = 0.003
    """The learning rate on the last layer in personalizing."""
    server_rate: Positive = 1e-2
    server_decay: bool = True
    episodes: Annotated[int, Field(ge=1, le=100)] = 5
    """How many support sets a sampled user takes from its rows."""
    shared_weight: NonNegative = 1.0
    """The weight of the shared last layer's own loss."""
    jitter: Natural = 0
    """In training, each image is moved by up to so many pixels."""
    mirror: bool = False
    """Whether training mirrors half of the images."""

    def init(self, weights: Tensors, server: Server) -> Tensors:
        return {PRIOR: weights[server.network.trainable[0]].new_tensor(FIRST_PRIOR).log()}

    def client_update(self, client: Client) -> ClientUpdate:
        learner, weights, rows = client.learner, as_leaves(client.weights, [PRIOR]), client.rows.all
        if self.jitter or self.mirror:
            rows = rows.augmented(self._jittered, client.generator)
        last = LastLayer.on(learner, weights, rows)
        real, support = (
            send(each.real, rows.targets.device) for each in (rows, client.rows.support)
        )
        total, query_loss = last.per_user(learner, self._losses, weights, real, support.sum(-1))
        gradients = gradient(total, weights, [*learner.trainable, PRIOR])
        return ClientUpdate(learner.clipped(gradients, self.clip_norm), query_loss.detach())

    def personalize(self, client: Client) -> Iterator[Tensors]:
        def first_layer(last: LastLayer, own: Tensors) -> Tensors:
            return dict(zip(last.names, prior_layer(own, last, last.labels), strict=True))

        rows, weights = client.rows.all, client.weights
        with torch.no_grad():
            last = LastLayer.on(client.learner, weights, rows)
            layer = last.per_user(client.learner, first_layer, weights)
        sgd, learner = SGD(self.inner_rate, self.batch_size), client.learner.training_only(layer)
        return sgd.epochs(learner, as_leaves(weights | layer, layer), rows, client.generator)

    def _jittered(self, images: Tensor, generator: torch.Generator) -> Tensor:
        return jittered(images, self.jitter, self.mirror, generator)

    def _losses(
        self, last: LastLayer, weights: Tensors, real: Tensor, size: Tensor
    ) -> tuple[Tensor, Tensor]:
        """One user's whole loss and query loss. Each episode's support is the next `size` rows."""
        count, targets = real.sum(), last.labels.sum()
        row = torch.arange(len(last.labels), device=real.device) // (len(last.labels) // len(real))
        query_loss = last.logits.new_zeros(())
        for episode in range(self.episodes):
            support = ((row - episode * size) % count < size)[:, None]
            logits = linear(last.features, *prior_layer(weights, last, last.labels * support))
            query = last.labels * ~support
            query_loss = query_loss + cross_entropy(logits, query, reduction="sum") / query.sum()
        query_loss = query_loss / self.episodes

        # The shared layer itself learns only from users whose labels agree with it.
        log_odds = _log_odds(last.logits, last.labels) / targets
        agreement = (log_odds.detach() * targets * size / count).sigmoid()
        return query_loss + self.shared_weight * (-agreement * log_odds), query_loss


def prior_layer(weights: Tensors, last: LastLayer, labels: Tensor) -> list[Tensor]:
    """W and any bias, from the rows that have a label in `labels`."""
    sharpness, trust, other_trust, handicap = weights[PRIOR].exp()
    shared, *biases = (weights[name] for name in last.names)
    shown, rows = labels.any(0), labels.sum(1, keepdim=True)
    agreement = _log_odds(last.logits, labels).detach().sigmoid()
    # Against the user's mean row, so that a class that is always likely explains nothing.
    centered = last.logits - (rows * last.logits).sum(0) / rows.sum()
    matches = (EVIDENCE * labels.T @ centered).softmax(1) * shown[:, None]
    same = (agreement * trust).expand(len(shared)).diag()
    mixing = (1 - agreement) * other_trust * matches + same
    prototypes = normalize(labels.T @ last.features, dim=1) / shared.shape[1] ** 0.5
    weight = sharpness * prototypes + mixing @ shared
    return [weight, *(mixing @ bias - handicap * ~shown for bias in biases)]


def _log_odds(logits: Tensor, labels: Tensor) -> Tensor:
    """Of the shared layer against guessing, among the user's classes alone.

    Relabelled users all use the first few labels, so which labels occur is no evidence.
    """
    shown = labels.any(0)
    among_shown = logits.masked_fill(~shown, -1e4).log_softmax(1)
    return (among_shown * labels).sum() + labels.sum() * shown.sum().to(logits).log()
