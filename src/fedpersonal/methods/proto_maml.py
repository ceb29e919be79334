"""Proto-MAML (Triantafillou et al. 2020): MAML whose last layer starts from class prototypes."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, TypeVar

import torch
from torch import Tensor
from torch.nn.functional import normalize, one_hot

from fedpersonal.core.examples import Examples, send
from fedpersonal.core.learner import Learner, at_targets
from fedpersonal.core.tensors import Tensors
from fedpersonal.errors import BadInputError
from fedpersonal.methods.fedmaml import FedMAML
from fedpersonal.schema import Task
from fedpersonal.settings import NonNegative, Positive

# The bias of a class without a prototype.
NO_PROTOTYPE = -30.0

T = TypeVar("T")


class ProtoMAML(FedMAML):
    """FedMAML, whose last layer starts from the mean features of each of the user's classes."""

    stacks: ClassVar[bool] = True
    tuned: ClassVar[tuple[str, ...]] = ("inner_rate", "server_rate", "sharpness")

    adapt: Literal["all", "head"] = "head"
    inner_rate: NonNegative = 0.05
    sharpness: Positive = 0.03
    """The first logits are -sharpness times the squared distances to the prototypes."""

    def inner_start(self, part: Learner, weights: Tensors, support: Examples) -> Tensors:
        last = LastLayer.on(part, weights, support)
        layer = last.per_user(part, self._prototype_layer)
        # New nodes of the graph, or the first inner step would also go back through the prototypes.
        apart = {name: weights[name].view_as(weights[name]) for name in part.trainable}
        # The zeros keep the layer differentiable under a frozen encoder.
        return weights | apart | {name: own + 0 * weights[name] for name, own in layer.items()}

    def _prototype_layer(self, last: "LastLayer") -> Tensors:
        counts = last.labels.sum(0)
        means = last.labels.T @ last.features / counts.clamp(min=1)[:, None]
        bias = torch.where(counts > 0, -self.sharpness * means.square().sum(1), NO_PROTOTYPE)
        if len(last.names) == 1:  # prototypes of one length need no bias
            means = normalize(means, dim=1) * means.norm(dim=1).sum() / (counts > 0).sum()
        return dict(zip(last.names, (2 * self.sharpness * means, bias), strict=False))


@dataclass(frozen=True)
class LastLayer:
    """The names of its weight and any trained bias, and each target's input, output and label.

    The labels are one-hot, and all zeros for a stack's padding.
    """

    names: tuple[str, ...]
    features: Tensor
    logits: Tensor
    labels: Tensor

    @classmethod
    def on(cls, learner: Learner, weights: Tensors, rows: Examples) -> "LastLayer":
        if learner.task is Task.REGRESSION:
            raise BadInputError("prototypes are of classes, and regression has none")
        network = learner.network
        prefix, *both = learner.last_layer(weights, rows)
        own = set(network.trainable) - set(network.aliases.values())
        names = tuple(name for name in (f"{prefix}weight", f"{prefix}bias") if name in own)
        if f"{prefix}weight" not in own:
            raise BadInputError("prototypes need a last layer with a weight of its own to train")
        axis, real = learner.row_axis, send(rows.real, rows.targets.device)
        features, logits = (at_targets(part, rows.targets).flatten(axis, -2) for part in both)
        labels = one_hot(rows.targets.reshape(*real.shape, -1), logits.shape[-1])
        labels = (labels * real[..., None, None]).flatten(axis, -2).to(logits)
        return cls(names, features, logits, labels)

    def per_user(self, learner: Learner, function: Callable[..., T], *more: Any) -> T:
        """`function` of each user's own LastLayer, and of its own part of `more`."""

        def of_one(features: Tensor, logits: Tensor, labels: Tensor, *own: Any) -> T:
            return function(LastLayer(self.names, features, logits, labels), *own)

        return learner.per_user(of_one)(self.features, self.logits, self.labels, *more)
