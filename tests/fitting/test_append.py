"""`adapt --append`: a model from old and new rows, none of which counts twice."""

import shutil
from unittest.mock import patch

import numpy as np
import pandas as pd
import pytest
import torch
from fitting.making import floors_fit, table_rows, write
from helpers import snapshot
from PIL import Image

import fedpersonal
from fedpersonal import BadInputError, records
from fedpersonal.fitting import additions
from fedpersonal.fitting.api import train
from fedpersonal.fitting.overlap import stored_already
from fedpersonal.fitting.stored_rows import StoredRows

COLUMNS = {"user": "person", "label": "answer"}
NO_TRAINING = ["rounds=1", "methods=[{name: local, epochs: 1}]"]
# The two disagree, so that a model for both is of no use.
ROWS = [
    [*row[:5], "tall" if (float(row[1]) > 1.7) == (row[0] == "ann") else "short"]
    for row in table_rows(["ann", "bo"], 30)
]


@pytest.fixture(scope="module")
def fitted(tmp_path_factory):
    folder = tmp_path_factory.mktemp("append")
    return floors_fit(write(folder / "a.csv", ROWS), folder / "fit", **COLUMNS)


@pytest.fixture
def folder(fitted, tmp_path):
    return shutil.copytree(fitted, tmp_path / "fit")


def append(folder, rows):
    return fedpersonal.adapt(folder, write(folder.parent / "more.csv", rows), append=True)


def added(folder):
    return StoredRows(folder).counts(of_fit=False)


def outputs(folder, user):
    inputs = fedpersonal.encode(folder, write(folder.parent / "probe.csv", ROWS))
    return fedpersonal.load_model(folder, user)(inputs)


def test_appending_in_parts_gives_the_model_of_all_rows_at_once(folder, tmp_path):
    rows, other = table_rows(["new"], 40, 1), shutil.copytree(folder, tmp_path / "other")
    fedpersonal.adapt(other, write(tmp_path / "all.csv", rows))
    append(folder, rows[:15])
    assert not torch.allclose(outputs(folder, "new"), outputs(other, "new"))
    append(folder, rows[15:])
    assert torch.equal(outputs(folder, "new"), outputs(other, "new"))
    fedpersonal.adapt(folder, write(tmp_path / "anew.csv", rows[:7]))
    assert added(folder) == {"new": 7}


def test_a_user_of_the_fit_learns_from_old_and_new_rows_once(folder, capsys):
    more, bo = table_rows(["ann"], 20, 1), outputs(folder, "bo")
    with patch.object(additions, "adapt_users", wraps=additions.adapt_users) as making:
        assert list(append(folder, more)) == ["ann"]
    assert making.call_args.args[1].users[0].train_rows == 50
    once = outputs(folder, "ann")
    assert list(append(folder, more)) == list(append(folder, [*more, *ROWS[::-1]])) == ["ann"]
    assert "Left out 80 row(s) that the fit has already" in capsys.readouterr().out
    assert torch.equal(outputs(folder, "ann"), once) and torch.equal(outputs(folder, "bo"), bo)
    append(folder, [*ROWS, *more, *table_rows(["bo"], 3, 2)])
    assert added(folder) == {"ann": 20, "bo": 3}


def test_a_killed_append_goes_on_and_a_rebuilt_fit_keeps_it(folder, fitted):
    more, before = table_rows(["ann"], 20, 1), outputs(folder, "ann")
    with (
        patch.object(additions, "adapt_users", side_effect=KeyboardInterrupt),
        pytest.raises(KeyboardInterrupt),
    ):
        append(folder, more)
    assert torch.equal(outputs(folder, "ann"), before)
    append(folder, more)
    after = outputs(folder, "ann")
    assert added(folder) == {"ann": 20} and not torch.allclose(after, before)
    (folder / records.ROWS_OF_FIT).write_bytes(b"cut")
    with pytest.raises(BadInputError, match=r"fit\.parquet is damaged"):
        append(folder, more)
    floors_fit(fitted.parent / "a.csv", folder, **COLUMNS)
    assert torch.equal(outputs(folder, "ann"), after)


def test_damage_to_added_rows_is_noticed(folder):
    append(folder, table_rows(["ann"], 200, 1))
    content = bytearray((file := folder / records.ADDED_ROWS).read_bytes())
    content[len(content) // 3] ^= 1
    file.write_bytes(content)
    files = snapshot(folder)
    with pytest.raises(BadInputError, match=r"added\.parquet is missing or damaged"):
        append(folder, table_rows(["ann"], 5, 2))
    assert snapshot(folder) == files


def test_appended_labels_become_lags(tmp_path):
    chance = np.random.default_rng(0)
    rows = pd.DataFrame({"u": np.tile(["a", "b"], 30), "day": np.arange(60) // 2})
    rows = rows.assign(x=chance.normal(size=60), y=chance.normal(size=60))
    folder = floors_fit(rows[:40], tmp_path, "dataset.lags=2", user="u", label="y", time="day")
    wanted, last = fedpersonal.encode(folder, rows)[-2:], rows[-2:].drop(columns="y")
    assert not torch.allclose(fedpersonal.encode(folder, last), wanted)
    for part in rows[40:50], rows[30:58]:
        fedpersonal.adapt(folder, part, append=True)
    assert added(folder) == {"a": 9, "b": 9}
    assert torch.equal(fedpersonal.encode(folder, last), wanted)


def test_a_history_that_has_grown_and_lost_its_start(tmp_path):
    lines = [f"c{number}\n" for number in np.random.default_rng(0).integers(6, size=200)]
    (tmp_path / "in").mkdir()
    (tmp_path / "in/ann").write_text("".join(lines[:120]))
    folder = train(tmp_path / "in", {}, tmp_path / "fit", NO_TRAINING, report=False)
    for start, end in (0, 150), (40, 200), (40, 200):
        (tmp_path / "in/ann").write_text("".join(lines[start:end]))
        fedpersonal.adapt(folder, tmp_path / "in", append=True)
    stored = StoredRows(folder).of_users(["ann"], of_fit=True)["target"].to_pylist()
    assert [f"c{number - 1}\n" for number in stored] == lines[1:]


def test_images(tmp_path):
    chance = np.random.default_rng(0)

    def photograph(numbers):
        for number in numbers:
            (file := tmp_path / f"in/ann/{number % 2}/{number}.png").parent.mkdir(0o777, True, True)
            Image.fromarray(chance.integers(0, 255, (4, 4, 3), np.uint8)).save(file)

    photograph(range(12))
    folder = train(
        tmp_path / "in", {}, tmp_path / "fit", [*NO_TRAINING, "dataset.image_size=4"], False
    )
    photograph(range(12, 17))
    assert list(fedpersonal.adapt(folder, tmp_path / "in", append=True)) == ["ann"]
    assert added(folder) == {"ann": 5}


def test_honest_repeats_count_where_there_are_few_distinct_rows():
    def batch(seed, number=0):
        keys = np.random.default_rng(seed).integers(2, size=120)
        return pd.DataFrame({"user": np.arange(120) % 40, "key": keys, "batch": number, "time": 0})

    stored, honest = pd.concat([batch(0, 0), batch(1, 1)], ignore_index=True), batch(2)
    assert not stored_already(honest, stored, tokens=False).any()
    assert stored_already(batch(1), stored, tokens=False).all()
    grown = pd.concat([stored, honest], ignore_index=True)
    assert stored_already(grown, stored, tokens=False).tolist() == [True] * 240 + [False] * 120
    days = pd.DataFrame({"user": "ann", "time": np.arange(12) // 3, "batch": 0})
    days["key"] = days.time
    assert stored_already(days[3:], days[:9], tokens=False).tolist() == [True] * 6 + [False] * 3
    assert not stored_already(days[8:], days[:8], tokens=False).any()
