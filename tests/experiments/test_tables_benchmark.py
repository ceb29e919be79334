"""experiments/tables.py scores as it says, and its rivals learn nothing from test labels."""

import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

sys.path.append(str(Path(__file__).parents[2] / "experiments"))

from comparison.catalog import Table
from comparison.features import lags
from comparison.markdown import comparison
from comparison.problem import pose
from comparison.rivals import TUNED, predictions


def panel():
    random = np.random.default_rng(0)
    rows = pd.DataFrame({"person": np.repeat(np.arange(12), 10), "day": np.tile(np.arange(10), 12)})
    rows["dose"] = random.normal(size=len(rows))
    rows["score"] = rows["person"] + 2 * rows["dose"] + random.normal(0, 0.1, len(rows))
    return rows.iloc[5:].sample(frac=1, random_state=0)


@pytest.fixture
def problem(tmp_path):
    return pose(Table(panel, "person", "score"), 0, tmp_path / "panel.csv")


def test_each_user_weighs_the_same_in_the_loss(problem):
    of_the_smallest = problem.rows["person"].to_numpy()[problem.test] == 0
    predicted = problem.y[problem.test] + 3 * of_the_smallest
    assert problem.scores(predicted)["loss"] == pytest.approx(9 / 12)


@pytest.mark.parametrize("rival", TUNED)
def test_test_labels_change_no_prediction_but_do_change_the_cache_key(problem, rival, tmp_path):
    if rival != "linear":
        pytest.importorskip(rival.lower())
    y = problem.y.copy()
    y[problem.test] = 100
    spoilt = replace(problem, y=y, rows=problem.rows.assign(score=y))
    found = [predictions(rival, each, "panel", tmp_path) for each in (problem, spoilt)]
    assert len(list(tmp_path.glob("*.npz"))) == 2
    np.testing.assert_allclose(*found)
    assert problem.scores(found[0])["loss"] < problem.y.var() / 2


def test_lags_are_earlier_labels_and_each_seed_tests_on_other_days(tmp_path):
    table = Table(panel, "person", "score", time="day")
    problems = [pose(table, seed, tmp_path / f"{seed}.csv") for seed in range(3)]
    assert [each.rows["day"][each.test].max() for each in problems] == [9, 8, 7]
    own = problems[0].rows.join(lags(problems[0])).query("person == 3").sort_values("day")
    assert own.iloc[0][["lag 1", "running mean", "recent mean"]].isna().all()
    assert own["lag 2"].iloc[6] == own["score"].iloc[4]
    assert own["running mean"].iloc[6] == pytest.approx(own["score"].iloc[:6].mean())


def test_the_ratio_is_to_the_rival_with_the_best_mean_over_seeds():
    losses = {"linear": [1, 7], "LightGBM": [8, 2], "fit": [1, 1]}
    rows = [
        {"table": table, "seed": seed, "contender": name, "loss": float(own[seed]), "seconds": 1}
        for table, scale in (("Exam", 1), ("wagepan", 4))
        for name, own in (losses | {"fit": [scale, scale]}).items()
        for seed in (0, 1)
    ]
    *_, summary = comparison(pd.DataFrame(rows))
    assert summary == "The ratio's geometric mean is 0.500. The highest is 1.000, on wagepan."
