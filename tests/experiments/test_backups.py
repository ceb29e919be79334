"""Users' state beside a checkpoint is restored whole, or the run says why it cannot be."""

import sqlite3
from contextlib import closing

import pytest
from experiments.running import assert_same_run, stopped_in_round
from helpers import manifest, run

from fedpersonal.errors import BadInputError
from fedpersonal.experiments import backups
from fedpersonal.storage import save_tensors

pytestmark = pytest.mark.usefixtures("made_up_flops")

DITTO = "methods=[ditto]"


@pytest.fixture
def database(tmp_path):
    with stopped_in_round(4):
        run(tmp_path / "stopped", DITTO)
    return tmp_path / "stopped/checkpoints/000-ditto.sqlite"


def execute(path, statement):
    with closing(sqlite3.connect(path)) as database, database:
        database.execute(statement)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda path: execute(path, "UPDATE states SET state = zeroblob(99)"), "is damaged"),
        (lambda path: path.write_bytes(path.read_bytes()[:5000]), "is damaged"),
        (lambda path: path.write_text("something else" * 20), "is damaged"),
        (lambda path: path.unlink(), "is missing"),
        (lambda path: path.write_bytes(b""), "is missing or empty"),
        (lambda path: execute(path, "PRAGMA user_version = 2"), "upgrade fedpersonal"),
    ],
)
def test_state_that_cannot_be_read_is_named(database, change, cause):
    change(database)
    with pytest.raises(BadInputError, match=f"000-ditto.sqlite .*{cause}"):
        run(database.parents[1], DITTO)


def test_batches_of_any_size_restore_everyone(database, tmp_path, monkeypatch):
    unbroken = run(tmp_path / "unbroken", DITTO)
    monkeypatch.setattr(backups, "BYTES_AT_ONCE", 0)
    monkeypatch.setattr(backups, "MIN_USERS_AT_ONCE", 3)
    assert_same_run(run(database.parents[1], DITTO), unbroken)


def test_a_resumed_run_keeps_its_nodes(tmp_path):
    with stopped_in_round(4):
        run(tmp_path / "stopped", DITTO, "runtime.nodes=3")
    resumed = run(tmp_path / "stopped", DITTO, "runtime.nodes=null")
    assert manifest(resumed)["layout"]["nodes"] == 3
    assert_same_run(resumed, run(tmp_path / "unbroken", DITTO, "runtime.nodes=3"))


def test_a_deleted_checkpoint_takes_its_users_state_with_it(database, tmp_path):
    execute(database, "UPDATE states SET user = user || ' of an earlier attempt'")
    database.with_suffix(".safetensors").unlink()
    save_tensors(database.with_suffix("") / "old.safetensors", {}, {"user": "of the first release"})
    assert_same_run(run(database.parents[1], DITTO), run(tmp_path / "unbroken", DITTO))
