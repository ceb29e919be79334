"""What a whole fit promises of its blends: intervals, new users, resuming, and only sums."""

from itertools import count, pairwise
from unittest.mock import patch

import numpy as np
import pandas as pd
import pytest
import torch
from fitting.making import NETWORKS, TINY, floors_fit, quick_fit
from helpers import assert_same, manifest, matrix, saved_tensors, user_rows

import fedpersonal
from fedpersonal import protocol
from fedpersonal.fitting.api import train
from fedpersonal.fitting.fitted import Fitted
from fedpersonal.report.problems import problems
from fedpersonal.report.results import read_results
from fedpersonal.strategies.federation import GridFederation

COLUMNS = {"user": "u", "label": "y"}


def people(users, rows, seed=0):
    """Each has an intercept and a slope of its own."""
    chance, user = np.random.default_rng(seed), np.repeat(np.arange(users), rows)
    (x, z, noise), (shift, slope) = (
        chance.normal(size=(3, len(user))),
        chance.normal(size=(2, users)),
    )
    y = 50 + 10 * (z + shift[user] + (1 + slope[user] / 2) * x + noise / 2)
    return pd.DataFrame({"u": [f"{seed}/{at}" for at in user], "x": x, "z": z, "y": y})


def walks(users, rows, seed=0):
    """Each starts far from the others, and then moves little."""
    chance = np.random.default_rng(seed)
    y = 10 * chance.normal(size=(users, 1)) + chance.normal(size=(users, rows)).cumsum(1)
    names = np.repeat([f"{seed}/{at}" for at in range(users)], rows)
    return pd.DataFrame({"u": names, "t": np.tile(np.arange(rows), users), "y": y.ravel()})


def first(rows, number):
    return rows.groupby("u").cumcount() < number


@pytest.fixture(scope="module")
def fitted(tmp_path_factory):
    """With the usual settings. Also its users' later rows, and each call with its results."""
    rows, calls, call = people(50, 80), [], GridFederation.call

    def calling(self, task, *others, **options):
        calls.append((task, call(self, task, *others, **options)))
        return calls[-1][1]

    with patch.object(GridFederation, "call", calling):
        folder = train(rows[first(rows, 30)], COLUMNS, tmp_path_factory.mktemp("fit"), [], False)
    return folder, rows[~first(rows, 30)], calls


def coverage(found, rows):
    return rows.y.between(found.lower, found.upper).mean()


def test_intervals_cover_nine_rows_in_ten_and_are_wider_for_strangers(fitted):
    folder, later, _ = fitted
    strangers = later.assign(u="a stranger")
    known, unknown = (fedpersonal.predict(folder, rows) for rows in (later, strangers))
    assert 0.86 < coverage(known, later) < 0.94 and 0.84 < coverage(unknown, strangers) < 0.96
    assert (known.upper - known.lower).mean() < 20 < (unknown.upper - unknown.lower).mean()


def test_a_shared_network_gives_strangers_intervals_too(tmp_path):
    settings = *NETWORKS, "methods=[{name: local, epochs: 1}]"
    folder = train(people(30, 20), COLUMNS, tmp_path, settings, False)
    strangers = people(200, 2, seed=1)
    assert 0.8 < coverage(fedpersonal.predict(folder, strangers), strangers) < 0.97


def test_a_loaded_blend_gives_the_predictions_and_their_intervals(fitted):
    rows, target = fitted[1].query("u == '0/7'"), Fitted(fitted[0]).book.target
    model, inputs = fedpersonal.load_model(fitted[0], "0/7"), fedpersonal.encode(fitted[0], rows)
    found = torch.cat([model(inputs), *model.interval(inputs)], 1) * target.scale + target.center
    wanted = fedpersonal.predict(fitted[0], rows)[["prediction", "lower", "upper"]]
    assert found.numpy() == pytest.approx(wanted.to_numpy(), abs=1e-3)


@pytest.fixture(scope="module")
def of_walks(tmp_path_factory):
    return train(walks(40, 32), COLUMNS | {"time": "t"}, tmp_path_factory.mktemp("fit"), [], False)


def test_intervals_allow_for_a_row_without_earlier_labels(of_walks):
    rows = walks(150, 4, seed=1)
    found = fedpersonal.predict(of_walks, rows)
    for part in (rows.t == 0, rows.t == 3):
        assert 0.8 < coverage(found[part], rows[part]) < 0.98


def test_a_first_label_does_not_become_a_new_users_intercept(of_walks):
    rows = walks(30, 20, seed=2)

    def loss():
        return ((fedpersonal.predict(of_walks, rows).prediction - rows.y)[rows.t > 4] ** 2).mean()

    shared = loss()
    fedpersonal.adapt(of_walks, rows[rows.t == 0])
    assert loss() < 1.1 * shared


def test_a_new_user_validates_on_its_latest_rows(of_walks):
    rows, made = walks(1, 40, seed=3).sample(frac=1, random_state=0), []
    with patch("fedpersonal.fitting.additions.adapt_users", lambda _, data: made.append(data)):
        fedpersonal.adapt(of_walks, rows)
    labels = made[0].targets[made[0].splits["3/0"].train].ravel()
    assert np.corrcoef(labels, rows.sort_values("t").y)[0, 1] == pytest.approx(1)


def test_a_new_users_loss_falls_with_each_few_rows(fitted):
    (folder, *_), newcomers, sizes = fitted, people(30, 50, seed=2), (0, 1, 5, 20)
    copies = [newcomers.assign(u=newcomers.u + f" with {size}") for size in sizes]
    given = pd.concat(own[first(own, size)] for own, size in zip(copies, sizes, strict=True))
    assert len(fedpersonal.adapt(folder, given)) == 90
    tests = (own[~first(own, 20)] for own in copies)
    losses = [((fedpersonal.predict(folder, own).prediction - own.y) ** 2).mean() for own in tests]
    assert all(before > after for before, after in pairwise(losses)) and losses[-1] < 35


def test_until_the_models_are_collected_only_sums_reach_the_server(fitted):
    tasks = {task for task, results in fitted[2] if any(own.tensors for own in results)}
    assert {task for task in tasks if not task.startswith("sum of ")} == {protocol.BLEND}
    assert not list(fitted[0].glob("sharing/*/ledger.csv"))


SMALL = people(4, 50).assign(y=lambda rows: np.where(rows.y > 50, "high", "low"))
WITH_FOREST = "methods.forest.trees=3"


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return quick_fit(SMALL, tmp_path_factory.mktemp("unbroken"), WITH_FOREST, **COLUMNS)


STAGES = [
    ("shared", "sum of step", 2),
    ("local", protocol.PERSONALIZE, 1),
    ("mixed", "sum of step", 3),
    ("mixed", protocol.EVALUATE, 1),
    ("boosting", "sum of step", 4),
    ("forest", protocol.PERSONALIZE, 1),
    (None, "sum of strengths", 1),
    (None, protocol.BLEND, 1),
]


@pytest.mark.parametrize(
    ("label", "task", "times"), matrix(STAGES, lambda *stage: stage in STAGES[3:5] + STAGES[7:])
)
def test_a_killed_fit_resumes_to_the_same_models(label, task, times, unbroken, tmp_path):
    call, seen = GridFederation.call, count(1)

    def dying(self, asked, *others, **options):
        if asked == task and label in (None, self.method.label) and next(seen) == times:
            raise KeyboardInterrupt
        return call(self, asked, *others, **options)

    with patch.object(GridFederation, "call", dying), pytest.raises(KeyboardInterrupt):
        quick_fit(SMALL, tmp_path, WITH_FOREST, **COLUMNS)
    quick_fit(SMALL, tmp_path, WITH_FOREST, **COLUMNS)
    assert_same(saved_tensors(tmp_path), saved_tensors(unbroken))
    assert user_rows(tmp_path) == user_rows(unbroken)


def test_users_with_an_undefined_metric_are_told_of_once(tmp_path):
    rows = SMALL.assign(y=np.where(SMALL.u == "0/0", "low", np.where(SMALL.x > 0, "high", "low")))
    folder = floors_fit(rows, tmp_path, "evaluation.metrics=[auc]", **COLUMNS)
    (note,) = problems(read_results(folder))
    assert note.startswith("AUC is undefined on the test rows of 1 user(s)")


def test_the_metric_scores_and_chooses(unbroken, tmp_path):
    settings = TINY | {"methods.forest.trees": 3}
    fedpersonal.fit(SMALL, **COLUMNS, metric="AUC", out=tmp_path, settings=settings)
    assert {trial["metric"] for trial in manifest(tmp_path)["cells"]} == {"auc"}
    assert {trial["metric"] for trial in manifest(unbroken)["cells"]} == {"log-loss"}
    assert Fitted(tmp_path).shares("0/0") != Fitted(unbroken).shares("0/0")
