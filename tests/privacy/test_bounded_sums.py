"""Sensitivity and noise of `mixed`'s sums, the shared counts and the schema's histograms."""

import math
from itertools import product

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import matrix
from scipy.stats import norm

from fedpersonal.clients import cohorts
from fedpersonal.config.own import OwnSettings
from fedpersonal.datasets.own import reading_anew, split_source
from fedpersonal.datasets.own.private.counts import (
    MAX_VALUES,
    Histogram,
    clean_counts,
    noisy_counts,
    threshold,
)
from fedpersonal.experiments.launch import launch
from fedpersonal.experiments.runner import run_trials
from fedpersonal.fitting import private
from fedpersonal.fitting.private import plan_privately
from fedpersonal.fitting.update import Arguments
from fedpersonal.methods.mixed.method import Mixed
from fedpersonal.privacy.budget import Budget, PrivacyRecord, charge_schema
from fedpersonal.privacy.noise import Noise
from fedpersonal.privacy.sums import clipped_sum
from fedpersonal.records import read_manifest
from fedpersonal.strategies.private_sums import NoisySums

COLUMNS = {"user": "u", "label": "y"}
LABELS = {
    "quantity": "{low: 0, high: 3}",
    "two classes": "[0, 1]",
    "ordinal": "[0, 1, 2, 3]",
    "classes": "[0, 1, 2, 3]",
}


def table(classes=4):
    """The last user is far from the others, and so is the last row."""
    draw, users = np.random.default_rng(0), [*np.repeat(range(5), 8), *[9] * 60]
    rows = pd.DataFrame(
        {"u": users, "x": draw.normal(size=100), "item": draw.integers(9, size=100)}
    )
    rows["y"] = draw.integers(classes, size=100)
    rows.loc[rows.u == 9, ["item", "y"]] = 77, classes - 1
    rows.loc[rows.u == 9, "x"] += 1e6
    return rows


def declaring(task, unit):
    declared = f"dataset.declared={{y: {LABELS[task]}, x: {{low: -2, high: 2}}, item: ids}}"
    return [declared, f"privacy.unit={unit}", *["dataset.task=ordinal"] * (task == "ordinal")]


def run(data, columns, settings, out):
    arguments = Arguments(columns=columns, settings=["privacy.epsilon=4", *settings])
    experiment = plan_privately(str(data), arguments, None, False)
    return launch(experiment, out, work=run_trials)


def clean_sums(monkeypatch, tmp_path, datas, columns, settings):
    """Of each data set, before the noise. All are asked what the first was, as neighbours are."""
    released, found, real = [], [], NoisySums.next

    def keep(*arguments):
        found[-1].append(clipped_sum(*arguments))
        return found[-1][-1]

    def next_sum(self, shared, size):
        own = real(self, *(released[len(found[-1])][1:] if found[1:] else (shared, size)))
        if not found[1:]:
            released.append((own, shared, size))
        return released[len(found[-1]) - 1][0]

    monkeypatch.setattr(cohorts, "clipped_sum", keep)
    monkeypatch.setattr(NoisySums, "next", next_sum)
    for at, data in enumerate(datas):
        found.append([])
        manifest = read_manifest(run(data, columns, settings, tmp_path / f"run{at}"))
        assert not any(trial.error for trial in manifest.cells)
    return found, [own for own, _, _ in released], manifest.privacy.releases


def check_noise(clean, noisy, releases):
    stated = [release.noise_multiplier for release in releases for _ in range(release.steps)]
    scaled = [(b - a) / size for a, b, size in zip(clean, noisy, stated, strict=True)]
    for own in scaled:
        assert abs(float(own.square().mean()) - 1) < 7 * math.sqrt(2 / len(own))
    assert len(whole := torch.cat(scaled)) > 1000
    assert float(whole.std()) == pytest.approx(1, abs=4 / math.sqrt(len(whole)))


@pytest.mark.parametrize(
    ("task", "unit"),
    [
        ("quantity", "user"),
        ("ordinal", "row"),
        *(
            pytest.param(*case, marks=pytest.mark.exhaustive)
            for case in [("ordinal", "user"), ("classes", "user"), ("two classes", "row")]
        ),
    ],
)
def test_a_unit_moves_each_sum_of_mixed_by_one_at_most(monkeypatch, tmp_path, task, unit):
    rows = table(2 if task == "two classes" else 4)
    if task == "quantity":
        rows.loc[rows.u == 9, "y"] = 10**6
    without = rows[rows.u != 9] if unit == "user" else rows.drop(index=41)
    for name, own in {"with": rows, "without": without}.items():
        own.to_csv(tmp_path / f"{name}.csv", index=False)
    datas = tmp_path / "with.csv", tmp_path / "without.csv"
    found, noisy, releases = clean_sums(
        monkeypatch, tmp_path, datas, COLUMNS, declaring(task, unit)
    )
    moved = [float((a - b).norm()) for a, b in zip(*found, strict=True)]
    assert len(moved) == (18 if unit == "user" else 14)
    assert min(moved) > 0 and 0.8 < max(moved) <= 1 + 1e-4
    check_noise(found[0], noisy, releases)


@pytest.mark.parametrize(
    ("task", "unit"),
    matrix(product(LABELS, ["user", "row"]), lambda *case: case == ("two classes", "user")),
)
def test_no_unit_changes_what_others_add_to_a_sum_of_mixed(monkeypatch, tmp_path, task, unit):
    """A small effect on each of many others would hide under the bound of the test above."""
    rows = table(2 if task == "two classes" else 4).drop(index=range(49, 100))
    rows.loc[41, "x"] = 1e37
    if task == "quantity":
        rows.loc[42, "y"] = 10**18
    apart = rows.u > 3 if unit == "user" else rows.index % 2 == 0
    datas = [tmp_path / f"{name}.csv" for name in ("all", "some", "others")]
    for file, own in zip(datas, (rows, rows[apart], rows[~apart]), strict=True):
        own.to_csv(file, index=False)
    found, *_ = clean_sums(monkeypatch, tmp_path, datas, COLUMNS, declaring(task, unit))
    for whole, some, others in zip(*found, strict=True):
        torch.testing.assert_close(whole, some + others, rtol=0, atol=1e-4)


def test_a_user_moves_the_shared_counts_by_one_at_most(monkeypatch, tmp_path):
    draw = np.random.default_rng(0)
    texts = {user: draw.integers(4, size=30) for user in "abc"} | {"z": [7] * 900}
    for name, users in {"with": "abcz", "without": "abc"}.items():
        (tmp_path / name).mkdir()
        for user in users:
            (tmp_path / name / f"{user}.txt").write_text("\n".join(map(str, texts[user])))
    settings = ["dataset.tokens=lines", f"dataset.declared.tokens={list(range(1500))}"]
    settings += ["privacy.epsilon=100", "privacy.seeded=true"]
    datas = tmp_path / "with", tmp_path / "without"
    found, noisy, releases = clean_sums(monkeypatch, tmp_path, datas, {}, settings)
    moved = [float((a - b).norm()) for a, b in zip(*found, strict=True)]
    assert moved == pytest.approx([1, 1, 1], abs=1e-5)
    check_noise(found[0], noisy, releases)


def test_clipping_takes_a_unit_as_a_whole():
    dense = torch.tensor([[3.0, 0], [0.1, 0], [math.nan, 1], [math.inf, 1]])
    twice = torch.sparse_coo_tensor(
        [[0, 0, 2], [1, 1, 0]], [2.0, 2, 1], (4, 2), check_invariants=True
    )
    assert clipped_sum([[dense, twice]], 4).tolist() == pytest.approx([0.7, 0, 0, 0.8])


def test_a_sum_without_a_bound_is_refused(monkeypatch, tmp_path):
    monkeypatch.setattr(Mixed, "prepare", lambda self, federation, _: federation.aggregate("step"))
    table().to_csv(file := tmp_path / "rows.csv", index=False)
    settings = ["dataset.declared={y: [0, 1], x: ids, item: ids}", "methods=[]"]
    out = run(file, COLUMNS, settings, tmp_path / "run")
    assert "the sum `step` has no bound" in read_manifest(out).cells[0].error


ASKED = [
    Histogram(column="x", of="kinds"),
    Histogram(column="x", of="numbers", edges=[-9, -1, 0, 1, 9]),
    Histogram(column="item", of="values"),
    Histogram(column="elsewhere", of="kinds"),
]


def histograms(rows, unit):
    settings = OwnSettings(path="<DataFrame>", user="u", label="y", privacy_unit=unit)
    with reading_anew(rows):
        return clean_counts(*split_source(settings, 0), unit, ASKED)


def test_a_unit_moves_the_histograms_by_one_at_most():
    def moved(unit, without):
        pairs = zip(histograms(rows, unit), histograms(without, unit), strict=True)
        return math.sqrt(sum((a.sub(b, fill_value=0) ** 2).sum() for a, b in pairs))

    rows, whole = table(), math.sqrt(3 / 4)  # one of the four columns is not here
    assert [moved("user", rows[rows.u != u]) for u in (0, 9)] == pytest.approx([whole] * 2)
    by_row = {round(moved("row", rows.drop(index=at)), 9) for at in range(36, 46)}
    assert by_row == {0, round(whole, 9)}  # a test row counts for nothing


def test_the_histograms_noise_and_threshold():
    asked = [Histogram(column="x", of="numbers", edges=list(range(1000))), ASKED[2]]
    clean = [pd.Series(0.0, asked[0].bins), pd.Series({"all": 60.0, "one": 1.0})]
    numbers, values = noisy_counts(clean, asked, 5.0, 1e-7, Noise(0))
    assert np.std([*numbers.values()]) == pytest.approx(5, rel=0.07) and values.keys() == {"all"}
    chance = norm.sf(threshold(2, 5.0, 1e-7), loc=1, scale=5)
    assert 2 * MAX_VALUES * chance == pytest.approx(1e-7, rel=1e-4)


def test_a_selection_takes_the_noise_and_the_delta_of_its_release(monkeypatch, tmp_path):
    taken = []

    def watched(clean, asked, multiplier, delta, noise):
        taken.append((multiplier**-2, delta))
        return noisy_counts(clean, asked, multiplier, delta, noise)

    monkeypatch.setattr(private, "noisy_counts", watched)
    table().to_csv(file := tmp_path / "rows.csv", index=False)
    settings = [
        "privacy={epsilon: 50, seeded: true}",
        "dataset.declared={y: [0, 1, 2, 3], item: ids}",
    ]
    privacy = plan_privately(
        str(file), Arguments(columns=COLUMNS, settings=settings), None, False
    ).privacy
    release = charge_schema(Budget(privacy, PrivacyRecord.of(privacy)))
    stated = release.steps / release.noise_multiplier**2, release.delta
    assert tuple(np.sum(taken, 0)) == pytest.approx(stated, rel=1e-9, abs=0)
