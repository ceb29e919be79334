"""`mixed` against statsmodels and closed forms, and what its shared terms can learn."""

import numpy as np
import pytest
import torch
from methods.summing import Summing, classes, normal, quantity, users_of
from statsmodels.regression.mixed_linear_model import MixedLM, MixedLMParams

from fedpersonal.schema import InputColumn

USERS, ROWS = 120, 10


@pytest.fixture(scope="module")
def linear():
    """Users differ in their intercept, and in their slope on the second input."""
    inputs, own = normal(USERS, ROWS, 2) * 0.7 + 0.5, normal(USERS, 1, 2, seed=1)
    centred = inputs[..., 1] - inputs[..., 1].mean()
    targets = 1 + inputs @ torch.tensor([0.8, -0.5]) + 0.5 * normal(USERS, ROWS, seed=2)
    targets += 0.9 * own[..., 0] + 0.6 * own[..., 1] * centred
    federation = Summing(quantity(2), users_of(inputs, targets))
    return federation.fit("mixed", splines=0, interactions=0, slopes=1), inputs, centred, targets


def test_a_linear_model_is_that_of_statsmodels(linear):
    federation, inputs, centred, targets = linear
    ones, groups = np.ones((USERS * ROWS, 1)), np.arange(USERS).repeat(ROWS)
    fixed, own = (np.hstack([ones, each.reshape(len(ones), -1)]) for each in (inputs, centred))
    independent = MixedLMParams.from_components(np.ones(3), np.eye(2))
    wanted = MixedLM(targets.flatten().numpy(), fixed, groups, own).fit(
        reml=False, free=independent
    )

    shared, mean = federation.model_of(), float(inputs[..., 1].mean())
    at_zero, *at_one = shared(torch.tensor([[0.0, 0], [1, 0], [0, 1]])).flatten().tolist()
    assert [at_zero, *np.subtract(at_one, at_zero)] == pytest.approx(wanted.fe_params, abs=0.01)
    assert shared.noise.item() == pytest.approx(wanted.scale, 0.01)
    probes = torch.tensor([[0, mean], [0, mean + 1]])
    variances = (
        (shared.deviation(probes) ** 2 - shared.noise).flatten().diff(prepend=torch.zeros(1))
    )
    assert variances.tolist() == pytest.approx(np.diag(wanted.cov_re), 0.05)
    for at, user in list(enumerate(federation.users))[::10]:
        effects = federation.model_of(user)(probes) - shared(probes)
        found = effects.flatten().diff(prepend=torch.zeros(1)).tolist()
        assert found == pytest.approx(wanted.random_effects[at].tolist(), abs=0.02)


def test_a_users_effects_and_deviation_have_their_closed_form(linear):
    federation, inputs, _, targets = linear
    shared, model = federation.model_of(), federation.model_of("t007")
    own, new = (shared.personal_terms(shared.terms(inputs[at])) for at in (7, 8))
    covariance = (own.T @ own / shared.noise + shared.covariance.inverse()).inverse()
    effects = covariance @ own.T @ (targets[7, :, None] - shared(inputs[7])) / shared.noise
    deviation = (shared.noise + (new @ covariance @ new.T).diag()).sqrt()[:, None]
    torch.testing.assert_close(
        [model(inputs[8]), model.deviation(inputs[8])],
        [shared(inputs[8]) + new @ effects, deviation],
        rtol=1e-3,
        atol=1e-3,
    )


@pytest.mark.parametrize(
    ("setting", "truth"),
    [("splines", lambda x: (2 * x[..., 0]).cos()), ("interactions", lambda x: x[..., :2].prod(-1))],
)
def test_a_curve_and_an_interaction_are_learned(setting, truth):
    inputs = normal(10, 90, 4).clamp(-2, 2)
    users = users_of(inputs, truth(inputs) + 0.2 * normal(10, 90, seed=1), held_out=15)
    assert Summing(quantity(4), users).fit("mixed").score() < 0.08
    assert Summing(quantity(4), users).fit("mixed", steps=6, **{setting: 0}).score() > 0.3


def test_no_interaction_is_found_in_noise():
    inputs = normal(10, 60, 8)
    users = users_of(inputs, inputs[..., 0] + normal(10, 60, seed=1))
    assert len(Summing(quantity(8), users).fit("mixed").model_of().products) <= 1


def test_thousands_of_ids_get_weights_that_are_shrunk():
    ids, chance = 3000, torch.Generator().manual_seed(0)
    items = torch.randint(1, ids + 1, (30, 600), generator=chance)
    targets = normal(ids + 1, seed=1)[items] + normal(30, 1, seed=2) + normal(30, 600, seed=3)
    schema = quantity(1, columns=[InputColumn("item", "ids", 1, ids + 1)])
    found = Summing(schema, users_of(items[..., None].float(), targets, 50)).fit("mixed")
    # An id has five rows. The best error is then 1.2; their plain mean has 1.26, and no weight 2.
    assert 1.1 < found.score() < 1.26
    assert found.model_of().noise.item() == pytest.approx(1, abs=0.1)


def test_the_few_telling_words_of_a_text_are_found():
    words = normal(10, 100, 200).topk(12).indices + 1
    labels = (words <= 10).any(-1).long()
    schema = classes(16, columns=[InputColumn("said", "text", 16, 2**10)])
    users = users_of(torch.nn.functional.pad(words.float(), (0, 4)), labels, 10)
    assert Summing(schema, users).fit("mixed").score() > 0.93


def test_the_order_of_classes_helps_users_with_few_rows():
    inputs = normal(80, 20, 2)
    hidden = inputs[..., 0] + 1.5 * normal(80, 1, seed=1) + 0.7 * normal(80, 20, seed=2)
    users = users_of(inputs, torch.bucketize(hidden, torch.linspace(-2.5, 2.5, 6)), held_out=6)
    ordered, unordered = (
        Summing(classes(2, 7, ordered=own), users).fit("mixed", metrics=["log-loss"]).score()
        for own in (True, False)
    )
    assert ordered < unordered - 0.05 and unordered < np.log(7) - 0.3
