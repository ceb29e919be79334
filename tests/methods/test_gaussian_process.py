"""`gp` against scikit-learn, against leaving rows out one by one, and what its kernel learns."""

import math

import pytest
import torch
from methods.summing import Summing, classes, normal, quantity, users_of
from sklearn.kernel_ridge import KernelRidge

from fedpersonal.core.examples import Examples
from fedpersonal.methods import gaussian_process
from fedpersonal.methods.mixed.effects import batches
from fedpersonal.models.gaussian_process import SMOOTHING, KernelModel


def predicted(inputs, targets, asked, scales, noise):
    def kernel(first, second):
        return (-(torch.cdist(first * scales, second * scales) ** 2 + SMOOTHING).sqrt()).exp()

    ridge = KernelRidge(float(noise) + gaussian_process.MIN_NOISE, kernel="precomputed")
    return ridge.fit(kernel(inputs, inputs), targets).predict(kernel(asked, inputs))


def test_a_users_model_is_kernel_ridge_regression_on_its_last_rows():
    inputs, asked = normal(2, 30, 3), normal(5, 3, seed=1)
    targets = 4 + inputs[..., 0].sin()
    found = Summing(quantity(3), users_of(inputs, targets)).fit("gp", steps=2, rows=20)
    shared, mean = found.shared, targets.mean()
    wanted = predicted(
        inputs[1, 10:], targets[1, 10:] - mean, asked, shared["scales"], shared["noise"]
    )
    assert (found.model_of("t001")(asked)[:, 0] - mean).tolist() == pytest.approx(wanted, abs=1e-3)


def test_the_loss_is_that_of_leaving_each_row_out_whatever_the_padding():
    users = [Examples(normal(size, 2, seed=size), normal(size, 1, seed=1)) for size in (6, 9)]
    logs = {
        "scales": torch.tensor([-1.0, 0.5]),
        "noise": torch.tensor([-2.0]),
        "mean": torch.zeros(1),
    }
    wanted = 0
    for rows in users:
        for at in range(len(rows)):
            others, own = rows[torch.arange(len(rows)) != at], rows[at : at + 1]
            settings = logs["scales"].exp(), logs["noise"].exp()
            guess = predicted(others.inputs, others.targets, own.inputs, *settings)
            wanted += (guess.item() - own.targets.item()) ** 2
    (batch,) = batches(users)
    assert gaussian_process._left_out_loss(quantity(2), batch, logs) == pytest.approx(wanted, 1e-3)


def test_users_with_rules_of_their_own_learn_together_which_input_matters():
    inputs = normal(12, 60, 8)
    labels = ((3 * inputs[..., 0] + 6 * normal(12, 1, seed=1)).sin() > 0).long()
    learned, unlearned = (
        Summing(classes(8), users_of(inputs, labels, 10)).fit("gp", **settings)
        for settings in ({}, {"steps": 1, "rate": 1e-6})
    )
    assert learned.shared["scales"][0] > 10 * learned.shared["scales"][1:].max()
    assert learned.score() > 0.85 > 0.65 > unlearned.score()


def test_a_row_far_from_the_origin_is_at_no_distance_from_itself():
    keys = 100 + normal(1, 40)
    tensors = {"keys": keys, "scales": torch.ones(40), "weights": torch.ones(1, 1)}
    model = KernelModel(quantity(40)).holding(tensors | {"mean": torch.zeros(1)})
    assert float(model(keys)) == pytest.approx(math.exp(-math.sqrt(SMOOTHING)), abs=1e-6)
