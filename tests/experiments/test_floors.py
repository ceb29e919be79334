"""Methods are compared with whichever floor is better on validation data."""

from dataclasses import replace
from statistics import fmean

import pytest
from helpers import history, manifest, run

from fedpersonal.core.examples import Examples
from fedpersonal.datasets.images import ImageDataset
from fedpersonal.report.results import read_results
from fedpersonal.report.tables import paired_tables
from fedpersonal.schema import Role

UNTRAINED = "{name: local, epochs: 1, rate: 1e-50}"
TRAINED = "{name: local, epochs: 30, rate: 0.3}"
BLUNT = "{name: nearest, neighbours: 20}"
SHORT = "rounds=1", "evaluation.populations=[unseen]"


def rows_by_method(folder):
    return {row.method: row.trials[0] for row in read_results(folder).rows}


@pytest.mark.parametrize(
    ("floors", "metric", "better"),
    [
        (f"{UNTRAINED}, nearest", "accuracy", "nearest"),
        (f"{BLUNT}, {TRAINED}", "accuracy", "local"),
        (f"{UNTRAINED}, nearest", "'experiments.outside:ERROR_RATE'", "nearest"),
    ],
)
def test_the_better_floor_is_the_baseline(floors, metric, better, tmp_path):
    run(tmp_path, *SHORT, f"methods=[fedavg-ft, {floors}]", f"evaluation.metrics={metric}")
    results, trials = read_results(tmp_path), rows_by_method(tmp_path)
    (worse,) = {"local", "nearest"} - {better}
    assert results.metric.is_better(trials[better].validation, trials[worse].validation)
    (table,) = paired_tables(results, "unseen")
    assert table.title == f"Against {better}, on unseen users"
    assert [row[0] for row in table.rows] == ["fedavg-ft", worse]
    assert "did best on validation data" in table.caption


def test_test_rows_have_no_say(tmp_path, monkeypatch):
    load = ImageDataset.load

    def with_test_rows_of_class_0(dataset, index):
        """No train row has it, so only a model that learns nothing is right."""
        user = load(dataset, index)
        if dataset.users[index].role is Role.VALIDATION:
            return user
        rows, tests = user.train.all, user.held_out
        train = replace(user.train, all=Examples(rows.inputs, rows.targets.clamp(min=1)))
        return replace(user, train=train, held_out=Examples(tests.inputs, 0 * tests.targets))

    monkeypatch.setattr(ImageDataset, "load", with_test_rows_of_class_0)
    trials = rows_by_method(run(tmp_path, *SHORT, f"methods=[{UNTRAINED}, nearest]"))
    tested = {name: fmean(own.final_scores("unseen").values()) for name, own in trials.items()}
    assert tested["local"] > tested["nearest"]
    assert manifest(tmp_path)["baselines"] == ["nearest"]


@pytest.mark.parametrize("override", ["dataset.validation_users=0", "evaluation.against=local"])
def test_no_choice_is_claimed_where_none_was_made(override, tmp_path):
    run(tmp_path, *SHORT, f"methods=[{UNTRAINED}, nearest]", override)
    (table,) = paired_tables(read_results(tmp_path), "unseen")
    assert table.title.startswith("Against local") and "did best" not in table.caption


def test_a_floor_costs_no_traffic(tmp_path):
    run(tmp_path, *SHORT, "methods=[nearest]")
    (line,) = history(tmp_path)
    assert line["bytes_down"] == line["bytes_up"] == 0 < line["message_bytes_down"]
