"""FedPer, FedRep and FedBABU against plain torch."""

import pytest
import torch
from helpers import (
    Federation,
    assert_same,
    distance,
    split_network,
    user,
)
from methods.references import (
    ONE_STEP,
    stepped,
)
from torch import nn


@pytest.mark.parametrize(
    ("method", "keys", "parts"),
    [("fedper", {}, [""]), ("fedrep", {"head_epochs": 2}, ["classifier"] * 2 + ["encoder"])],
)
def test_each_user_keeps_its_own_classifier_and_the_encoders_are_averaged(method, keys, parts):
    users = {"t0": user(0), "t1": user(1), "unseen": user(2)}
    federation = Federation(users, split_network(), nodes=1)
    trained = federation.start(method, 3, **ONE_STEP, **keys)
    own = dict.fromkeys(["t0", "t1"], federation.initial)
    for _ in range(3):
        for name in own:
            for part in parts:
                own[name] = stepped(own[name], users[name].train.all, 0.3, part)
        mean = {k: (own["t0"][k] + own["t1"][k]) / 2 for k in trained if k.startswith("encoder")}
        own = {name: weights | mean for name, weights in own.items()}
    for name, expected in (own | {"unseen": federation.initial | mean}).items():
        assert_same(federation.exported(trained, name, 0, 99), expected, 1e-12)


def test_fedbabu_trains_the_encoder_under_one_fixed_classifier():
    federation = Federation({"t0": user(0)}, split_network())
    expected = stepped(federation.initial, user(0).train.all, 0.3, "encoder")
    assert_same(federation.start("fedbabu", **ONE_STEP), expected, 1e-12)

    model = split_network()
    nn.init.zeros_(model.classifier.weight)
    first, later = (Federation({"t0": user(0)}, model).start("fedbabu", n) for n in (1, 3))
    head = first["classifier.weight"]
    assert torch.allclose(head @ head.T, torch.eye(3).double())
    assert torch.equal(head, later["classifier.weight"]) and distance(first, later) > 0
