"""The blend, on candidates whose outputs are made up so that the right shares are known."""

import pytest
import torch
from methods.summing import classes, normal, quantity

from fedpersonal.core.examples import Examples
from fedpersonal.methods.blend.method import Blend
from fedpersonal.methods.exchange import COHORT, Cohort
from fedpersonal.schema import Role, UserInfo


class Blended:
    """A federation of one cohort. The axes of `outputs` are candidate, user, row and output.

    Users validate on their first `sizes` rows, and have three times as many to train on.
    """

    def __init__(self, schema, outputs, targets, sizes=None, deviations=None, **fields):
        self.schema, self.training_users = schema, list(range(len(targets)))
        self._outputs, self._deviations = outputs, deviations
        self._sizes = sizes or [targets.shape[1]] * len(targets)
        self._rows = [
            Examples(own[:n], own[:n]) for own, n in zip(targets, self._sizes, strict=True)
        ]
        everyone = list(range(len(outputs)))
        usual = {"cautious": everyone, "shared": 0, "spread": None, "metric": None}
        self._blend = Blend(candidates=everyone, **usual | fields)
        self.shared = self._blend.prepare(self, {})
        own = self._blend.personalize_all(self._cohort(self.shared))
        self.shares = torch.stack([each["shares"] for each in own])

    def info(self, user):
        return UserInfo(str(user), Role.TRAINING, 3 * self._sizes[user], self._sizes[user])

    def aggregate(self, task, shared):
        return self._blend.find_task(COHORT + task)(self._cohort(shared))

    def _cohort(self, shared):
        def candidate(number):
            given = {"outputs": self._outputs[number], "deviations": self._deviations}
            return [
                {name: own[user, :size] for name, own in given.items() if own is not None}
                for user, size in enumerate(self._sizes)
            ]

        train = [Examples.joined([rows] * 3) for rows in self._rows]
        return Cohort(self.schema, shared, train, self._rows, candidate=candidate)


def missing_by(*errors):
    """Targets, and candidates with independent errors of these sizes for each user."""
    sizes = torch.tensor(errors)[..., None, None]
    targets = normal(sizes.shape[1], 60, 1)
    return targets + sizes * normal(len(sizes), *targets.shape, seed=1), targets


def test_independent_errors_get_shares_by_their_precision():
    found = Blended(quantity(1), *missing_by([1.0] * 20, [2.0] * 20))
    torch.testing.assert_close(found.shares, torch.tensor([[0.8, 0.2]] * 20), rtol=0, atol=0.06)


def test_users_of_two_kinds_get_their_own_shares_unless_they_have_few_rows():
    outputs, targets = missing_by([0.3, 1.0] * 11, [1.0, 0.3] * 11)
    first = Blended(quantity(1), outputs, targets, sizes=[60] * 20 + [1] * 2).shares[:, 0]
    assert first[:20:2].min() > 0.7 and first[1:20:2].max() < 0.3
    assert first[20:].tolist() == pytest.approx([0.5] * 2, abs=0.1)


def test_one_user_who_is_unlike_all_others_gets_its_own_shares():
    found = Blended(quantity(1), *missing_by([0.3] * 300 + [0.3], [1.0] * 300 + [0.05]))
    assert found.shares[:-1, 0].min() > 0.75 and found.shares[-1, 0] < 0.2


def test_a_user_with_few_rows_gets_little_of_what_does_not_shrink():
    outputs, targets = missing_by([1.0] * 10, [0.2] * 10)
    second = Blended(quantity(1), outputs, targets, [60] * 9 + [1], cautious=[0]).shares[:, 1]
    assert second[:9].min() > 0.85 and second[9] < 0.15


def drawn(logits):
    chances = logits.softmax(-1).flatten(0, 1)
    labels = chances.multinomial(1, generator=torch.Generator().manual_seed(0))
    return labels.view(logits.shape[:2])


@pytest.mark.parametrize("factor", [2.0, 1.0, 0.5])
def test_a_candidate_that_is_too_sure_or_too_shy_is_calibrated(factor):
    logits = 1.5 * normal(60, 50, 3)
    shared = Blended(classes(1, 3), factor * logits[None], drawn(logits)).shared
    assert float(factor * shared["sharpness"] * shared["overall"]) == pytest.approx(1, abs=0.1)


def test_another_metric_changes_the_choice():
    """The first is nearly always right, and now and then far off."""
    targets = normal(20, 50, 1)
    wild = 10.0 * (normal(20, 50, 1, seed=1) > 1.7)
    outputs = targets + torch.stack([wild, normal(20, 50, 1, seed=2)])
    by_squares, by_mae = (
        Blended(quantity(1), outputs, targets, metric=name).shares[:, 0].mean()
        for name in (None, "mae")
    )
    assert by_squares < 0.35 and by_mae > 0.8


def test_the_width_of_intervals_is_the_errors_quantile_in_deviations():
    deviations = normal(40, 100, 1, seed=1).exp()
    targets = 2 * deviations * normal(40, 100, 1)
    found = Blended(quantity(1), 0 * targets[None], targets, deviations=deviations, spread=0)
    for name in ("width", "shared width"):
        assert float(found.shared[name]) == pytest.approx(2 * 1.645, 0.04)
