"""The FLOPs that a round reports, against counts by hand and of the real update."""

import pytest
import torch
from helpers import SCHEMAS, VARIANTS, Federation, client_of, learner_of, matrix, network, user
from torch import nn

from fedpersonal.core.flops import count_flops

USUAL = ("fedavg-ft", "vgg"), ("afml", "mlp"), ("proto-prior", "lstm")


def flops_of(method, kind="mlp", model=None, **settings):
    users = {"t0": user(0, kind=kind)}
    federation = Federation(users, model or network(kind), schema=SCHEMAS[kind])
    federation.start(method, **settings)
    return federation, federation.result.train_metrics_clientapp[1]["flops"]


def test_flops_match_a_hand_count():
    # One dense layer of 4 x 3: each product costs 2 * 4 * 3 a row. Support 5 rows, query 7.
    def count(method, **settings):
        return flops_of(method, model=nn.Linear(4, 3).double(), **settings)[1] / 24

    forward_and_back = 2
    assert count("fedavg-ft", local_epochs=3) == 3 * 12 * forward_and_back
    assert count("fedmaml", loss_after_epochs=1, order="first-order") == 12 * forward_and_back
    # Going back through the inner step takes both of its products again.
    assert count("fedmaml", loss_after_epochs=1) == (12 + 5) * forward_and_back
    assert count("fedper-meta", local_steps=1) == (5 + 7 + 2 * 5) * forward_and_back


def test_an_lstm_does_not_count_as_zero_flops():
    model = network("lstm", torch.float32)
    users = {"t0": user(0, kind="lstm")}
    federation = Federation(users, model, schema=SCHEMAS["lstm"])
    federation.start("fedavg-ft", local_epochs=1)
    gates = 4 * 7
    products = 5 * 5 + gates * (5 + 7) + gates * (7 + 7) + 7 * 7 + 7 * 6
    # Forward, and back to both operands, but for the constant first state of each layer.
    per_window = 2 * (3 * 5 * products - 2 * gates * 7)
    assert federation.result.train_metrics_clientapp[1]["flops"] == 12 * per_window


@pytest.mark.parametrize(
    ("method", "variant", "kind"),
    matrix(
        [(*each, kind) for each in VARIANTS for kind in SCHEMAS],
        lambda method, variant, kind: (method, kind) in USUAL and not variant,
    ),
    ids=str,
)
def test_flops_equal_a_count_of_the_real_update(method, variant, kind):
    federation, flops = flops_of(method, kind, batch_size=4, **variant)
    weights = federation.strategy.shared_tensors(federation.initial)
    rows = federation.users["t0"].train
    client = client_of(learner_of(federation.model, kind), weights, rows, kind)
    assert client.learner.network.info.head  # found here, so that the search is not counted
    assert flops == count_flops(lambda: federation.strategy.method.client_update(client))
