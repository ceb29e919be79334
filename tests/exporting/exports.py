"""Using an export as its reader would, and comparing it with `predict`."""

import runpy

import numpy as np
import pandas as pd
from torch import nn

import fedpersonal


class Branching(nn.Linear):
    def forward(self, inputs):
        return super().forward(inputs if inputs.sum() > 0 else -inputs)


def branching(input_shape, outputs):
    return Branching(input_shape[0], outputs)


def opened(folder):
    """By the copy of the script that is in the folder."""
    return runpy.run_path(str(folder / "predict.py"))["Model"]()


def assert_same(answers, predicted, scale=1):
    predicted = pd.DataFrame(predicted)
    assert len(answers) == len(predicted) > 0
    found = pd.DataFrame(
        {f"probability of {label}": own for label, own in answer["probabilities"].items()}
        if "probabilities" in answer
        else answer
        for answer in answers
    )
    assert {"lower", "upper"} & {*predicted} <= {*found}
    np.testing.assert_allclose(found, predicted[found.columns], rtol=0, atol=1e-4 * scale)


def assert_predicts_as_the_fit(export, fit, rows, scale=1):
    assert_same(opened(export).predict(rows), fedpersonal.predict(fit, rows), scale)


def diary(users=("ann", "bo", "=cy"), days=40, seed=0):
    """Every kind of column, at times that repeat, with a class and a quantity to predict."""
    random, count = np.random.default_rng(seed), len(users) * days
    words = np.array(["good", "bad", "very", "ΟΔΟΣ", "day", "night", "rain", "work", "日本語"])
    rows = pd.DataFrame(
        {
            "person": np.repeat(users, days),
            "when": pd.Timestamp("2024-01-01")
            + pd.to_timedelta(random.integers(60, size=count) * 125, "h"),
            "sleep": random.normal(7, 2, count).round(2),
            "spent": np.where(random.random(count) < 0.2, np.nan, random.lognormal(3, 2, count)),
            "city": random.choice(["Köln", "Paris", "1", None], count),
            "item_id": random.integers(40, size=count),
            "note": [" ".join(random.choice(words, 5)) for _ in range(count)],
        }
    )
    score = rows.sleep + 3 * rows.note.str.count("good") + 2 * (rows.item_id % 2)
    score += 2 * rows.when.dt.day_of_week % 3 + rows.person.str.len() + random.normal(size=count)
    return rows.assign(
        score=1000 + 50 * score, mood=pd.qcut(score, 3, ["low", "mid", "high"]).astype(str)
    )
