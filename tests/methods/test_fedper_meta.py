"""Per-FedAvg against finite differences and FedMAML, in float64."""

import pytest
from helpers import (
    Federation,
    assert_same,
    client_of,
    distance,
)
from methods.references import (
    KINDS,
    PLAIN_SERVER,
    gradient_errors,
    setting,
)

from fedpersonal.core.tensors import descend, norm
from fedpersonal.methods.fedper_meta import FedPerMeta

pytestmark = pytest.mark.usefixtures("made_up_flops")


@pytest.mark.parametrize("kind", KINDS)
def test_per_fedavg_is_exact_and_hessian_free_approaches_it(kind):
    learner, weights, rows = setting(kind)

    def meta_gradient(at, order, probe_distance=None):
        method = FedPerMeta(
            inner_rate=0.05, batch_size=100, order=order, probe_distance=probe_distance
        )
        client = client_of(learner, at, rows)
        return method.meta_gradient(client, client.weights)

    exact, _ = meta_gradient(weights, "exact")

    def error(*how):
        return float(norm(descend(meta_gradient(weights, *how)[0], exact, 1.0)))

    errors = gradient_errors(lambda moved: meta_gradient(moved, "first-order")[1], weights, exact)
    assert max(errors) < 1e-5
    assert error("first-order") > 1e-3
    assert error("hessian-free", 1e-1) > error("hessian-free", 1e-3) > error("hessian-free", 1e-5)
    assert error("hessian-free", 1e-5) < 1e-6


def test_one_exact_per_fedavg_step_is_a_fedmaml_round_with_server_sgd():
    federation = Federation()
    per_fedavg = federation.start(
        "fedper-meta", order="exact", local_steps=1, inner_rate=0.1, outer_rate=0.3, clip_norm=None
    )
    maml = federation.start("fedmaml", inner_rate=0.1, loss_after_epochs=1, **PLAIN_SERVER)
    assert_same(per_fedavg, maml, 1e-12)
    assert distance(maml, federation.initial) > 1e-3
