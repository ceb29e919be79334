"""The aggregators of a private round. The budget sets their fields, never a user."""

import math
from collections.abc import Sequence
from typing import Self

import torch

from fedpersonal.aggregator import Aggregator
from fedpersonal.core.seeding import derive_seed
from fedpersonal.core.tensors import Tensors, descend, summed
from fedpersonal.privacy.clipping import UNDER, Clip
from fedpersonal.privacy.dp_sgd import DPSGD, NORM
from fedpersonal.privacy.noise import Noise
from fedpersonal.privacy.settings import PrivacySettings
from fedpersonal.settings import Count, Natural, Positive, Share


class PrivateAggregator(Aggregator):
    """Without a `seed`, noise comes from the system's secure source."""

    noise_multiplier: Positive
    clip_norm: Positive
    adapts: bool = False
    seed: Natural | None = None

    def on_node(self, users: Sequence[str], simulated: bool) -> Self:
        """No two nodes draw the same noise, and a real one takes no seed from a server."""
        seed = derive_seed(self.seed, "node", *users) if simulated and self.seed else None
        return self.model_copy(update={"seed": seed})

    def zeros(self, origin: Tensors) -> Tensors:
        """In the form of what a node sends."""
        raise NotImplementedError


def check_aggregator(aggregator: Aggregator, privacy: PrivacySettings) -> None:
    if isinstance(aggregator, PrivateAggregator):
        raise ValueError(f"aggregator: set `privacy.epsilon`, which sizes `{aggregator.name}`")
    if privacy.epsilon and aggregator.name != "mean":
        raise ValueError("aggregator: the noise of `privacy` is sized for a plain sum; remove it")
    if privacy.secure_sums and type(aggregator).finish is not Aggregator.finish:
        raise ValueError(
            "aggregator: its `finish` needs each node's update, which `privacy.secure_sums` hides"
        )


class Gaussian(PrivateAggregator):
    """The Gaussian mechanism on whole updates. Every user has the weight 1.

    `per_user` gives a contribution of length at most 1, and `per_node` the sum of those. `finish`
    divides the noisy total by `users`, the expected number, since the real one is a secret.
    """

    users: Positive = 1.0
    # How far a neighbouring data set moves the sum: 1 without a user, 2 with another contribution.
    sensitivity: Positive = 1.0
    # The share of the noise's variance that each node adds. At 0 the server adds it all.
    node_variance: Share = 0.0
    # Whether the nodes' noise is left to a secure sum, which adds it in shares, after rounding.
    masked: bool = False

    @property
    def clip(self) -> Clip:
        return Clip(self.clip_norm, self.adapts)

    @property
    def deviation(self) -> float:
        return self.noise_multiplier * self.sensitivity

    def zeros(self, origin: Tensors) -> Tensors:
        like = origin | {UNDER: torch.zeros(())} if self.adapts else origin
        return {name: torch.zeros_like(tensor) for name, tensor in like.items()}

    def per_user(self, update: Tensors, origin: Tensors) -> Tensors:
        return self.clip.contribution({name: update[name] - origin[name] for name in origin})

    def per_node(self, mean: Tensors, weight: float, origin: Tensors) -> Tensors:
        total = {name: t * weight for name, t in mean.items()} if weight else self.zeros(origin)
        if self.masked or not self.node_variance:
            return total
        return Noise(self.seed).added(total, self.deviation * math.sqrt(self.node_variance))

    def finish(
        self, updates: Sequence[Tensors], weights: Sequence[float], origin: Tensors
    ) -> Tensors:
        """Where the norm adapts, the result has the mean of `UNDER` too."""
        total = summed([self.zeros(origin), *updates])
        if not self.node_variance:
            total = Noise(self.seed).added(total, self.deviation)
        under = {UNDER: total.pop(UNDER) / self.users} if self.adapts else {}
        return descend(origin, total, -self.clip.scale / self.users) | under


class RowGaussian(PrivateAggregator):
    """Each user takes `steps` of DP-SGD, so all that it sends is private, and is simply averaged.

    Its weight is a noisy count of its rows, and `NORM` is the clipping norm that it ended with.
    """

    sampling_rate: Share
    steps: Count

    def zeros(self, origin: Tensors) -> Tensors:
        return {n: torch.zeros_like(t) for n, t in origin.items()} | {NORM: torch.zeros(())}

    def dp_sgd(self, user: str) -> DPSGD:
        noise = Noise(self.seed and derive_seed(self.seed, "user", user))
        clip = Clip(self.clip_norm, self.adapts)
        return DPSGD(self.noise_multiplier, self.sampling_rate, self.steps, clip, noise)
