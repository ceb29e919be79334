"""Which model `export` takes from a folder, what it refuses, and what it leaves behind."""

import json
import tarfile
from operator import itemgetter
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from exporting.exports import assert_predicts_as_the_fit, assert_same, diary, opened
from fitting.making import write
from helpers import matrix, user_rows
from PIL import Image
from releases import scenarios
from sites import together
from typer.testing import CliRunner

import fedpersonal
from fedpersonal import BadInputError, cli
from fedpersonal.exporting import forms
from fedpersonal.exporting.saved import saved_model
from fedpersonal.fitting.api import train
from fedpersonal.storage import read_table

COLUMNS = {"user": "person", "label": "mood"}


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    folder = tmp_path_factory.mktemp("release")
    with tarfile.open(Path(scenarios.__file__).with_name("207e003.tar.xz")) as archive:
        archive.extractall(folder, filter="data")
    return folder


def plain_rows():
    return diary()[["person", "sleep", "mood"]]


def contents(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


@pytest.mark.parametrize("name", matrix(scenarios.FITS, lambda name: name == "photos"))
def test_a_fit_of_the_first_release_is_exported(release, name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    fit, data = release / "fits" / name, release / "data" / scenarios.FITS[name][0]
    result = CliRunner().invoke(cli.app, ["export", str(fit), "--user", "bo"])
    assert result.exit_code == 0, result.output
    (export,) = Path("exports").iterdir()
    model, predicted = opened(export), pd.DataFrame(fedpersonal.predict(fit, data))
    predicted = predicted[predicted.user == "bo"]
    if name == "photos":
        assert_same(model.predict(list(predicted.file)), predicted)
    elif name == "histories":
        answers = model.predict(model.read(data / "bo.txt"))
        best = [max(answer["probabilities"].values()) for answer in answers]
        np.testing.assert_allclose(best, predicted.probability, atol=1e-4)
    elif name != "leaf":
        assert_same(model.predict(pd.read_csv(data).query("person == 'bo'")), predicted)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("run", "method"),
    [("digits", "afml"), ("digits", "forest"), ("tokens", "fedavg-ft"), ("waves", "fedmaml")],
)
def test_a_run_of_the_first_release_is_exported(release, run, method, tmp_path):
    folder = release / "runs" / run
    user = next(row["user"] for row in user_rows(folder) if row["population"] == "unseen")
    export = fedpersonal.export(folder, user, method=method, out=tmp_path)
    rows = torch.rand(70, *json.loads((export / "model.json").read_text())["inputs"][0]["shape"])
    rows = (5 * rows).long() if run == "tokens" else rows
    wanted = fedpersonal.load_model(folder, user, method=method)(rows).detach()
    session = opened(export).session
    (found,) = session.run(None, {session.get_inputs()[0].name: rows.numpy()})
    np.testing.assert_allclose(
        found, wanted[:, 0] if run == "waves" else wanted.softmax(1), atol=1e-4
    )


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["vgg", "lstm"])
def test_the_papers_networks_are_exported(name, tmp_path):
    scenarios.write_data(tmp_path, ["ann", "bo"])
    data = tmp_path / ("photos" if name == "vgg" else "histories")
    if name == "vgg":  # in colour, and with 16 bits
        Image.new("RGBA", (9, 5), "#f008").save(data / "bo/dark/red.png")
        for label in ("dark", "light"):
            Image.fromarray(np.uint16([[9, 9000], [70, 300]])).save(data / f"bo/{label}/deep.png")
    settings = ["methods=[]", "rounds=2", f"model={name}", "dataset.image_size=8"]
    fit = train(data, {}, tmp_path / "fit", settings, report=False)
    model = opened(fedpersonal.export(fit, "bo", out=tmp_path / "export"))
    predicted = pd.DataFrame(fedpersonal.predict(fit, data)).query("user == 'bo'")
    rows = list(predicted.file) if name == "vgg" else model.read(data / "bo.txt")
    best = model.run(rows)["probabilities"].max(1)
    np.testing.assert_allclose(best, predicted.probability, atol=1e-4)


def test_a_model_that_counts_is_refused_with_the_best_other_and_both_scores(release, tmp_path):
    folder = release / "runs/tokens"
    rows = [row for row in user_rows(folder) if row["population"] == "unseen"]
    scores = {row["method"]: float(row["value"]) for row in rows}  # the last are the judged ones
    validation = {
        label: np.mean([float(row["value"]) for row in read_table(file)])
        for label in ("fedavg-ft", "fedmaml", "advpl")
        for file in folder.glob(f"validation/???-{label}.csv")
    }
    best = max(validation, key=validation.get)
    with pytest.raises(BadInputError) as refusal:
        fedpersonal.export(folder, rows[0]["user"], method="ngram", out=tmp_path / "export")
    assert str(refusal.value).endswith(
        f"its accuracy is {scores[best]:.1%}, and this model's {scores['ngram']:.1%}. "
        f"To take it, give --method {best}"
    )
    assert not (tmp_path / "export").exists()


def test_a_method_that_the_blend_lacks_is_made_again_as_it_was_scored(tmp_path, monkeypatch):
    monkeypatch.setattr("fedpersonal.methods.blend.method.MIN_SHARE", 0.34)
    (rows := plain_rows()).to_csv(data := tmp_path / "rows.csv", index=False)
    fit = train(data, COLUMNS, tmp_path / "fit", ["methods=[mixed, gp]"], report=False)
    splits = pd.read_csv(fit / "splits.csv")
    test, before = rows[(splits.user == "bo") & (splits.split == "test")], contents(fit)
    targets = torch.tensor([["high", "low", "mid"].index(label) for label in test.mood])
    scores = {
        row["method"]: float(row["value"])
        for row in user_rows(fit)
        if (row["user"], row["metric"]) == ("bo", "log-loss")
    }
    notes = {}
    for method, score in scores.items():
        saved = saved_model(fit, "bo", method)
        logits, notes[method] = saved.model(fedpersonal.encode(fit, test)), saved.note
        assert torch.nn.functional.cross_entropy(logits, targets) == pytest.approx(score, abs=1e-4)
    remade = next(method for method, note in notes.items() if "the data of the fit" in note)
    data.unlink()
    assert "stored rows" in saved_model(fit, "bo", remade).note
    assert contents(fit) == before


@pytest.mark.parametrize(
    ("folder", "arguments", "message"),
    [
        ("nowhere", {}, "is no folder"),
        ("data", {}, "has no shared model"),
        ("fits/classes", {"user": "BO"}, "has no user 'BO'; did you mean 'bo'"),
        ("fits/classes", {"user": "bo", "method": "lokal"}, "did you mean `local`"),
        ("fits/classes", {"method": "local"}, "name one with --user"),
        ("runs/digits", {"user": "unseen-000"}, "name a `method`"),
        ("runs/digits", {"user": "training-000", "method": "afml"}, "save_personal_models"),
        ("fits/classes", {"out": "data"}, "holds other files"),
        ("fits/classes", {"out": "expected.json"}, "is a file"),
    ],
)
def test_bad_input_is_named(release, monkeypatch, folder, arguments, message):
    monkeypatch.chdir(release)
    with pytest.raises(BadInputError, match=message):
        fedpersonal.export(folder, **arguments)
    assert not Path("exports").exists()


def test_a_wrong_graph_is_not_kept(release, tmp_path, monkeypatch):
    """It stops at the depth that some rows need, as a trace would."""
    monkeypatch.setattr(forms, "_depth", lambda trees: 1)
    with pytest.raises(BadInputError, match=r"on made-up rows ONNX is off by .*--method"):
        fedpersonal.export(release / "runs/digits", "unseen-000", method="forest", out=tmp_path)
    assert not any(tmp_path.iterdir())


@pytest.mark.exhaustive
def test_an_earlier_export_is_replaced_and_other_files_stay(release, tmp_path):
    fedpersonal.export(release / "fits/photos", "bo", out=tmp_path)
    (tmp_path / "example-of-mine.png").write_text("mine")
    fedpersonal.export(release / "fits/classes", out=tmp_path)
    files = json.loads((tmp_path / "model.json").read_text())["files"]
    assert {file.name for file in tmp_path.iterdir()} == {*files, "example-of-mine.png"}


@pytest.mark.exhaustive
def test_a_site_that_is_one_user_and_lacks_a_column_is_exported(tmp_path):
    files = {
        name: write(
            tmp_path / f"{name}.csv",
            [pick(row) for row in together.rows(at)],
            pick(together.HEADER),
        )
        for at, (name, pick) in enumerate(
            {"north": itemgetter(1, 2, 3), "south": itemgetter(1, 3)}.items()
        )
    }
    together.Together(tmp_path, files, columns={"label": "answer"}).run()
    export = fedpersonal.export(tmp_path / "south", "south", out=tmp_path / "export")
    assert_predicts_as_the_fit(export, tmp_path / "south", pd.read_csv(files["south"]))
    with pytest.raises(BadInputError, match="an organizer's"):
        fedpersonal.export(tmp_path / "server", "south")


@pytest.mark.exhaustive
def test_a_nodes_model_and_one_file_of_a_run_are_exported(release, tmp_path):
    node = release / "unbroken/federation/node-1"
    export = fedpersonal.export(node, "training-001", method="ditto", out=tmp_path)
    rows, model = (
        torch.rand(3, 1, 8, 8),
        fedpersonal.load_model(node, "training-001", method="ditto"),
    )
    found = opened(export).run(rows.numpy())["probabilities"]
    np.testing.assert_allclose(found, model(rows).softmax(1).detach(), atol=1e-4)
    (file,) = release.glob("runs/tokens/models/000-*/unseen/*.safetensors")
    assert saved_model(file, None, None).kind == "tokens"


@pytest.mark.exhaustive
def test_a_network_that_branches_on_its_rows_is_refused_for_a_model_without_one(tmp_path):
    settings = ["model=exporting.exports:branching", "rounds=2", "methods=[mixed]"]
    fit = train(plain_rows(), COLUMNS, tmp_path / "fit", settings, report=False)
    with pytest.raises(BadInputError, match=r"PyTorch cannot write it .* give --method mixed$"):
        fedpersonal.export(fit, "bo", method="local", out=tmp_path / "export")
