"""A fit of histories, frozen and learning from each token."""

import csv
import io
import json

import pytest
from fitting.making import table_rows, write
from helpers import snapshot
from typer.testing import CliRunner

import fedpersonal
from fedpersonal import BadInputError, cli, records
from fedpersonal.fitting.api import train
from fedpersonal.report.diagnostics import KEPT, LEARNING, Diagnostics

OLD = {"ann": ["ls", "make", "vi a.c"], "bo": ["ls", "git pull", "make", "top"]}
NEW = ["cd new", "cargo test"]


def write_histories(folder, histories):
    folder.mkdir()
    for user, lines in histories.items():
        (folder / user).write_text("\n".join(lines))
    return folder


@pytest.fixture(scope="module")
def fitted(tmp_path_factory):
    """Each user's test rows are a habit that its train and validation rows lack."""
    root = tmp_path_factory.mktemp("histories")
    histories = {user: (lines * 60)[:161] + NEW * 20 for user, lines in OLD.items()}
    data = write_histories(root / "data", histories)
    return train(data, {}, root / "fit", ["methods.shared.steps=20"], report=False)


def test_histories_need_no_network_and_pool_no_rows(fitted):
    manifest = json.loads((fitted / "run.json").read_text())
    labels = [trial["method"] for trial in manifest["cells"]]
    assert labels == ["shared", "local", "context-mixing", "selected"]
    assert not any(trial["error"] for trial in manifest["cells"])
    assert not list(fitted.rglob("ledger.csv"))
    assert fedpersonal.encode(fitted, fitted.parent / "data").shape == (402, 64)


def test_the_reported_learning_score_is_that_of_predict(fitted, tmp_path):
    scores = Diagnostics.model_validate_json((fitted / records.DIAGNOSTICS).read_text()).scores
    assert scores[KEPT].by_row["accuracy"].value == 0
    assert 0.8 < scores[LEARNING].by_row["accuracy"].value <= 38 / 40
    later = write_histories(tmp_path / "later", dict.fromkeys(OLD, NEW * 20))
    assert fedpersonal.predict(fitted, later, learn=True)["prediction"][10:40] == NEW[::-1] * 15


@pytest.mark.parametrize("user", ["ann", "a stranger"])
def test_a_new_line_is_predicted_only_when_learning_and_no_model_changes(fitted, tmp_path, user):
    later, before = write_histories(tmp_path / "later", {user: NEW * 8}), snapshot(fitted)

    def answers(*flags):
        done = CliRunner().invoke(cli.app, ["predict", str(fitted), str(later), *flags])
        return [row["prediction"] for row in csv.DictReader(io.StringIO(done.stdout))]

    learning, frozen = answers("--learn"), answers()
    assert learning[0] != NEW[1] and learning[-6:] == NEW[::-1] * 3
    assert len(frozen) == 16 and not set(frozen) & set(NEW)
    assert snapshot(fitted) == before


def test_a_newcomer_gets_its_own_counts(fitted, tmp_path):
    habit = ["top", "vi a.c", "git pull"]
    fedpersonal.adapt(fitted, write_histories(tmp_path / "new", {"cy": habit * 20}))
    later = write_histories(tmp_path / "later", {"cy": habit[:2]})
    assert fedpersonal.predict(fitted, later)["prediction"] == habit[1:]


def test_a_table_cannot_be_learned_from_in_this_way(tmp_path):
    table = write(tmp_path / "people.csv", table_rows())
    columns = {"user": "person", "label": "answer"}
    folder = train(table, columns, tmp_path / "fit", ["methods=[]"], report=False)
    with pytest.raises(BadInputError, match="--learn is for tokens"):
        fedpersonal.predict(folder, table, learn=True)
