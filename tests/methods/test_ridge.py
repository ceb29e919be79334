"""`ridge` against scikit-learn, and the penalty that it chooses."""

from unittest.mock import patch

import pytest
import torch
from methods.summing import Summing, classes, normal, quantity, users_of
from sklearn.linear_model import LogisticRegression, Ridge

from fedpersonal.methods import ridge


def fitted(schema, inputs, targets):
    """One user's model, with the prior precisions and the noise that it ended on."""
    with patch.object(ridge, "posterior", wraps=ridge.posterior) as solving:
        federation = Summing(schema, users_of(inputs[None], targets[None]), 1).fit("ridge")
    precision, noise = solving.call_args.args[4:6]
    return federation.model_of("t000"), precision.flatten(), noise.item()


@pytest.mark.parametrize("width", [4, 50])
def test_a_quantity_gets_scikit_learns_ridge_regression(width):
    inputs = normal(30, width) + 1
    targets = inputs[:, 0] - inputs[:, 1] + 0.5 * normal(30, seed=1)
    model, precision, noise = fitted(quantity(width), inputs, targets)
    wanted = Ridge(noise * precision[1].item()).fit(inputs.double(), targets.double())
    assert model.weights.flatten().tolist() == pytest.approx(wanted.coef_, abs=1e-3)
    # Its intercept has a weak prior too.
    assert model.intercept.item() == pytest.approx(wanted.intercept_, abs=0.02)


@pytest.mark.parametrize("count", [2, 3])
def test_classes_get_scikit_learns_logistic_regression(count):
    inputs = normal(60, 4) + 1
    labels = (inputs[:, :count] + normal(60, count, seed=1)).argmax(1)
    model, precision, _ = fitted(classes(4, count), inputs, labels)
    terms = torch.cat([torch.ones(60, 1), inputs - inputs.mean(0)], 1) / precision.sqrt()
    wanted = LogisticRegression(fit_intercept=False).fit(terms, labels).predict_proba(terms)
    assert model(inputs).softmax(1).numpy() == pytest.approx(wanted, abs=0.01)


def test_noise_gets_a_far_higher_penalty_than_signal():
    inputs, noise = normal(80, 10), normal(80, seed=1)
    of_noise, of_signal = (
        fitted(quantity(10), inputs, targets)[1:] for targets in (noise, inputs.mean(1) + noise / 5)
    )
    assert of_noise[0][1] * of_noise[1] > 10 * of_signal[0][1] * of_signal[1]
