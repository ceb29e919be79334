"""Whole runs on the inline engine, and the folders that they leave."""

import json
import re
from collections import defaultdict
from statistics import fmean
from unittest.mock import Mock

import pytest
import yaml
from experiments.running import stopped_in_round
from helpers import (
    OF_THE_PAPER,
    assert_same,
    distance,
    history,
    manifest,
    run,
    saved_tensors,
    snapshot,
    user_rows,
    with_other_held_out_rows,
)

from fedpersonal import load_model, storage
from fedpersonal.config.files import read_experiment
from fedpersonal.datasets.images import ImageDataset
from fedpersonal.errors import BadInputError, RunFailedError
from fedpersonal.experiments import folder as folder_module
from fedpersonal.experiments.folder import RunFolder, locked
from fedpersonal.experiments.launch import launch
from fedpersonal.records import USER_COLUMNS, RoundRecord
from fedpersonal.report import write_report
from fedpersonal.report.costs import training_table
from fedpersonal.report.measures import rounds_to_convergence
from fedpersonal.report.results import read_results
from fedpersonal.report.tables import score_table
from fedpersonal.schema import Role

ONE = "methods=[fedavg-ft]"


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    return run(tmp_path_factory.mktemp("run"), report=True)


def test_the_folder_is_as_the_docs_say(finished):
    assert {path.name for path in finished.iterdir()} == {
        *("config.yaml", "run.json", "history.jsonl", "users.csv", "report.html"),
        *("models", "checkpoints", "validation", "tables", "figures", ".lock"),
    }
    about = manifest(finished)
    assert (about["format"], about["status"], len(about["data_hash"])) == (1, "finished", 64)
    assert about["packages"]["flwr"].startswith("1.")
    assert yaml.safe_load((finished / "config.yaml").read_text())["dataset"]["support"] == 0.2

    rows = user_rows(finished)
    assert list(rows[0]) == USER_COLUMNS
    assert {row["method"] for row in rows} == {*OF_THE_PAPER, "local"}
    own = [row for row in rows if row["method"] == "afml"]
    assert len(own) == (12 + 5) * 3
    assert {(row["population"], row["user"].split("-")[0]) for row in own} == {
        ("seen", "training"),
        ("unseen", "unseen"),
    }
    lines = [line for line in history(finished) if line["method"] == "afml"]
    assert [(line["round"], line["validation"] is not None) for line in lines] == [
        *((1, False), (2, True), (3, False), (4, True))
    ]
    assert all(line["flops"] and line["bytes_up"] and line["train_loss"] for line in lines)


def test_users_csv_reproduces_the_tables(finished):
    values = defaultdict(list)
    for row in user_rows(finished):
        values[row["population"], row["method"], f"Pers.{row['epochs']}"].append(
            float(row["value"])
        )
    shown = {}
    for population in ("seen", "unseen"):
        table = score_table(read_results(finished), population)
        assert population in table.title and "chosen on validation data" in table.caption
        for method, *entries in table.rows:
            cells = zip(table.columns[1:-1], entries[:-1], strict=True)
            shown |= {(population, method, column): entry for column, entry in cells if entry}
    assert shown == {key: f"{100 * fmean(found):.1f}" for key, found in values.items()}


def test_the_same_seed_gives_the_same_files_and_config_yaml_repeats_the_run(finished, tmp_path):
    again = launch(read_experiment(finished / "config.yaml"), tmp_path)
    assert (again / "users.csv").read_bytes() == (finished / "users.csv").read_bytes()
    assert history(again) == history(finished)
    assert_same(saved_tensors(again), saved_tensors(finished))


def test_a_method_does_not_depend_on_those_beside_it(finished, tmp_path):
    alone = user_rows(run(tmp_path, "methods=[afml]"))
    assert alone == [row for row in user_rows(finished) if row["method"] == "afml"]


def test_other_test_rows_change_no_weight_and_no_chosen_round(finished, tmp_path, monkeypatch):
    load = ImageDataset.load

    def load_other(people, index):
        someone, validating = load(people, index), people.users[index].role is Role.VALIDATION
        return someone if validating else with_other_held_out_rows(someone)

    monkeypatch.setattr(ImageDataset, "load", load_other)
    other = run(tmp_path)
    assert user_rows(other) != user_rows(finished)
    assert (history(other), manifest(other)["cells"]) == (
        history(finished),
        manifest(finished)["cells"],
    )
    assert_same(saved_tensors(other), saved_tensors(finished))


def test_the_best_validation_round_is_the_one_scored(tmp_path):
    unsteady = [ONE, "evaluation.every=1", "methods.fedavg-ft.server_rate=30"]
    long = run(tmp_path / "long", *unsteady, "rounds=8")
    scores = [line["validation"] for line in history(long)]
    best = scores.index(max(scores)) + 1
    assert manifest(long)["cells"][0]["chosen_round"] == best < 8
    assert user_rows(long) == user_rows(run(tmp_path / "short", *unsteady, f"rounds={best}"))


def test_without_validation_users_the_table_says_that_the_last_round_is_scored(tmp_path):
    results = read_results(run(tmp_path, ONE, "dataset.validation_users=0"))
    assert results.manifest.cells[0].chosen_round == 4
    assert "the last round" in score_table(results, "unseen").caption


def test_convergence_is_the_first_round_near_the_best():
    scores = {10: 0.5, 15: None, 20: 0.79, 30: 0.7, 40: 0.8, 50: 0.6}
    lines = [
        RoundRecord(method="m", seed=0, sweep={}, round=at, validation=score, seconds=0)
        for at, score in scores.items()
    ]
    assert rounds_to_convergence(lines, chosen_round=40) == 20


def test_costs_are_summed_until_convergence(finished):
    table = training_table(read_results(finished))
    row = dict(zip(table.columns, table.rows[0], strict=True))
    weights = sum(w.numel() for w in load_model(next(finished.glob("models/000*/*"))).parameters())
    assert row["Down"] == row["Up"] == f"{int(row['Converged']) * 4 * weights * 4 / 1000:.3g} kB"


def test_sweeps_and_seeds_get_their_columns_and_rows(tmp_path):
    sweep = "sweep={dataset.zeta: [0, 0.5], methods.local.epochs: [3, 4]}"
    folder = run(tmp_path, "methods=[local, fedavg-ft]", sweep, "seeds=[0, 1]")
    trials = {
        (row["method"], row["seed"], row["dataset.zeta"], row["methods.local.epochs"])
        for row in user_rows(folder)
    }
    own = [("local", "3"), ("local", "4"), ("fedavg-ft", "")]
    assert trials == {(m, seed, z, e) for m, e in own for seed in "01" for z in ("0", "0.5")}
    table = score_table(read_results(folder), "unseen")
    assert table.rows[2][0] == "fedavg-ft (zeta 0)"
    assert len(table.rows) == 6 and "±" in table.rows[0][1]


def test_a_label_stays_text_in_the_report_and_out_of_paths(tmp_path):
    label = "a</th><script>$x^$ ../[red]"
    folder = run(tmp_path / "run", f"methods=[{{name: fedavg-ft, label: '{label}'}}]", report=True)
    page = (folder / "report.html").read_text()
    assert "<script" not in page and "&lt;script&gt;" in page
    assert page.count("<img ") == 5
    assert all(link.startswith("data:") for link in re.findall(r'(?:src|href)="([^"]*)', page))
    assert user_rows(folder)[0]["method"] == label
    assert [path.name for path in (folder / "models").iterdir()] == ["000-a-th-script-x-red"]


class Killed(BaseException):
    pass


@pytest.mark.parametrize(
    "writes",
    [pytest.param(n, marks=[pytest.mark.exhaustive] * (n % 4 > 0)) for n in range(0, 26, 2)],
)
def test_a_run_stopped_at_any_write_ends_as_an_unbroken_one(
    writes, tmp_path, monkeypatch, unbroken
):
    left = iter(range(writes))

    def failing(write):
        def counted(*arguments, **keywords):
            if next(left, None) is None:
                raise Killed
            return write(*arguments, **keywords)

        return counted

    with monkeypatch.context() as patch:
        patch.setattr(storage, "replace_file", failing(storage.replace_file))
        patch.setattr(folder_module, "replace_file", failing(folder_module.replace_file))
        patch.setattr(RunFolder, "log_round", failing(RunFolder.log_round))
        with pytest.raises(Killed):
            run(tmp_path, *STATEFUL)
    if (tmp_path / "history.jsonl").exists():
        with (tmp_path / "history.jsonl").open("a") as file:
            file.write('{"method": "cut off mid-li')
    run(tmp_path, *STATEFUL)
    assert manifest(tmp_path)["status"] == "finished"
    assert (user_rows(tmp_path), history(tmp_path)) == (user_rows(unbroken), history(unbroken))
    for part in ("models", "checkpoints"):
        assert_same(saved_tensors(tmp_path, part), saved_tensors(unbroken, part))


STATEFUL = ["methods=[afml, {name: fedavg-ft, reptile_after: 1}]"]


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return run(tmp_path_factory.mktemp("unbroken"), *STATEFUL)


def fail_in_round_4(folder, monkeypatch, spoil):
    load, loads = ImageDataset.load, iter(range(1 + 4 + 4 + 4 + 4))

    def load_then_spoil(people, index):
        someone = load(people, index)
        if next(loads, None) is None:
            spoil(someone)
        return someone

    with monkeypatch.context() as patch:
        patch.setattr(ImageDataset, "load", load_then_spoil)
        patch.setattr("fedpersonal.clients.node_factory.FEW_USERS", 0)  # so each round loads
        with pytest.raises(RunFailedError, match=r"afml, round 4: every user failed\. training-"):
            run(folder, *STATEFUL)


def test_a_nan_leaves_the_last_good_checkpoint(tmp_path, monkeypatch):
    fail_in_round_4(tmp_path, monkeypatch, lambda user: user.train.all.inputs.fill_(float("nan")))
    (path,) = (tmp_path / "checkpoints").iterdir()
    tensors, notes = storage.load_tensors(path, "")
    assert notes["done"] == 2 and all(tensor.isfinite().all() for tensor in tensors.values())


def test_a_failure_shows_in_the_folder_and_the_run_resumes(tmp_path, monkeypatch, unbroken):
    fail_in_round_4(tmp_path, monkeypatch, Mock(side_effect=OSError("the disk is away")))
    assert manifest(tmp_path)["status"] == "failed"
    assert "disk is away" in manifest(tmp_path)["error"] in (tmp_path / "error.txt").read_text()
    assert "because it failed: afml, round 4" in write_report(read_results(tmp_path)).read_text()
    kept = saved_tensors(tmp_path, "checkpoints")
    assert distance(kept, saved_tensors(unbroken, "checkpoints")) > 0

    run(tmp_path, *STATEFUL)
    assert user_rows(tmp_path) == user_rows(unbroken)
    assert not (tmp_path / "error.txt").exists()


def test_the_report_of_an_unfinished_run_says_so(tmp_path):
    with stopped_in_round(3):
        run(tmp_path, *STATEFUL)
    assert "0 of 2 trials" in write_report(read_results(tmp_path)).read_text()


def test_a_finished_folder_is_only_shown_whatever_the_runtime(finished):
    before = snapshot(finished)
    assert run(finished, "runtime.nodes=3") == finished
    assert snapshot(finished) == before


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("rounds=5", "rounds is 4 there and 5 here"),
        ("methods.afml.noise=false", "methods.afml.noise is True there and False here"),
        ("methods=[afml]", r"methods is \['fedavg-ft', .* there and \['afml'\] here"),
    ],
)
def test_a_folder_with_other_settings_is_left_alone(finished, override, message):
    before = snapshot(finished)
    with pytest.raises(BadInputError, match=f"holds a run with other settings: {message}"):
        run(finished, override)
    assert snapshot(finished) == before


@pytest.mark.parametrize("name", ["notes.txt", "config.yaml"])
def test_someone_elses_folder_is_left_alone(tmp_path, name):
    (tmp_path / name).write_text("mine")
    with pytest.raises(BadInputError, match="files that are not a run"):
        run(tmp_path)
    with pytest.raises(BadInputError, match="Not a directory"):
        run(tmp_path / name)
    assert snapshot(tmp_path) == {tmp_path / name: b"mine"}


def test_two_runs_cannot_write_one_folder(tmp_path):
    with locked(tmp_path), pytest.raises(BadInputError, match="another run is writing"):
        run(tmp_path)


@pytest.mark.parametrize(
    ("change", "message"),
    [({"format": 2}, "format version 2.*upgrade"), ({"data_hash": "0"}, "another copy of digits")],
)
def test_a_folder_from_a_later_version_or_other_data_is_not_resumed(tmp_path, change, message):
    about = manifest(run(tmp_path, "methods=[local]")) | {"status": "interrupted"} | change
    (tmp_path / "run.json").write_text(json.dumps(about))
    before = snapshot(tmp_path)
    with pytest.raises(BadInputError, match=message):
        run(tmp_path, "methods=[local]")
    assert snapshot(tmp_path) == before


@pytest.mark.parametrize("name", ["run.json", "users.csv", "history.jsonl"])
def test_a_damaged_record_is_named(tmp_path, name):
    path = run(tmp_path, "methods=[local]") / name
    path.write_bytes(path.read_bytes()[:100])
    with pytest.raises(BadInputError, match=f"{name} is missing or was changed"):
        read_results(tmp_path)


def test_only_a_model_loads_as_one(finished):
    for path in (finished / "users.csv", next(finished.glob("checkpoints/*"))):
        with pytest.raises(BadInputError, match="under a models/ folder"):
            load_model(path)


def test_a_diverging_trial_is_named_and_bars_no_other(tmp_path):
    sweep = "methods=[fedavg-ft]", "sweep.methods.fedavg-ft.local_rate=[0.1, 1e30, 0.2]"
    for again in (False, True):
        with pytest.raises(
            RunFailedError, match=r"\(local_rate 1e\+30\), round 1: .* other trials"
        ):
            run(tmp_path, *sweep, report=again)
    assert manifest(tmp_path)["status"] == "failed"
    assert {row["methods.fedavg-ft.local_rate"] for row in user_rows(tmp_path)} == {"0.1", "0.2"}
    assert "because it diverged" in (tmp_path / "report.html").read_text()


def test_a_personal_model_is_saved_at_the_epochs_that_judge_it(tmp_path):
    run(tmp_path, "methods=[{name: local, epochs: 1}]", "save_personal_models=unseen")
    path = next(tmp_path.glob("models/*/unseen/*"))
    assert storage.load_tensors(path, "")[1]["epochs"] == 1


def test_a_resumed_run_keeps_its_engine(tmp_path):
    settings = "methods=[fedavg-ft]", "runtime.nodes=2"
    with stopped_in_round(3):
        run(tmp_path, *settings)
    assert manifest(run(tmp_path, *settings, "runtime.engine=auto"))["layout"]["engine"] == "inline"
