"""AFML's objective, reconstructed from Equation 6 of Chen and Li (2021).

    mu_c  = mu - gamma * stopgrad(grad L(mu; S) + grad L(mu; Q))
    theta = mu_c + softplus(rho) * noise                  one draw per user
    z(x)  = m(x; theta) + s(x; theta) * noise             one draw per example
    J     = L(classifier after SGD on z(S); z(Q))
            + alpha * KL(z(Q) || N(0, I)) + beta * KL(theta || N(0, I))

m is the network's own encoder. s is a dense layer on m, which AFML adds and counts in theta.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor
from torch.nn.functional import linear, softplus

from fedpersonal.learning.examples import Examples, TrainRows
from fedpersonal.learning.learner import Learner, Tensors, as_leaves, descend, gradient
from fedpersonal.learning.maml import InnerLoop

RHO = "rho/"
SCALE_WEIGHT, SCALE_BIAS = "scale/weight", "scale/bias"


def noise_parameters(
    encoder: Tensors, latent_width: int, weight_scale: float, latent_scale: float
) -> Tensors:
    """The tensors that AFML adds to a network, set to give these two scales at first."""
    like = next(iter(encoder.values()))
    scale_head = {
        SCALE_WEIGHT: like.new_zeros(latent_width, latent_width),
        SCALE_BIAS: like.new_full((latent_width,), _inverse_softplus(latent_scale)),
    }
    return scale_head | {
        RHO + name: torch.full_like(mean, _inverse_softplus(weight_scale))
        for name, mean in (encoder | scale_head).items()
    }


def encoder_shift(learner: Learner, weights: Tensors, sets: Iterable[Examples]) -> Tensors:
    """The sum over the sets of the loss's gradient for the encoder, without noise."""
    names = learner.encoder.trainable
    constants = {name: tensor.detach() for name, tensor in weights.items()}
    leaves = as_leaves(constants, names)
    loss = torch.stack([learner.loss(leaves, examples) for examples in sets]).sum()
    return gradient(loss, leaves, names)


@dataclass(frozen=True)
class AFMLObjective:
    inner: InnerLoop
    latent_kl_weight: float
    weight_kl_weight: float
    kl_reduction: Literal["mean", "sum"]
    noise: bool

    def __call__(
        self, learner: Learner, shifted: Tensors, rows: TrainRows, generator: torch.Generator
    ) -> tuple[Tensor, Tensor]:
        """J and its first term, for weights whose encoder means are already mu_c."""
        names = (*learner.encoder.trainable, SCALE_WEIGHT, SCALE_BIAS)
        sigma = {name: softplus(shifted[RHO + name]) for name in names}
        theta = shifted | {
            name: self._draw(shifted[name], sigma[name], generator) for name in names
        }

        mean = learner.encoder(theta, rows.all.inputs)
        scale = softplus(linear(mean, theta[SCALE_WEIGHT], theta[SCALE_BIAS]))
        latents = Examples(self._draw(mean, scale, generator), rows.all.targets)
        fit = self.inner.loss(learner.classifier, theta, replace(rows, all=latents), generator)

        latent_kl = _kl_to_standard_normal(mean, scale)[rows.support_size :].flatten(1)
        weight_kl = torch.cat(
            [_kl_to_standard_normal(shifted[name], sigma[name]).flatten() for name in names]
        )
        reduce = torch.mean if self.kl_reduction == "mean" else torch.sum
        penalty = self.latent_kl_weight * reduce(
            latent_kl, dim=1
        ).mean() + self.weight_kl_weight * reduce(weight_kl)
        return fit + penalty, fit.detach()

    def _draw(self, mean: Tensor, scale: Tensor, generator: torch.Generator) -> Tensor:
        if not self.noise:
            return mean
        # Drawn on the CPU, so that a seed means the same noise on every device.
        noise = torch.randn(mean.shape, generator=generator, dtype=mean.dtype)
        return mean + scale * noise.to(mean.device)


def shift_encoder(
    learner: Learner, weights: Tensors, sets: Iterable[Examples], rate: float
) -> Tensors:
    return descend(weights, encoder_shift(learner, weights, sets), rate) if rate else weights


def _kl_to_standard_normal(mean: Tensor, scale: Tensor) -> Tensor:
    return (mean.square() + scale.square() - 1) / 2 - scale.log()


def _inverse_softplus(value: float) -> float:
    return value + math.log(-math.expm1(-value))
