"""The search for settings."""

from unittest.mock import patch

import pytest
from experiments.running import outside
from helpers import TINY, user_rows
from pydantic import Field

from experiments import outside as module
from fedpersonal.config.files import read_experiment
from fedpersonal.errors import BadInputError, RunFailedError
from fedpersonal.experiments import tuning
from fedpersonal.methods import FedAvgFT
from fedpersonal.schema import MetricInfo
from fedpersonal.storage import read_table

pytest.importorskip("optuna")


def test_tune_gives_each_method_its_best_of_as_many_trials(tmp_path):
    methods = "methods=[{name: afml, inner_rate: 0.02}, {name: local, rate: 0.1, epochs: 5}]"
    experiment = read_experiment(None, [*TINY, methods])
    tuning.tune(experiment, 4, 2, tmp_path)
    trials, files = list(read_table(tmp_path / "trials.csv")), sorted(tmp_path.glob("*/run.json"))
    assert [row["method"] for row in trials] == ["afml"] * 4 + ["local"] * 4
    assert trials[4]["settings"] == "rate 0.1, epochs 5"
    assert [user_rows(path.parent) for path in files] == [[]] * 4

    written = [path.stat().st_mtime_ns for path in files]
    tuned = read_experiment(tuning.tune(experiment, 4, 2, tmp_path))
    assert written == [path.stat().st_mtime_ns for path in files]
    assert (tuned.rounds, tuned.evaluation, tuned.model) == (
        4,
        experiment.evaluation,
        experiment.model,
    )
    best = max(trials[4:], key=lambda row: float(row["validation"]))
    assert best is not trials[4]
    assert best["settings"] == f"rate {tuned.methods[1].rate:g}, epochs {tuned.methods[1].epochs}"


def test_a_search_can_be_extended_and_never_loses_trials(tmp_path):
    keys = [*TINY, "methods=[{name: local, rate: 0.01, epochs: 5}]"]
    experiment, listed = read_experiment(None, keys), tmp_path / "trials.csv"
    tuning.tune(experiment, 4, 1, tmp_path)
    first = list(read_table(listed))
    tuning.tune(experiment, 8, 1, tmp_path)
    with pytest.raises(BadInputError, match="holds 8 trials"):
        tuning.tune(experiment, 2, 1, tmp_path)
    trials = list(read_table(listed))
    assert (len(trials), trials[:4]) == (8, first)


def test_tune_refuses_only_a_sweep_of_what_it_searches(tmp_path):
    keys = [*TINY, "methods=[afml, local]"]
    with pytest.raises(BadInputError, match=r"methods\.local\.epochs` is what `tune` searches"):
        tuning.tune(read_experiment(None, [*keys, "sweep.methods.local.epochs=[1]"]), 1, 1, None)
    other = read_experiment(None, [*keys, "sweep.methods.afml.epochs=[1]"])
    assert tuning.tune(other, 1, 1, tmp_path).exists()


def test_only_values_that_the_method_allows_are_tried():
    class Bounded(FedAvgFT):
        tuned = ("momentum", "steps")

        momentum: float = Field(default=0.9, gt=0.5, lt=1)
        steps: int = Field(default=4, ge=3, lt=6)

    search = tuning.Search(Bounded())
    for _ in range(12):
        search.tell(search.ask()["momentum"], MetricInfo("m", "M"))
    momenta, steps = ({own[key] for own, _ in search.tried} for key in Bounded.tuned)
    assert len(momenta) > 3 and 0.5 < min(momenta) < max(momenta) < 1
    assert {4} < steps <= {3, 4, 5}


def test_a_faulty_method_stops_the_search_which_goes_on_once_it_is_mended(tmp_path):
    experiment = read_experiment(None, [*TINY, f"methods=['{outside('Fragile')}']"])
    with patch.object(module, "BROKEN", {"init"}), pytest.raises(RunFailedError, match="a bug in"):
        tuning.tune(experiment, 2, 1, tmp_path)
    assert [path.name for path in tmp_path.glob("trial-*")] == ["trial-001"]
    tuning.tune(experiment, 2, 1, tmp_path)
    assert [bool(row["validation"]) for row in read_table(tmp_path / "trials.csv")] == [True] * 2
