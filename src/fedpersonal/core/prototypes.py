"""Last layers that are set from the mean features of a user's classes. One user at a time."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, linear, normalize, one_hot

from fedpersonal.core.examples import Examples, TrainRows
from fedpersonal.core.last_layer import features_and_outputs, last_layer
from fedpersonal.core.learner import Learner, Tensors, at_targets
from fedpersonal.errors import BadInputError
from fedpersonal.schema import Task

# The bias of a class without a prototype.
NO_PROTOTYPE = -30.0

# Logarithms of: the prototypes' sharpness; the trust in the shared layer where a user's labels
# agree with it, and where they do not; and the handicap of a class that the user has not shown.
PRIOR = "prior"
FIRST_PRIOR = 8.0, 1.0, 0.5, 8.0
# Rows of one class are not independent evidence of which shared class it is.
EVIDENCE = 0.3


@dataclass(frozen=True)
class Seen:
    """A row for each target: the last layer's features and logits, and the label, one-hot."""

    features: Tensor
    logits: Tensor
    labels: Tensor

    @classmethod
    def by(cls, learner: Learner, weights: Tensors, rows: Examples) -> "Seen":
        if learner.task is Task.REGRESSION:
            raise BadInputError("prototypes are of classes, and regression has none")
        both = features_and_outputs(learner.module, lambda: learner(weights, rows.inputs))
        features, logits = (at_targets(part, rows.targets).flatten(0, -2) for part in both)
        return cls(features, logits, one_hot(rows.targets.flatten(), logits.shape[1]).to(logits))


def head_names(learner: Learner) -> tuple[str, str]:
    prefix = learner.prefix + last_layer(learner.module)[0]
    return f"{prefix}weight", f"{prefix}bias"


def prototype_head(learner: Learner, weights: Tensors, rows: Examples, sharpness: float) -> Tensors:
    """Proto-MAML (Triantafillou et al. 2020): as logits, -sharpness * |f - prototype|^2."""
    seen = Seen.by(learner, weights, rows)
    counts = seen.labels.sum(0)
    means = seen.labels.T @ seen.features / counts.clamp(min=1)[:, None]
    bias = torch.where(counts > 0, -sharpness * means.square().sum(1), NO_PROTOTYPE)
    return dict(zip(head_names(learner), (2 * sharpness * means, bias), strict=True))


@dataclass(frozen=True)
class PriorHead:
    """Prototypes, plus what the shared last layer (S, b) knows of the same classes:

        W_k = sharpness * c_k / |c_k| / sqrt(width) + sum_j a_kj S_j        and b_k likewise
        a_kj = g * trust * [j = k] + (1 - g) * trust' * p(shared class j | the rows of class k)

    g is the probability that the user's labels are the shared ones.
    """

    learner: Learner
    weights: Tensors

    def __call__(self, seen: Seen, labels: Tensor) -> tuple[Tensor, Tensor]:
        """From the rows that have a label in `labels`."""
        sharpness, trust, other_trust, handicap = self.weights[PRIOR].exp()
        shared, bias = (self.weights[name] for name in head_names(self.learner))
        shown, rows = labels.any(0), labels.sum(1, keepdim=True)
        agreement = _log_odds(seen.logits, labels).detach().sigmoid()
        # Against the user's mean row, so that a class that is always likely explains nothing.
        centered = seen.logits - (rows * seen.logits).sum(0) / rows.sum()
        matches = (EVIDENCE * labels.T @ centered).softmax(1) * shown[:, None]
        mixing = (1 - agreement) * other_trust * matches + (agreement * trust).expand(
            len(bias)
        ).diag()
        prototypes = normalize(labels.T @ seen.features, dim=1) / shared.shape[1] ** 0.5
        return sharpness * prototypes + mixing @ shared, mixing @ bias - handicap * ~shown

    def losses(self, rows: TrainRows, episodes: int) -> tuple[Tensor, Tensor]:
        """The query loss of the head, and the shared layer's own where the labels agree with it.

        The network runs once. Each episode then takes the next block of rows as its support set.
        """
        seen, count = Seen.by(self.learner, self.weights, rows.all), len(rows.all)
        row = torch.arange(count, device=seen.labels.device).repeat_interleave(
            len(seen.labels) // count
        )
        total = seen.logits.new_zeros(())
        for episode in range(episodes):
            support = ((row - episode * rows.support_size) % count < rows.support_size)[:, None]
            logits = linear(seen.features, *self(seen, seen.labels * support))
            total = (
                total
                + cross_entropy(logits, seen.labels * ~support, reduction="sum") / (~support).sum()
            )
        log_odds = _log_odds(seen.logits, seen.labels) / len(seen.labels)
        agreement = (log_odds.detach() * len(seen.labels) * rows.support_size / count).sigmoid()
        return total / episodes, -agreement * log_odds


def _log_odds(logits: Tensor, labels: Tensor) -> Tensor:
    """Of the shared layer against guessing, among the user's classes alone.

    Relabelled users all use the first few labels, so which labels occur is no evidence.
    """
    shown = labels.any(0)
    among_shown = logits.masked_fill(~shown, -1e4).log_softmax(1)
    return (among_shown * labels).sum() + labels.sum() * shown.sum().to(logits).log()
