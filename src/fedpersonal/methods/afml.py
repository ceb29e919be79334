"""AFML (Chen and Li 2021), reconstructed from the paper's Equation 6.

The server learns a Gaussian over the encoder's weights, with means mu and scales softplus(rho),
and a head that users adapt on the encoder's noisy output: the latent features z. A user's train
rows are cut into a support set S to adapt on, and a query set Q to score on. With the network's
loss L, a sampled user computes

    mu'   = mu - gamma * stopgrad(grad L(mu; S) + grad L(mu; Q))
    theta = mu' + softplus(rho) * noise                   one draw for each user
    z(x)  = m(x; theta) + s(x; theta) * noise             one draw for each row
    J     = the loss on z(Q) of the head after SGD on z(S)
            + alpha * KL(z(Q) || N(0, I)) + beta * KL(N(mu', softplus(rho)^2) || N(0, I))

and sends the gradient of J. m is the network's own encoder. s is a dense layer on m, which AFML
adds and counts in theta.

The rest is FedMAML's, in `MAMLBase`: the server's step, the settings `inner_rate`, `batch_size` and
`clip_norm`, and `query_loss`, which averages J's first term over several numbers of epochs.
"""

import math
from collections.abc import Iterable, Iterator
from typing import ClassVar, Literal

import torch
from torch import Tensor
from torch.nn.functional import linear, softplus

from fedpersonal.core.examples import Examples, noise_like
from fedpersonal.core.sgd import SGD
from fedpersonal.core.tensors import Tensors, as_leaves, descend, gradient
from fedpersonal.methods.base import Client, ClientUpdate, Server
from fedpersonal.methods.fedmaml import MAMLBase
from fedpersonal.settings import NonNegative, Positive

# The names of the tensors that AFML shares beside the network's.
RHO = "rho/"
SCALE_WEIGHT, SCALE_BIAS = "scale/weight", "scale/bias"


class AFML(MAMLBase):
    """Learns a distribution over encoders, and a head that adapts on their noisy output."""

    needs_head: ClassVar[bool] = True  # it runs the encoder and the head apart
    needs_extras: ClassVar[bool] = False  # personalizing draws no noise
    # Several users may train at once, as a stack. Every tensor then has a first axis for users,
    # and a loss has one value for each.
    stacks: ClassVar[bool] = True

    latent_kl_weight: NonNegative = 0.05
    """The paper's alpha, the weight of the features' KL term."""
    weight_kl_weight: NonNegative = 0.01
    """The paper's beta, the weight of the encoder's KL term."""
    shift_rate: NonNegative = 1e-4
    """The paper's gamma, the size of each user's one step on the encoder."""
    kl_reduction: Literal["mean", "sum"] = "mean"
    """How a KL term's elements are combined."""
    noise: bool = True
    """Whether training draws noise for the weights and the features."""
    initial_weight_scale: Positive = 1e-3
    """The first standard deviation of the noise on the encoder's weights."""
    initial_latent_scale: Positive = 0.05
    """The first standard deviation of the noise on the features."""

    def init(self, weights: Tensors, server: Server) -> Tensors:
        """What is shared beside the network's weights: the layer s, and rho."""
        network, width = server.network, server.network.latent_width or 0
        like = weights[network.trainable[0]]
        scale_layer = {
            SCALE_WEIGHT: like.new_zeros(width, width),
            SCALE_BIAS: like.new_full((width,), _inverse_softplus(self.initial_latent_scale)),
        }
        encoder = {name: weights[name] for name in network.trainable if name not in network.head}
        return scale_layer | {
            RHO + name: torch.full_like(mean, _inverse_softplus(self.initial_weight_scale))
            for name, mean in (encoder | scale_layer).items()
        }

    def client_update(self, client: Client) -> ClientUpdate:
        names = [name for name in client.weights if name not in client.learner.network.buffers]
        shifted = self.shifted(client, [client.rows.support, client.rows.query])
        # The shift is a constant, so mu' can be detached: the gradient at it is that for mu.
        shifted = as_leaves(shifted, names)
        total, query_loss = self.objective(client, shifted)
        gradients = gradient(total, shifted, names)
        return ClientUpdate(client.learner.clipped(gradients, self.clip_norm), query_loss)

    def personalize(self, client: Client) -> Iterator[Tensors]:
        """Shifts the encoder once, on all train rows, and yields after each epoch of the head."""
        rows, sgd = client.rows.all, SGD(self.inner_rate, self.batch_size)
        return sgd.head_epochs(client.learner, self.shifted(client, [rows]), rows, client.generator)

    def shifted(self, client: Client, sets: Iterable[Examples]) -> Tensors:
        """mu': the weights after one step of the encoder on the sum of the sets' losses."""
        if not self.shift_rate:
            return client.weights
        learner, names = client.learner, client.learner.encoder.trainable
        leaves = as_leaves({name: w.detach() for name, w in client.weights.items()}, names)
        loss = torch.stack([learner.loss(leaves, examples) for examples in sets]).sum()
        return descend(client.weights, gradient(loss, leaves, names), self.shift_rate)

    def objective(self, client: Client, shifted: Tensors) -> tuple[Tensor, Tensor]:
        """J and its first term, the query loss."""
        learner, rows, generator = client.learner, client.rows, client.generator
        names = (*learner.encoder.trainable, SCALE_WEIGHT, SCALE_BIAS)
        sigma = {name: softplus(shifted[RHO + name]) for name in names}
        theta = dict(shifted)
        if self.noise:
            theta |= {n: shifted[n] + sigma[n] * noise_like(sigma[n], generator) for n in names}

        # `learner` runs the network, or a part, on given weights. `per_user` maps over a stack.
        mean = learner.encode(theta, rows.all).inputs
        scale = softplus(learner.per_user(linear)(mean, theta[SCALE_WEIGHT], theta[SCALE_BIAS]))
        noise = rows.all.with_inputs(mean).noise(generator) if self.noise else 0
        z = rows.with_inputs(mean + scale * noise)
        inner = SGD(self.inner_rate, self.batch_size, order="exact")  # with second derivatives
        loss = self.query_loss(inner, learner.head, theta, z, generator)

        # Each KL term is reduced from the last axis, which leaves a stack's users apart.
        reduce = torch.mean if self.kl_reduction == "mean" else torch.sum
        by_feature = _kl_to_standard_normal(mean, scale).flatten(learner.row_axis + 1)
        # As the rows' inputs, their KL terms can be cut to Q, and averaged without any padding.
        query = rows.with_inputs(reduce(by_feature, dim=-1)).query
        latent_kl = query.mean(query.inputs)
        by_weight = [
            _kl_to_standard_normal(shifted[name], sigma[name]).reshape(*loss.shape, -1)
            for name in names
        ]
        weight_kl = reduce(torch.cat(by_weight, dim=-1), dim=-1)
        penalty = self.latent_kl_weight * latent_kl + self.weight_kl_weight * weight_kl
        return loss + penalty, loss.detach()


def _kl_to_standard_normal(mean: Tensor, scale: Tensor) -> Tensor:
    return (mean.square() + scale.square() - 1) / 2 - scale.log()


def _inverse_softplus(value: float) -> float:
    return value + math.log(-math.expm1(-value))
