"""Whole runs of AdvPL and its baselines."""

import csv
from collections import Counter
from statistics import fmean

import pytest
from experiments.running import accuracy, methods
from helpers import history, manifest, run, user_rows
from scipy.stats import ttest_rel

import fedpersonal
from fedpersonal import protocol
from fedpersonal.config.files import read_experiment
from fedpersonal.datasets.loader import load_dataset
from fedpersonal.errors import BadInputError
from fedpersonal.registry import METHODS
from fedpersonal.report import measures, write_report
from fedpersonal.report.results import read_results
from fedpersonal.strategies.federation import GridFederation

OF_THE_PAPER = [name for name, path in METHODS.built_in.items() if ".advpl." in path] + ["ngram"]


def table(path):
    with path.open(encoding="utf-8") as file:
        return list(csv.DictReader(file))


def assert_saved_models_give_their_scores(folder):
    people = load_dataset(read_experiment(folder / "config.yaml").dataset, 0)
    places = {user.id: at for at, user in enumerate(people.users)}
    trials = {trial["method"]: folder / trial["models"] for trial in manifest(folder)["cells"]}
    rows = [row for row in user_rows(folder) if row["population"] == "unseen"]
    assert rows
    for row in rows:
        (path,) = trials[row["method"]].glob(f"unseen/*{row['user'][-3:].lower()}.safetensors")
        tests = people.load(places[row["user"]]).held_out
        assert accuracy(fedpersonal.load_model(path), people.schema, tests) == float(row["value"])


def test_on_digits_with_a_ledger_and_a_paired_comparison(tmp_path):
    folder = run(
        tmp_path, "dataset.zeta=1", methods("pl", "advpl"), "save_personal_models=[unseen]"
    )
    assert {row["epochs"] for row in user_rows(folder)} == {""}
    assert [(line["round"], line["personal"]) for line in history(folder)] == [(0, True)] * 2
    ledger = table(folder / "sharing/001-advpl/ledger.csv")
    assert sum(int(row["samples"]) for row in ledger) == 21 * 12
    assert manifest(folder)["cells"][1]["sharing"]["samples"] == 21 * 12
    assert all(row["giver"].startswith("training") for row in ledger)
    assert {row["received"] for row in table(folder / "sharing/001-advpl/users.csv")} == {"12"}
    assert_saved_models_give_their_scores(folder)

    alone, ours = read_results(folder).rows
    test = ttest_rel(*(list(row.trials[0].final_scores("seen").values()) for row in (ours, alone)))
    gaps = measures.differences(ours, alone, "seen")
    interval = tuple(fmean(gaps) + sign * measures.margin(gaps) for sign in (-1, 1))
    assert interval == pytest.approx(tuple(test.confidence_interval()))
    assert "Against pl, on seen users" in write_report(read_results(folder)).read_text()


@pytest.mark.parametrize("labels", ["last", "every"])
def test_every_method_on_sequences(tmp_path, text, labels):
    more = f"dataset.labels={labels}", "model.name=recurrent", "save_personal_models=[unseen]"
    folder = run(tmp_path / "run", *text, *more, methods(*OF_THE_PAPER))
    assert len(user_rows(folder)) == 4 * len(OF_THE_PAPER)
    assert all(line["validation"] is not None and not line["failed"] for line in history(folder))
    assert_saved_models_give_their_scores(folder)


def test_a_federated_start_is_chosen_on_users_own_validation_rows(tmp_path, text):
    folder = run(tmp_path / "run", *text, methods("advpl", start="fedavg-ft"))
    lines = [
        (line["round"], line["personal"], line["validation"] is None) for line in history(folder)
    ]
    assert lines == [
        (1, False, True),
        (2, False, False),
        (3, False, True),
        (4, False, False),
        (4, True, False),
    ]
    assert (folder / "models/000-advpl/shared.safetensors").exists()


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["methods=[advpl]"], "methods.advpl: a relabelled user's samples .*zeta to 1"),
        (["methods=[global]", "dataset.zeta=1", "sweep.dataset.zeta=[1, 0.9]"], "zeta to 1"),
        (["methods=[ngram]"], "it counts tokens, and digits has none"),
        (["methods=[{name: pl, start: local}]"], "trains no shared model"),
        (["methods=[{name: pl-rand, neighbours: 0}]"], "must be `all`, a number or a list"),
        (["methods=[{name: pl-rand, band: [0.6, 0.5]}]"], r"must be \[lowest, highest\]"),
        (["methods=[{name: pl-rand, threshold: 0.5}]"], "it scores nothing"),
        (["methods=[{name: advpl-paper, usefulness: true}]"], "without `pick: diverse`"),
        (["evaluation.against=locl"], "did you mean `local`"),
    ],
)
def test_what_cannot_work_is_refused(overrides, message):
    with pytest.raises(BadInputError, match=message):
        read_experiment(None, overrides)


def test_the_ledger_has_samples_before_delivery_and_keeps_them_over_a_resume(tmp_path, monkeypatch):
    call = GridFederation.call

    def stop_at_delivery(federation, task, *arguments, **options):
        if task == protocol.DELIVER:
            raise KeyboardInterrupt
        return call(federation, task, *arguments, **options)

    settings = "dataset.zeta=1", "evaluation.populations=[]", methods("pl-rand")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(GridFederation, "call", stop_at_delivery)
        run(tmp_path, *settings)
    moved = Counter()
    for row in table(run(tmp_path, *settings) / "sharing/000-pl-rand/ledger.csv"):
        moved[row["attempt"]] += int(row["samples"])
    assert moved == {"1": 4 * 12, "2": 4 * 12}


def test_an_unknown_neighbour_is_refused_before_anything_is_written(tmp_path):
    with pytest.raises(BadInputError, match="no training user is called 'bob'"):
        run(tmp_path / "run", "dataset.zeta=1", methods("pl-rand", neighbours=["bob"]))
    assert not (tmp_path / "run").exists()
