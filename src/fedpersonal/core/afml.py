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
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor
from torch.nn.functional import linear, softplus

from fedpersonal.core.examples import Examples, Randomness, TrainRows, noise_like
from fedpersonal.core.learner import Learner, Tensors, as_leaves, descend, gradient
from fedpersonal.core.maml import InnerLoop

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
        self, learner: Learner, shifted: Tensors, rows: TrainRows, generator: Randomness
    ) -> tuple[Tensor, Tensor]:
        """J and its first term, for weights whose encoder means are already mu_c."""
        names = (*learner.encoder.trainable, SCALE_WEIGHT, SCALE_BIAS)
        sigma = {name: softplus(shifted[RHO + name]) for name in names}
        theta = dict(shifted)
        for name in names if self.noise else ():
            theta[name] = shifted[name] + sigma[name] * noise_like(sigma[name], generator)

        mean = learner.encoder(theta, rows.all.inputs)
        scale = softplus(learner.per_user(linear)(mean, theta[SCALE_WEIGHT], theta[SCALE_BIAS]))
        noise = rows.all.with_inputs(mean).noise(generator) if self.noise else 0
        latents = rows.with_inputs(mean + scale * noise)
        fit = self.inner.loss(learner.classifier, theta, latents, generator)

        reduce = torch.mean if self.kl_reduction == "mean" else torch.sum
        by_value = _kl_to_standard_normal(mean, scale).flatten(learner.row_axis + 1)
        by_row = rows.with_inputs(reduce(by_value, dim=-1)).query
        by_weight = torch.cat(
            [
                _kl_to_standard_normal(shifted[name], sigma[name]).reshape(*fit.shape, -1)
                for name in names
            ],
            dim=-1,
        )
        latent_kl, weight_kl = by_row.mean(by_row.inputs), reduce(by_weight, dim=-1)
        penalty = self.latent_kl_weight * latent_kl + self.weight_kl_weight * weight_kl
        return fit + penalty, fit.detach()


def shift_encoder(
    learner: Learner, weights: Tensors, sets: Iterable[Examples], rate: float
) -> Tensors:
    return descend(weights, encoder_shift(learner, weights, sets), rate) if rate else weights


def _kl_to_standard_normal(mean: Tensor, scale: Tensor) -> Tensor:
    return (mean.square() + scale.square() - 1) / 2 - scale.log()


def _inverse_softplus(value: float) -> float:
    return value + math.log(-math.expm1(-value))
