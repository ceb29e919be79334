"""The methods against finite differences, closed forms and each other, in float64."""

import math

import pytest
import torch
from helpers import SCHEMAS, Federation, assert_same, distance, examples, network, user
from torch import nn

from fedpersonal.config.registry import METHODS, parse_method
from fedpersonal.core.afml import RHO, SCALE_BIAS, encoder_shift, noise_parameters
from fedpersonal.core.examples import Examples, TrainRows
from fedpersonal.core.learner import Learner, descend, gradient, norm
from fedpersonal.core.maml import LEARNED_RATE
from fedpersonal.core.per_fedavg import PerFedAvg
from fedpersonal.core.sgd import SGD
from fedpersonal.datasets.users import User
from fedpersonal.schema import Schema, Task

KINDS = list(SCHEMAS)


def setting(kind):
    learner = Learner(network(kind), SCHEMAS[kind].task)
    return learner, dict(learner.module.state_dict()), TrainRows(examples(11, kind=kind), 6)


def update(learner, weights, rows, **settings):
    method = parse_method({"clip_norm": None} | settings)
    client = METHODS[method.name].load("clients")(method, learner, 1)
    return client.update(learner.working_copy(weights), rows, torch.Generator().manual_seed(3))


def afml_tensors(learner, weights):
    encoder = {name: weights[name] for name in learner.encoder.trainable}
    return weights | noise_parameters(encoder, 5, weight_scale=0.05, latent_scale=0.2)


def slope_errors(objective, weights, slope, step=1e-6):
    """For each tensor, the slope along a random direction against a central difference."""
    generator, errors = torch.Generator().manual_seed(0), []
    for name, part in slope.items():
        direction = {name: torch.randn(part.shape, generator=generator, dtype=part.dtype)}
        ahead, behind = (objective(descend(weights, direction, rate)) for rate in (-step, step))
        numeric = float(ahead - behind) / (2 * step)
        errors.append(abs(float((part * direction[name]).sum()) - numeric) / (abs(numeric) + 1e-2))
    return errors


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("variant", [{}, {"adapt": "head"}, {"learn_rates": True}])
def test_exact_maml_matches_finite_differences_and_first_order_does_not(kind, variant):
    learner, weights, rows = setting(kind)
    if variant.get("learn_rates"):
        weights |= {LEARNED_RATE + name: torch.full_like(w, 0.05) for name, w in weights.items()}
    settings = {"name": "fedmaml", "inner_rate": 0.05, "batch_size": 4, **variant}
    settings["loss_after_epochs"] = [1, 2]

    def objective(moved):
        return update(learner, moved, rows, **settings, order="first-order").loss

    exact = update(learner, weights, rows, **settings).tensors
    first_order = update(learner, weights, rows, **settings, order="first-order").tensors
    assert exact.keys() == weights.keys()
    assert max(slope_errors(objective, weights, exact)) < 1e-5
    assert max(slope_errors(objective, weights, first_order)) > 1e-2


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
    latents, head = TrainRows(Examples(draw(latent), rows.all.targets), 6), learner.classifier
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
    shift = encoder_shift(learner, weights, [rows.support, rows.query])
    settings = {"inner_rate": 0.1, "loss_after_epochs": 1, "kl_reduction": reduction}
    settings |= {"latent_kl_weight": 0.3, "weight_kl_weight": 0.2, "shift_rate": 0.05}

    def objective(moved):
        shifted = descend(moved, shift, 0.05)
        return afml_by_hand(learner, shifted, rows, 0.3, 0.2, getattr(torch, reduction))

    slope = update(learner, weights, rows, name="afml", **settings).tensors
    assert slope.keys() == weights.keys()
    assert max(slope_errors(objective, weights, slope)) < 1e-4


def test_afml_shifts_the_encoder_by_the_sum_of_both_gradients():
    learner, weights, rows = setting("mlp")
    for part in (rows.support, rows.query):
        nn.functional.cross_entropy(learner.module(part.inputs), part.targets).backward()
    expected = {f"encoder.{n}": w.grad for n, w in learner.module.encoder.named_parameters()}
    assert_same(encoder_shift(learner, weights, [rows.support, rows.query]), expected, 1e-12)


@pytest.mark.parametrize("kind", KINDS)
def test_per_fedavg_is_exact_and_hessian_free_approaches_it(kind):
    learner, weights, rows = setting(kind)
    inner = SGD(0.05, batch_size=100)

    def meta_gradient(at, order, probe_distance=0.0):
        rule = PerFedAvg(inner, order, probe_distance)
        return rule.meta_gradient(learner, learner.working_copy(at), rows, torch.Generator())

    exact = meta_gradient(weights, "exact").tensors

    def error(*how):
        return float(norm(descend(meta_gradient(weights, *how).tensors, exact, 1.0)))

    errors = slope_errors(lambda moved: meta_gradient(moved, "first-order").loss, weights, exact)
    assert max(errors) < 1e-5
    assert error("first-order") > 1e-3
    assert error("hessian-free", 1e-1) > error("hessian-free", 1e-3) > error("hessian-free", 1e-5)
    assert error("hessian-free", 1e-5) < 1e-6


PLAIN_SERVER = {"server_optimizer": "sgd", "server_rate": 0.3, "clip_norm": None}


def test_one_exact_per_fedavg_step_is_a_fedmaml_round_with_server_sgd():
    federation = Federation()
    per_fedavg = federation.start(
        "fedper-meta", order="exact", local_steps=1, inner_rate=0.1, outer_rate=0.3, clip_norm=None
    )
    maml = federation.start("fedmaml", inner_rate=0.1, loss_after_epochs=1, **PLAIN_SERVER)
    assert_same(per_fedavg, maml, 1e-12)
    assert distance(maml, federation.initial) > 1e-3


def test_fedmaml_without_an_inner_rate_is_sgd_on_the_query_sets():
    federation, reference = Federation(), network()
    for name in ("t0", "t1", "t2", "t3"):
        query = federation.users[name].train.query
        (nn.functional.cross_entropy(reference(query.inputs), query.targets) / 4).backward()
    torch.optim.SGD(reference.parameters(), lr=0.3).step()
    trained = federation.start("fedmaml", inner_rate=0.0, **PLAIN_SERVER)
    assert_same(trained, dict(reference.state_dict()), 1e-12)


@pytest.mark.parametrize("kind", KINDS)
def test_afml_without_its_terms_and_noise_is_head_only_fedmaml(kind):
    users = {f"t{seed}": user(seed, kind=kind) for seed in range(3)}
    federation = Federation(users, network(kind), schema=SCHEMAS[kind])
    shared = {"rounds": 2, "inner_rate": 0.2, "batch_size": 3, "loss_after_epochs": [1, 2]}
    off = {"latent_kl_weight": 0, "weight_kl_weight": 0, "shift_rate": 0, "noise": False}
    afml = federation.start("afml", **off, **shared)
    assert_same(afml, federation.start("fedmaml", adapt="head", **shared), 1e-9)
    assert distance(afml, federation.start("fedmaml", **shared)) > 1e-4


def one_weight_federation():
    """Predicts w, which starts at 1, under squared error: a step of rate r moves 2r of the way."""

    def wanting(target, rows):
        same = Examples(torch.ones(rows, 1).double(), torch.full((rows,), target).double())
        return User(TrainRows(same, rows // 2), same)

    model = nn.Linear(1, 1, bias=False).double()
    nn.init.ones_(model.weight)
    users = {"ta": wanting(3.0, 2), "tb": wanting(-1.0, 6), "v": wanting(5.0, 2)}
    return Federation(users, model, schema=Schema(Task.REGRESSION, (1,), 1))


def test_fedavg_weights_users_by_examples_and_fine_tunes():
    federation = one_weight_federation()
    settings = {"local_rate": 0.25, "local_epochs": 2, "finetune_rate": 0.25}
    # Two half-way steps reach 2.5 and -0.5, and (2 * 2.5 + 6 * -0.5) / 8 is 0.25.
    assert federation.start("fedavg-ft", **settings)["weight"].item() == pytest.approx(0.25)
    assert federation.result.evaluate_metrics_clientapp[1] == {
        "mse_after_1": pytest.approx((4.75 / 2) ** 2),
        "mse_after_5": pytest.approx((4.75 / 32) ** 2),
    }
    assert federation.start("fedavg-ft", server_rate=0.5, **settings)[
        "weight"
    ].item() == pytest.approx(0.625)


def test_reptile_rounds_count_users_alike_and_step_with_adam():
    federation = one_weight_federation()
    settings = {"local_rate": 0.25, "local_epochs": 2, "reptile_rate": 0.01}
    # After FedAvg's 0.25, the unweighted mean lies above and the weighted one below.
    trained = federation.start("fedavg-ft", rounds=2, reptile_after=1, **settings)
    assert math.isclose(trained["weight"].item(), 0.25 + 0.01, rel_tol=1e-6)


def test_fedmaml_on_one_weight():
    federation = one_weight_federation()
    federation.users["tb"] = federation.users["ta"]
    settings = {"inner_rate": 0.25, "loss_after_epochs": 1, **PLAIN_SERVER}
    # One step takes 1 to 2, where the slope is -2. The step itself has the slope 1/2.
    assert federation.start("fedmaml", **settings)["weight"].item() == 1 + 0.3
    assert federation.start("fedmaml", order="first-order", **settings)["weight"].item() == 1 + 0.6
    assert federation.start("fedmaml", **settings | {"clip_norm": 0.5})["weight"].item() == 1.15
