"""What a release stored still opens and resumes, and its programs and methods give its figures."""

import json
import shutil
import tarfile
from itertools import product
from pathlib import Path

import pytest
import torch
from helpers import history, manifest, matrix, saved_tensors, user_rows
from releases import program, scenarios
from typer.testing import CliRunner

import fedpersonal
from fedpersonal import cli
from fedpersonal.config.files import read_experiment
from fedpersonal.experiments.swap import files_of_run
from fedpersonal.fitting.api import train
from fedpersonal.methods import Method

ROUNDING = 2e-4


@pytest.fixture(scope="module", params=["207e003"])
def stored(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("release")
    with tarfile.open(Path(__file__).with_name(f"{request.param}.tar.xz")) as archive:
        archive.extractall(folder, filter="data")
    return folder


@pytest.fixture(autouse=True)
def expected(stored, monkeypatch):
    monkeypatch.chdir(stored)
    return json.loads((stored / "expected.json").read_text())


def assert_close(found, wanted, where=""):
    if isinstance(wanted, dict):
        assert list(found) == list(wanted), where
        for key in wanted:
            assert_close(found[key], wanted[key], f"{where}/{key}")
    elif isinstance(wanted, list):
        assert len(found) == len(wanted), where
        for at, pair in enumerate(zip(found, wanted, strict=True)):
            assert_close(*pair, f"{where}/{at}")
    elif isinstance(wanted, float):
        assert found == pytest.approx(wanted, rel=ROUNDING, abs=ROUNDING), where
    else:
        assert found == wanted, where


def assert_same_tensors(found, wanted):
    assert found.keys() == wanted.keys() and wanted
    torch.testing.assert_close(found, wanted, rtol=ROUNDING, atol=ROUNDING)


def assert_same_run(found, wanted):
    def scores(folder):
        return [row | {"value": float(row["value"])} for row in user_rows(folder)]

    def rounds(folder):
        """Who was stacked and what messages weigh, an exchange's too, is no part of a result."""
        unstable = "seconds", "stacked", "message_bytes_down", "message_bytes_up"
        costs = dict.fromkeys(["bytes_down", "bytes_up"])
        return [line | (costs if line["personal"] else {}) for line in history(folder, unstable)]

    assert manifest(found)["status"] == "finished"
    assert_close(scores(found), scores(wanted))
    assert_close(rounds(found), rounds(wanted))
    assert_same_tensors(saved_tensors(found), saved_tensors(wanted))
    for path in wanted.glob("sharing/*/ledger.csv"):
        moved = (found / path.relative_to(wanted)).read_text().splitlines()
        assert {line[2:] for line in moved} == {line[2:] for line in path.read_text().splitlines()}


@pytest.mark.parametrize("name", scenarios.RUNS)
def test_every_method_gives_the_releases_scores_and_weights(name, tmp_path):
    assert_same_run(scenarios.run(tmp_path, scenarios.RUNS[name]), Path("runs", name))


@pytest.mark.parametrize("name", ["runs/tokens", "runs/waves", "fits/classes"])
def test_a_folder_is_reported_again(name):
    result = CliRunner().invoke(cli.app, ["report", name])
    assert result.exit_code == 0, result.output
    page = Path(name, "report.html").read_text()
    assert all(trial["method"] in page for trial in manifest(Path(name))["cells"])


def test_every_saved_model_loads_whole_and_every_setting_is_still_known():
    files = [*Path("runs").glob("*/models/**/*.safetensors")]
    assert len(files) > 50
    for file in files:
        stored = {
            name.partition(":")[2]: tensor
            for name, tensor in saved_tensors(file.parent, ".").items()
            if name.startswith(file.name)
        }
        loaded = fedpersonal.load_model(file).state_dict()
        assert loaded and all(torch.equal(tensor, stored[name]) for name, tensor in loaded.items())
    for file in Path().glob("*/*/config.yaml"):
        assert read_experiment(file).trials


@pytest.mark.parametrize("name", scenarios.STOPPED)
def test_a_killed_run_resumes_and_ends_as_an_unbroken_one(name):
    folder = Path("stopped", name)
    assert manifest(folder)["status"] == "running"
    lines = (folder / "history.jsonl").read_text()
    scenarios.run(folder, scenarios.with_methods(scenarios.STOPPED[name][0]))
    assert (folder / "history.jsonl").read_text().startswith(lines)  # times and all: not run again
    assert_same_run(folder, Path("unbroken", name))


def test_real_nodes_go_on_from_their_shards_and_their_users_state():
    scenarios.on_nodes("stopped/federation", "stopped/on-nodes")
    assert_same_run(Path("stopped/on-nodes"), Path("unbroken/on-nodes"))
    for method in ("ditto", "advpl"):
        resumed, unbroken = (
            dict(fedpersonal.load_model(node, "training-001", method=method).state_dict())
            for node in ("stopped/federation/node-1", "unbroken/federation/node-1")
        )
        assert_same_tensors(resumed, unbroken)


def test_settings_are_written_as_they_were_since_their_hash_names_a_nodes_state(expected):
    for text in expected["settings"]:
        assert Method.resolve(json.loads(text)).model_dump_json() == text


@pytest.mark.parametrize("name", scenarios.FITS)
def test_a_fit_predicts_and_adapts_as_it_did(name, expected):
    data = scenarios.FITS[name][0]
    found = program.use_fit(f"fits/{name}", f"data/{data}", f"newcomers/{data}")
    for columns in (*found.values(), *expected[name].values()):
        if "file" in columns:  # where the images lay at the time
            columns["file"] = [Path(file).parts[-3:] for file in columns["file"]]
    assert_close(found, expected[name])


@pytest.mark.parametrize(
    ("name", "harm"),
    matrix(
        product(["classes", "quantity", "histories", "photos"], ["unfinished", "damaged"]),
        lambda *case: case in [("classes", "unfinished"), ("quantity", "damaged")],
    ),
)
def test_a_fit_that_is_not_whole_goes_on_with_the_same_command(name, harm, tmp_path):
    folder = shutil.copytree(f"fits/{name}", tmp_path / "fit")
    data, columns, settings = scenarios.FITS[name]
    if harm == "damaged":
        next(folder.glob("models/selected/*-bo.safetensors")).write_bytes(b"cut")
    else:
        earlier = {"status": "running", "cells": manifest(folder)["cells"][:2]}
        (folder / "run.json").write_text(json.dumps(manifest(folder) | earlier))
        shutil.rmtree(folder / "models/selected")
        (folder / "selection.csv").unlink()
    train(f"data/{data}", columns, folder, scenarios.SMALL_FIT | settings, report=False)

    def scores(folder):
        rows = [row for row in user_rows(folder) if row["method"] != "selected"]
        return [[row["method"], row["user"], float(row["value"])] for row in rows]

    assert_close(scores(folder), scores(Path("fits", name)))
    assert not any(fedpersonal.predict(folder, f"data/{data}")["note"])
    assert list(fedpersonal.adapt(folder, f"newcomers/{data}")) == ["flo"]


def test_a_fit_can_be_appended_to_once_it_is_updated(tmp_path):
    folder, name = shutil.copytree("fits/classes", tmp_path / "fit"), scenarios.FITS["classes"][0]
    with pytest.raises(fedpersonal.BadInputError, match="--update"):
        fedpersonal.adapt(folder, f"data/{name}", append=True)
    quick = ["rounds=1", "methods=[{name: local, epochs: 1}]"]
    train(f"data/{name}", {}, folder, quick, report=False, update=True)
    assert sorted(files_of_run(folder)) == sorted(
        file.relative_to(folder).as_posix()
        for file in folder.rglob("[!.]*.*")
        if file.is_file() and "earlier" not in file.parts
    )
    assert fedpersonal.adapt(folder, f"data/{name}", append=True) == {}


@pytest.mark.parametrize("name", program.STRATEGIES)
def test_a_plug_in_gives_what_it_gave_and_its_nodes_models_load(name, expected, tmp_path):
    assert_close(program.plug_in(name, tmp_path), expected[name])
    old = fedpersonal.load_model(f"plug-ins/{name}", "user 3", network=program.network(2))
    assert_close(old(program.rows(3, 99)[0]).tolist(), expected[name]["outputs"])
