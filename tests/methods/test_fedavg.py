"""FedAvg and Reptile against closed forms."""

import math

import pytest
from methods.references import (
    one_weight_federation,
)

pytestmark = pytest.mark.usefixtures("made_up_flops")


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
