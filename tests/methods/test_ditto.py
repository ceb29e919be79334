"""Ditto against plain torch."""

import pytest
from helpers import (
    Federation,
    assert_same,
    split_network,
    user,
)
from methods.references import (
    ONE_STEP,
    stepped,
)

pytestmark = pytest.mark.usefixtures("made_up_flops")


def test_ditto_is_fedavg_and_a_personal_model_that_is_pulled_to_it():
    federation, rows = Federation({"t0": user(0)}, split_network()), user(0).train.all
    trained = federation.start("ditto", 3, **ONE_STEP, finetune_rate=0.2, pull=0.7)
    shared = own = federation.initial
    for _ in range(3):
        shared, own = stepped(shared, rows, 0.3), stepped(own, rows, 0.2, pull=(0.7, shared))
    assert_same(trained, shared, 1e-12)
    assert_same(federation.exported(trained, "t0", 0, 99), own, 1e-12)
    further = stepped(own, rows, 0.2, pull=(0.7, shared))
    assert_same(federation.exported(trained, "t0", 1, 99), further, 1e-12)
