"""Small inputs that release 207e003 misread, and a fit's folder that has come to harm."""

import errno
import json
import resource
import shutil
import subprocess
import sys
import tracemalloc
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
from fitting.making import quick_fit, read, read_table, write
from helpers import snapshot
from typer.testing import CliRunner

import fedpersonal
from fedpersonal import BadInputError, cli, storage
from fedpersonal.fitting.api import train
from fedpersonal.fitting.output import write_predictions
from fedpersonal.report.fit.answer import answer
from fedpersonal.report.results import read_results

CASES = Path(__file__).with_name("cases")
BASE, COLUMNS = CASES / "base.csv", {"user": "person", "label": "answer"}


def command(*arguments):
    return CliRunner().invoke(cli.app, list(map(str, arguments)))


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return quick_fit(BASE, tmp_path_factory.mktemp("base"), **COLUMNS)


@pytest.fixture
def copy(base, tmp_path):
    return shutil.copytree(base, tmp_path / "fit")


def test_check_says_what_was_understood_and_writes_nothing(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    columns = "--user", "Subject", "--label", "Reaction", "--check"
    for time in ((), ("--time", "Days")):
        shown = command("fit", CASES / "days.csv", *columns, *time).output
        assert "Numbers:    Days" in shown and "rownames: it counts the rows" in shown
    assert not list(tmp_path.iterdir())


def test_row_names_and_spellings_of_a_label():
    named, plain = (read(CASES / f, user="user", label="y") for f in ("row-names.tsv", "ids.csv"))
    assert named.book.types == plain.book.types and named.source.users[0] == "301"
    assert read_table(CASES / "labels-0-1-1.00.csv").book.labels == ["0", "1"]


def test_the_verdict_warns_of_test_rows_that_repeat_train_rows(base, tmp_path):
    folder = quick_fit(CASES / "duplicates.csv", tmp_path, **COLUMNS)
    repeats = json.loads((folder / "repeats.json").read_text())
    assert repeats["repeated"] > 0.8 * repeats["test_rows"]
    assert 0.25 < repeats["score_without"] < 0.75
    assert "test rows repeat train rows" in answer(read_results(folder))[0]
    assert "repeat train" not in "".join(answer(read_results(base)))


def test_users_who_are_only_in_leafs_test_folder_are_unseen(tmp_path):
    x = np.random.default_rng(0).normal(size=(5, 20, 2))
    for part, users in (("train", range(3)), ("test", range(3, 5))):
        own = {f"w{u}": {"x": x[u].tolist(), "y": (1 * (x[u, :, 0] > 0)).tolist()} for u in users}
        storage.replace_file(tmp_path / "in" / part / "a.json", json.dumps({"user_data": own}))
    folder = quick_fit(tmp_path / "in", tmp_path / "fit")
    rows = storage.read_table(folder / "users.csv")
    assert {row["user"] for row in rows if row["population"] == "unseen"} == {"w3", "w4"}
    assert "For unseen users" in answer(read_results(folder))[-1]


def test_an_id_with_a_point_looks_like_the_known_user(tmp_path):
    folder = quick_fit(CASES / "ids.csv", tmp_path, user="user", label="y")
    shown = command("predict", folder, CASES / "ids-new.csv").stderr
    assert "`302.0` looks like the known user `302`" in shown and "adapt" not in shown
    with pytest.raises(BadInputError, match="no new user"):
        fedpersonal.adapt(folder, CASES / "ids-new.csv")


def test_percentages_and_fractions_are_never_mixed_up(base, tmp_path):
    folder = quick_fit(CASES / "percent.csv", tmp_path, **COLUMNS)
    with pytest.raises(BadInputError, match=r"column `x0`: '0.7' may be a fraction"):
        fedpersonal.predict(folder, CASES / "predict-percent.csv")
    with pytest.raises(BadInputError, match="column `x0`: '70%' is a percentage"):
        fedpersonal.predict(base, CASES / "predict-percent.csv")


def test_predictions_line_up_and_say_what_was_missing(base):
    notes = fedpersonal.predict(base, CASES / "predict-blank-row.csv")["note"]
    assert ["the row is empty" in note for note in notes] == [False, True, False]
    notes = fedpersonal.predict(base, CASES / "predict-empty-number.csv")["note"]
    assert [note.count("filled in") for note in notes] == [2, 1, 0, 0]
    shown = command("predict", base, CASES / "predict-user-renamed.csv").stderr
    assert "`person` is missing" in shown and "adapt" not in shown


def test_adapting_takes_another_spelling_of_a_label(copy, tmp_path, capsys):
    (path := tmp_path / "a.csv").write_text((CASES / "newcomer.csv").read_text().upper())
    assert list(fedpersonal.adapt(copy, path)) == ["N1"]
    assert "Left out" not in capsys.readouterr().out


def test_a_fits_encoding_serves_for_files_that_are_not_unicode(tmp_path):
    text, path = BASE.read_text().replace("u0", "Иван"), tmp_path / "a.csv"
    path.write_text(text, "cp1251")
    folder = quick_fit(path, tmp_path / "fit", "dataset.encoding=cp1251", **COLUMNS)
    for encoding in ("cp1251", "utf-8"):
        path.write_text(text, encoding)
        assert set(fedpersonal.predict(folder, path)["note"]) == {""}


def test_a_forest_of_many_classes_is_grown_in_little_memory(tmp_path):
    rows = [["ann", n * n % 101, n % 89, f"c{n % 300}"] for n in range(700)]
    path = write(tmp_path / "a.csv", rows, ["person", "x", "y", "answer"])
    tracemalloc.start()
    settings = ["rounds=2", "model=mlp", "methods.local.epochs=2", "methods.fine-tuned.epochs=1"]
    train(path, COLUMNS, tmp_path / "fit", [*settings, "methods.forest.trees=40"], report=False)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 50e6


HARM = {
    "deleted": Path.unlink,
    "halved": lambda file: file.write_bytes(file.read_bytes()[: file.stat().st_size // 2]),
    "zeroed": lambda file: file.write_bytes(file.read_bytes()[:-8] + bytes(8)),
}


@pytest.mark.parametrize(
    ("pattern", "harm"),
    [
        *(("models/selected/*-u0.safetensors", harm) for harm in HARM),
        ("validation/*-shared.csv", "halved"),
        ("models/*-shared/shared.safetensors", "zeroed"),
        ("models/selected/frozen-*.safetensors", "zeroed"),
        ("checkpoints/blend-*.safetensors", "deleted"),
    ],
)
def test_a_damaged_file_is_named_and_rebuilt(pattern, harm, base, copy):
    HARM[harm](file := next(copy.glob(pattern)))
    with pytest.raises(
        BadInputError, match=f"{file.name} is (missing|damaged).*; run `fedpersonal fit"
    ):
        fedpersonal.predict(copy, BASE)
        fedpersonal.adapt(copy, CASES / "newcomer.csv")
    if harm == "zeroed":
        with pytest.raises(BadInputError, match="is damaged"):
            fedpersonal.load_model(file)
    quick_fit(BASE, copy, **COLUMNS)
    assert fedpersonal.predict(copy, BASE) == fedpersonal.predict(base, BASE)
    assert list(fedpersonal.adapt(copy, CASES / "newcomer.csv")) == ["n1"]


def test_a_fit_that_an_earlier_release_read_otherwise_does_not_resume(copy):
    def begun_earlier(**changes):
        for name, keys in (("codebook", {"format": 1} | changes), ("run", {"status": "running"})):
            path = copy / f"{name}.json"
            path.write_text(json.dumps(json.loads(path.read_text()) | keys))

    begun_earlier()
    quick_fit(BASE, copy, **COLUMNS)
    begun_earlier(labels=["YES", "no", "yes"])
    with pytest.raises(BadInputError, match="earlier fedpersonal, which read the label"):
        quick_fit(BASE, copy, **COLUMNS)


def test_predictions_are_not_written_over_a_fit(copy):
    before = snapshot(copy)
    for name in ("selection.csv", "validation/new.csv", "models/../run.json"):
        assert "belongs to the run" in command("predict", copy, BASE, "--out", copy / name).stderr
    assert snapshot(copy) == before
    assert command("predict", copy, BASE, "--out", copy / "predictions.csv").exit_code == 0


def test_a_failed_write_names_its_file(base, tmp_path):
    with patch("os.fsync", side_effect=OSError(errno.ENOSPC, "No space left")):
        result = command("predict", base, BASE, "--out", tmp_path / "p.csv")
    assert result.exit_code == 1 and f"cannot write {tmp_path / 'p.csv'}" in result.stderr


@pytest.mark.slow
def test_output_that_is_cut_short_fails(base, tmp_path):
    with (tmp_path / "p.csv").open("w") as out:
        result = subprocess.run(
            [sys.executable, "-u", "-m", "fedpersonal", "predict", base, BASE],
            stdout=out,
            stderr=subprocess.PIPE,
            preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (1024, 1024)),
        )
    assert result.returncode == 1 and b"cannot write the standard output" in result.stderr


def test_an_escape_character_does_not_reach_the_terminal(tmp_path, capsys):
    (path := tmp_path / "a.csv").write_text(BASE.read_text().replace("yes", "\x1b[2Jyes"))
    for label in ("answer", "x\x1b"):
        shown = command("fit", path, "--user", "person", "--label", label, "--check").output
        assert "\x1b" not in shown and "\\x1b" in shown
    folder = quick_fit(path, tmp_path / "fit", **COLUMNS)
    with patch.object(sys.stdout, "isatty", return_value=True):
        write_predictions(fedpersonal.predict(folder, path), None)
    shown = capsys.readouterr().out
    assert "\x1b" not in shown and "\\x1b[2Jyes" in shown
