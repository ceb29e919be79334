"""FedMAML against finite differences and closed forms, in float64."""

from functools import partial
from itertools import product

import pytest
import torch
from helpers import (
    Federation,
    assert_same,
    client_of,
    learner_of,
    matrix,
    network,
    user,
)
from methods.references import (
    KINDS,
    PLAIN_SERVER,
    gradient_errors,
    one_weight_federation,
    setting,
    update,
)
from torch import nn

from fedpersonal.core.examples import TrainRows
from fedpersonal.methods import Method
from fedpersonal.methods.fedmaml import LEARNED_RATE

pytestmark = pytest.mark.usefixtures("made_up_flops")


@pytest.mark.parametrize(
    ("kind", "variant"),
    matrix(
        product(KINDS, [{}, {"adapt": "head"}, {"learn_rates": True}]),
        lambda kind, variant: kind == "mlp" or not variant,
    ),
)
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
    assert max(gradient_errors(objective, weights, exact)) < 1e-5
    assert max(gradient_errors(objective, weights, first_order)) > 1e-2


def test_fedmaml_without_an_inner_rate_is_sgd_on_the_query_sets():
    federation, reference = Federation(), network()
    for name in ("t0", "t1", "t2", "t3"):
        query = federation.users[name].train.query
        (nn.functional.cross_entropy(reference(query.inputs), query.targets) / 4).backward()
    torch.optim.SGD(reference.parameters(), lr=0.3).step()
    trained = federation.start("fedmaml", inner_rate=0.0, **PLAIN_SERVER)
    assert_same(trained, dict(reference.state_dict()), 1e-12)


def test_fedmaml_on_one_weight():
    federation = one_weight_federation()
    federation.users["tb"] = federation.users["ta"]
    settings = {"inner_rate": 0.25, "loss_after_epochs": 1, **PLAIN_SERVER}
    # One step takes 1 to 2, where the gradient is -2. The step itself has the derivative 1/2.
    assert federation.start("fedmaml", **settings)["weight"].item() == 1 + 0.3
    assert federation.start("fedmaml", order="first-order", **settings)["weight"].item() == 1 + 0.6
    assert federation.start("fedmaml", **settings | {"clip_norm": 0.5})["weight"].item() == 1.15


@pytest.mark.parametrize("method", ["fedmaml", "proto-maml"])
@pytest.mark.parametrize("adapt", ["all", "head"])
def test_training_takes_the_same_inner_steps_as_personalizing(method, adapt):
    learner, rows = learner_of(network()), user(0).train
    method = Method.resolve({"name": method, "adapt": adapt, "loss_after_epochs": 1})
    client = partial(client_of, learner, learner.network.weights())
    adapted = next(method.personalize(client(TrainRows(rows.support, 1))))
    loss = method.client_update(client(rows)).loss
    torch.testing.assert_close(loss, learner.loss(adapted, rows.query))
