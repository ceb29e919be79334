"""AFML against its objective, written out by hand, in float64."""

import pytest
import torch
from helpers import (
    SCHEMAS,
    Federation,
    assert_same,
    client_of,
    distance,
    network,
    user,
)
from methods.references import (
    KINDS,
    gradient_errors,
    setting,
    update,
)
from torch import nn

from fedpersonal.core.examples import Examples, TrainRows
from fedpersonal.core.tensors import descend, gradient
from fedpersonal.methods import Server
from fedpersonal.methods.afml import AFML, RHO, SCALE_BIAS

pytestmark = pytest.mark.usefixtures("made_up_flops")


def afml_tensors(learner, weights):
    method = AFML(initial_weight_scale=0.05, initial_latent_scale=0.2)
    return weights | method.init(weights, Server(learner.network.info, seed=0, rounds=1))


def encoder_shift(learner, weights, rows):
    """What a step of rate 1 takes from the weights that it moves."""
    client = client_of(learner, weights, rows)
    shifted = AFML(shift_rate=1).shifted(client, [rows.support, rows.query])
    return {n: w - shifted[n].detach() for n, w in weights.items() if not w.equal(shifted[n])}


def afml_by_hand(learner, weights, rows, alpha, beta, reduce):
    """J written out apart from the product, with the noise drawn in the same order."""
    generator, normal = torch.Generator().manual_seed(3), torch.distributions.Normal

    def draw(spread):
        return spread.loc + spread.scale * torch.randn(
            spread.loc.shape, generator=generator, dtype=torch.float64
        )

    def divergence(spread):
        return torch.distributions.kl_divergence(spread, normal(0.0, 1.0))

    names = [*learner.encoder.trainable, "scale/weight", SCALE_BIAS]
    spreads = {n: normal(weights[n], nn.functional.softplus(weights[RHO + n])) for n in names}
    theta = learner.working_copy(weights | {name: draw(spreads[name]) for name in names})
    mean = learner.encoder(theta, rows.all.inputs)
    latent = normal(
        mean, nn.functional.softplus(mean @ theta["scale/weight"].T + theta[SCALE_BIAS])
    )
    latents, head = TrainRows(Examples(draw(latent), rows.all.targets), 6), learner.head
    adapted = descend(
        theta, gradient(head.loss(theta, latents.support), theta, head.trainable), 0.1
    )
    return (
        head.loss(adapted, latents.query)
        + alpha * torch.stack([reduce(row) for row in divergence(latent)[6:]]).mean()
        + beta * reduce(torch.cat([divergence(spread).flatten() for spread in spreads.values()]))
    ).detach()


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_afml_matches_finite_differences_with_noise_and_shift_held_fixed(kind, reduction):
    learner, weights, rows = setting(kind)
    weights = afml_tensors(learner, weights)
    shift = encoder_shift(learner, weights, rows)
    settings = {"inner_rate": 0.1, "loss_after_epochs": 1, "kl_reduction": reduction}
    settings |= {"latent_kl_weight": 0.3, "weight_kl_weight": 0.2, "shift_rate": 0.05}

    def objective(moved):
        shifted = descend(moved, shift, 0.05)
        return afml_by_hand(learner, shifted, rows, 0.3, 0.2, getattr(torch, reduction))

    found = update(learner, weights, rows, name="afml", **settings).tensors
    assert found.keys() == weights.keys()
    assert max(gradient_errors(objective, weights, found)) < 1e-4


def test_afml_shifts_the_encoder_by_the_sum_of_both_gradients():
    learner, weights, rows = setting("mlp")
    for part in (rows.support, rows.query):
        nn.functional.cross_entropy(learner.network.module(part.inputs), part.targets).backward()
    expected = {
        f"encoder.{n}": w.grad for n, w in learner.network.module.encoder.named_parameters()
    }
    assert_same(encoder_shift(learner, weights, rows), expected, 1e-12)


@pytest.mark.parametrize("kind", KINDS)
def test_afml_without_its_terms_and_noise_is_head_only_fedmaml(kind):
    users = {f"t{seed}": user(seed, kind=kind) for seed in range(3)}
    federation = Federation(users, network(kind), schema=SCHEMAS[kind])
    shared = {"rounds": 2, "inner_rate": 0.2, "batch_size": 3, "loss_after_epochs": [1, 2]}
    off = {"latent_kl_weight": 0, "weight_kl_weight": 0, "shift_rate": 0, "noise": False}
    afml = federation.start("afml", **off, **shared)
    assert_same(afml, federation.start("fedmaml", adapt="head", **shared), 1e-9)
    assert distance(afml, federation.start("fedmaml", **shared)) > 1e-4
