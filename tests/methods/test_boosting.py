"""`boosting`: a split by hand, what its trees learn, and when they stop."""

import pytest
import torch
from methods.summing import Summing, classes, normal, quantity, users_of

from fedpersonal.methods.boosting import trees

BOOSTING_STEP = "sum of step"


def test_the_first_tree_has_the_best_split_and_its_sides_means(monkeypatch):
    for name in ("PENALTY", "SHRINKAGE"):
        monkeypatch.setattr(trees, name, 1e-6)
    monkeypatch.setattr(trees, "INPUT_SHARE", 1)
    # All users have the same rows, so their own effects stay at 0.
    inputs = torch.cartesian_prod(torch.arange(4.0), torch.arange(6.0)) / 2
    targets = 0.4 * inputs[:, 0] + (inputs[:, 1] > 0.7) + 0.2 * normal(24)
    federation = Summing(quantity(2), users_of(inputs.expand(3, -1, -1), targets.expand(3, -1)))
    model = federation.fit("boosting", steps=3, trees=1, depth=1, rate=1).model_of()

    sides = [column > cut for column in inputs.T for cut in column.unique()[:-1]]
    means = [targets[side].mean().where(side, targets[~side].mean()) for side in sides]
    best = min(means, key=lambda own: (own - targets).square().sum())
    assert len(model.values) == 1
    torch.testing.assert_close(model(inputs)[:, 0], best, rtol=0, atol=1e-4)


@pytest.mark.parametrize("count", [2, 3])
def test_trees_learn_a_rule_of_two_inputs(count):
    inputs = normal(8, 120, 3)
    labels = ((inputs[..., 0] > 0.5).long() + (inputs[..., 1] > -0.5)) % count
    found = Summing(classes(3, count), users_of(inputs, labels, 15)).fit("boosting", steps=20)
    assert found.score() > 0.92


def test_a_user_gets_an_intercept_of_its_own():
    inputs, own = normal(20, 40, 2), normal(20, 1, seed=1)
    targets = inputs[..., 0].sign() + own + 0.3 * normal(20, 40, seed=2)
    found = Summing(quantity(2), users_of(inputs, targets, 8)).fit("boosting", steps=24)
    effects = torch.cat([found.model_of(user).effects for user in found.users])
    assert found.score() < 0.2 and (effects - effects.mean() - own.T + own.mean()).abs().max() < 0.3


def test_on_noise_it_stops_early_and_keeps_few_trees():
    users = users_of(normal(10, 60, 5), normal(10, 60, seed=1), held_out=15)
    found = Summing(quantity(5), users, nodes=1).fit("boosting", steps=100, trees=2)
    assert len(found.exchanges(BOOSTING_STEP)) < 40 and len(found.model_of().values) < 20
    assert found.model_of()(normal(200, 5, seed=2)).std() < 0.25
