import pytest
from experiments.running import stopped_in_round
from helpers import history, manifest, run, snapshot, user_rows

from fedpersonal.config.files import read_experiment
from fedpersonal.errors import BadInputError
from fedpersonal.experiments.folder import RunFolder

pytestmark = pytest.mark.usefixtures("made_up_flops")

SWEPT = (
    "methods=[fedavg-ft, {name: local, epochs: 2, after: fedavg-ft}]",
    "sweep={dataset.zeta: [0.2, 0.8]}",
    "rounds=2",
)


def test_added_seeds_give_what_one_run_would_and_change_no_earlier_file(tmp_path):
    folder = run(tmp_path / "grown", *SWEPT, "seeds=5")
    before, rows = snapshot(folder / "models"), user_rows(folder)
    with stopped_in_round(2):
        run(folder, *SWEPT, "seeds=[1, 5]")
    run(folder, *SWEPT, "seeds=[0, 1, 5]")
    assert before.items() < snapshot(folder / "models").items()
    assert user_rows(folder)[: len(rows)] == rows
    whole = run(tmp_path / "whole", *SWEPT, "seeds=[0, 1, 5]")
    assert sorted(map(str, user_rows(folder))) == sorted(map(str, user_rows(whole)))
    assert sorted(r["train_loss"] or 0 for r in history(folder)) == sorted(
        r["train_loss"] or 0 for r in history(whole)
    )

    about, stored = manifest(folder), read_experiment(folder / "config.yaml")
    assert (about["status"], about["planned_cells"]) == ("finished", 12)
    assert [(t.number, t.seed, t.point) for t in stored.trials] == [
        (cell["number"], cell["seed"], cell["sweep"]) for cell in about["cells"]
    ]
    finished = snapshot(folder)
    run(folder, *SWEPT, "seeds=[0, 1, 5]")
    assert snapshot(folder) == finished


def test_a_run_that_dies_as_it_takes_a_seed_is_not_finished(tmp_path, monkeypatch):
    run(tmp_path, "methods=[nearest]")
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(RunFolder, "save_manifest", lambda folder: 1 / 0)
        run(tmp_path, "methods=[nearest]", "seeds=[0, 1]")
    run(tmp_path, "methods=[nearest]", "seeds=[0, 1]")
    assert {row["seed"] for row in user_rows(tmp_path)} == {"0", "1"}


@pytest.mark.parametrize(
    ("first", "then", "message"),
    [
        ([], ["seeds=[1, 2]"], "other settings: seeds"),
        ([], ["seeds=[0, 1]", "rounds=3"], "other settings: rounds"),
        (["privacy.epsilon=8"], ["seeds=[0, 1]"], "none is left for another seed"),
        (["privacy.epsilon=8"], ["seeds=[0, 1]", "added_seeds=[1]"], "none is left"),
    ],
)
def test_what_would_spoil_the_run_is_refused(first, then, message, tmp_path):
    settings = "methods=[fedavg-ft]", "rounds=1", *first
    before = snapshot(run(tmp_path, *settings))
    with pytest.raises(BadInputError, match=message):
        run(tmp_path, *settings, *then)
    assert snapshot(tmp_path) == before
