"""The accountant against reference values and closed forms, and the division of a budget."""

import math

import pytest
from scipy.optimize import brentq
from scipy.stats import norm

from fedpersonal.errors import BadInputError
from fedpersonal.privacy.accountant import Mechanism, calibrate, epsilon_of
from fedpersonal.privacy.budget import Budget, PrivacyRecord
from fedpersonal.privacy.settings import PrivacySettings


def budget_of(simulated=False, **keys):
    settings = PrivacySettings.parse({"epsilon": 4} | keys)
    return Budget(settings, PrivacyRecord.of(settings), simulated=simulated)


def exact_epsilon(noise, delta):
    """Of one Gaussian sum, by Balle and Wang 2018."""
    mu = 1 / noise

    def excess(e):
        return norm.cdf(mu / 2 - e / mu) - math.exp(e) * norm.cdf(-mu / 2 - e / mu) - delta

    return brentq(excess, 0, 200)


@pytest.mark.parametrize(
    ("rate", "noise", "steps", "reference"),
    [(0.01, 1, 1000, 1.828), (0.1, 1.5, 200, 5.054), (1, 5, 50, 6.573)],
)
def test_epsilons_are_those_of_googles_accountant(rate, noise, steps, reference):
    assert reference <= epsilon_of([Mechanism(noise, rate, steps)], 1e-5) <= 1.01 * reference


@pytest.mark.parametrize(("epsilon", "delta"), [(0.01, 1e-5), (1, 1e-10), (8, 1e-2), (100, 1e-5)])
def test_calibration_spends_nearly_all_and_never_more(epsilon, delta):
    spent = exact_epsilon(calibrate(epsilon, delta, 1, 7) / math.sqrt(7), delta)
    assert 0.95 * epsilon <= spent <= epsilon


def test_unlike_releases_together_stay_within_the_budget():
    budget = budget_of()
    budget.plan("selection", 0.1, delta_share=0.5)
    budget.part("a", 0.6).plan("rounds", 1, 0.2, 10)
    budget.part("b", 0.3).plan("sums", 1, steps=3)
    record = budget.record
    assert [release.what for release in record.releases] == ["selection", "a: rounds", "b: sums"]
    again = epsilon_of([each.mechanism for each in record.releases], 1e-5 - 2.5e-6)
    assert 3.8 < again == record.epsilon <= 4
    with pytest.raises(BadInputError, match="no room for `more`"):
        budget.plan("more", 0.01)


def test_sampling_hides_nothing_from_the_server_that_drew_it():
    budget = budget_of()
    release = budget.plan("rounds", 1, 0.2, 10, noised_by="nodes")
    unsampled = exact_epsilon(release.noise_multiplier / math.sqrt(10), 1e-5)
    assert budget.record.epsilon_against_server == pytest.approx(unsampled, rel=0.01)
    assert unsampled > 3 * budget.record.epsilon


@pytest.mark.parametrize("simulated", [False, True])
def test_a_step_is_spent_once_unless_a_seed_repeats_it(simulated):
    budget = budget_of(simulated)
    release = budget.plan("sums", steps=2)
    assert budget.plan("sums", steps=2) is release
    assert [budget.spend(release, step) for step in (1, 1, 2)] == [True, simulated, True]
    with pytest.raises(BadInputError, match="2 steps, and no more"):
        budget.spend(release, 3)


def test_only_a_simulation_has_seeds_and_no_two_parts_share_one():
    assert budget_of().seed(0) is budget_of(True, seeded=False).seed(0) is None
    assert len({budget_of(True).part(name, 0.5).seed(0, "noise", 1) for name in "ab"}) == 2


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"epsilon": 0}, "epsilon: must be greater"),
        ({"unit": "row"}, "`unit` has no effect without `epsilon`"),
        ({"epsilon": 1, "sampling_rate": 0.5}, "no effect without `unit: row`"),
        ({"epsilon": 1, "delta": 0.5}, "delta: must be less"),
        ({"eps": 1}, "did you mean `epsilon`"),
    ],
)
def test_bad_settings_are_named(keys, message):
    with pytest.raises(BadInputError, match=message):
        PrivacySettings.parse(keys)
