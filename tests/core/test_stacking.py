"""When users are stacked, and with whom."""

import pytest
from helpers import Federation, learner_of, network, split_network
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from fedpersonal.core.stacking import MAX_ROWS, Stacking


class OwnDropout(nn.Module):
    def forward(self, features):
        return nn.functional.dropout(features)


@pytest.mark.parametrize(
    ("model", "kind", "rule"),
    [
        (network(), "mlp", "stacked: 3 to"),
        (network("vgg"), "vgg", "one by one: the network has a Conv2d"),
        (network("lstm"), "lstm", "one by one: the network has a"),
        (split_network(nn.Dropout()), "mlp", "stacked: 3 to"),
        (split_network(nn.Dropout(inplace=True)), "mlp", "one by one: the network has a Dropout"),
        (split_network(nn.BatchNorm1d(5)), "mlp", "one by one: the network has a BatchNorm1d"),
        (split_network(OwnDropout()), "mlp", "one by one: torch.vmap cannot run"),
        (nn.Linear(4, 10**5).double(), "mlp", "one by one: the network has 500,000 weights"),
    ],
)
def test_the_rule_says_why(model, kind, rule):
    assert Stacking.choose(learner_of(model, kind), "cpu").rule.startswith(rule)


@given(sizes=st.lists(st.integers(0, 40) | st.integers(3000, 9000), max_size=40))
def test_groups_hold_everyone_once_and_keep_to_their_limits(sizes):
    groups = Stacking(6, "").groups(sizes)
    assert sorted(at for group in groups for at in group) == list(range(len(sizes)))
    for own in ([sizes[at] for at in group] for group in groups if len(group) > 1):
        assert 3 <= len(own) <= 6
        assert 0 < max(own) <= min(2 * min(own), MAX_ROWS / len(own))


@pytest.mark.parametrize(
    ("device", "always", "method", "stacks"),
    [
        ("cuda", False, "afml", True),
        ("cuda", False, "ditto", False),
        ("cuda", True, "ditto", True),
        ("cpu", False, "ditto", True),
    ],
)
def test_a_gpu_stacks_untried_methods_only_if_told_to(device, always, method, stacks):
    federation = Federation(nodes=1)
    federation.stacking = Stacking.choose(learner_of(federation.model), device, always)
    federation.start(method)
    metrics = federation.result.train_metrics_clientapp[1]
    assert metrics["stacked"] == metrics["users"] * stacks
