"""Tables at the edges of what `fit` takes. No method may fail, and every user gets an answer."""

import numpy as np
import pandas as pd
import pytest
from fitting.making import TINY
from helpers import matrix

import fedpersonal
from fedpersonal.fitting.api import train
from fedpersonal.records import read_manifest

WORDS = "the cat sat on a mat and dogs ran far from home to see it rain".split()  # noqa: SIM905


def people(sizes=(40,) * 5):
    """`y` is `x`, a shift for each user and a little noise."""
    chance, user = np.random.default_rng(0), np.repeat(np.arange(len(sizes)), sizes)
    x, z, noise = chance.normal(size=(3, len(user)))
    y = x + chance.normal(size=len(sizes))[user] / 3 + noise / 5
    return pd.DataFrame({"u": [f"u{at}" for at in user], "x": x, "z": z, "y": y})


def only_text(rows):
    chance = np.random.default_rng(0)
    telling = np.array(["awful", "poor", "fair", "superb"])[np.digitize(rows.y, [-0.6, 0, 0.6])]
    said = [" ".join([*chance.choice(WORDS, 7), word]) for word in telling]
    return rows[["u", "y"]].assign(said=said)


def only_ids(rows):
    return rows[["u", "y"]].assign(item=[f"item{at}" for at in pd.qcut(rows.y, 60, labels=False)])


def wide(rows):
    return rows.join(
        pd.DataFrame(np.random.default_rng(1).normal(size=(len(rows), 1500))).add_prefix("c")
    )


def with_gaps(rows):
    return rows.assign(x=rows.x.mask(rows.index % 9 == 0), z=rows.z.where(rows.u == "u0"), w=np.nan)


TABLES = {
    "one user": lambda: people([80]),
    "three rows each": lambda: people([3] * 40),
    "one huge user and many tiny": lambda: people([3000] + [1, 2, 3] * 15),
    "a perfect input": lambda: people().eval("y = 3 * x"),
    "a label for each user": lambda: people().assign(y=lambda t: t.groupby("u").ngroup() - 1.7),
    "huge inputs": lambda: people().assign(z=lambda t: t.z.mask(t.index % 31 == 0, 1e30)),
    "constant inputs": lambda: people().assign(w=1.0, z=lambda t: 1 * (t.index == 7)),
    "only text": lambda: only_text(people()),
    "only ids": lambda: only_ids(people([100] * 5)),
    "1,500 columns": lambda: wide(people([60] * 5)),
    "duplicate columns": lambda: people().eval("a = x\nb = -2 * x\nc = x + z"),
    "gaps": lambda: with_gaps(people()),
}
LABELS = {
    "quantity": lambda y: y,
    "two": lambda y: np.where(y > 0, "yes", "no"),
    "three": lambda y: np.array(["b", "c", "a"])[np.digitize(y, [-0.6, 0.6])],
}
USUAL = {
    ("three rows each", "quantity"),
    ("only text", "two"),
    ("duplicate columns", "three"),
}


def predicted(rows, folder, *settings, **columns):
    """The test rows with their predictions, from a fit with the usual settings."""
    train(rows, {"user": "u", "label": "y"} | columns, folder, settings, report=False)
    trials = read_manifest(folder).cells
    assert not [(t.method, t.error or t.unsaved) for t in trials if t.error or t.unsaved]
    assert not [why for t in trials for why in t.unscored.values() if "Error" in why]
    rows = pd.concat([rows, rows[:1].assign(u="a stranger")], ignore_index=True)
    found = fedpersonal.predict(folder, rows)
    assert np.isfinite(found.select_dtypes("number")).all().all()
    if "lower" in found:
        assert (found.lower <= found.prediction).all() and (found.prediction <= found.upper).all()
    splits = pd.read_csv(folder / "splits.csv").query("seed == 0")
    return found.assign(y=rows.y)[:-1][(splits.split == "test").to_numpy()]


def share_of_the_loss(found):
    """Of the best constant answer's."""
    if "lower" in found:
        return ((found.prediction - found.y) ** 2).mean() / found.y.var()
    chances = [row[f"probability of {row['y']}"] for row in found.to_dict("records")]
    return np.log(chances).mean() / np.log(found.y.map(found.y.value_counts(True))).mean()


@pytest.mark.parametrize(
    ("table", "label"), matrix([(t, y) for t in TABLES for y in LABELS], lambda *c: c in USUAL)
)
def test_an_awkward_table_is_learned(table, label, tmp_path):
    rows = TABLES[table]()
    found = predicted(rows.assign(y=LABELS[label](rows.y)), tmp_path)
    assert share_of_the_loss(found) < 0.8


@pytest.mark.exhaustive
def test_a_label_that_varies_in_one_row_alone(tmp_path):
    rows = people().assign(y=lambda t: np.where(t.index == 5, "rare", "usual"))
    assert (predicted(rows, tmp_path).prediction == "usual").all()


@pytest.mark.exhaustive
def test_huge_outliers_in_the_label_leave_the_intervals_valid(tmp_path):
    rows = people([80] * 5).assign(y=lambda t: t.y.mask(t.index % 97 == 0, 1e6))
    found = predicted(rows, tmp_path).query("y < 1e6")
    assert ((found.lower <= found.y) & (found.y <= found.upper)).mean() > 0.8


@pytest.mark.exhaustive
@pytest.mark.parametrize("classes", [60, 150])
def test_many_classes(classes, tmp_path):
    rows = people([200] * 4)
    rows = rows.assign(y=[f"c{7 * at % classes}" for at in pd.qcut(rows.x, classes, labels=False)])
    found = predicted(rows, tmp_path, "rounds=20")
    assert (found.prediction == found.y).mean() > 3 / classes


@pytest.mark.parametrize("label", matrix(LABELS, lambda label: label == "two"))
def test_users_without_train_rows_on_several_nodes_and_seeds(label, tmp_path):
    rows = people([20] * 6).eval("y = x + z / 5")
    settings = "seeds=[0, 1]", "runtime.nodes=6", *(f"{k}={v}" for k, v in TINY.items())
    found = predicted(rows.assign(y=LABELS[label](rows.y)), tmp_path, *settings, group="u")
    assert (pd.read_csv(tmp_path / "selection.csv").train == 0).any()
    assert share_of_the_loss(found) < 0.8
