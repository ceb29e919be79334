"""The example of a method of one's own, copied elsewhere. end_to_end/ has the other engines."""

import pytest
from experiments.running import (
    FEDPROX,
    MINE,
    assert_same_run,
    beside_fedprox,
    command,
    stopped_in_round,
)
from helpers import (
    TINY,
    as_flags,
    assert_same,
    distance,
    history,
    manifest,
    run,
    saved_tensors,
    user_rows,
)

from fedpersonal.config.files import read_experiment
from fedpersonal.experiments.tuning import tune
from fedpersonal.storage import read_table

AS_THE_DOCS_SAY = 'methods=[{name: "mine:FedProx", mu: 0.1}]'


@pytest.fixture(scope="module", autouse=True)
def finished(tmp_path_factory):
    with beside_fedprox(tmp_path_factory.mktemp("mine")) as folder:
        result = command("run", *as_flags([*TINY, AS_THE_DOCS_SAY]), "--out", "run")
        assert result.exit_code == 0, result.output
        yield folder / "run"


def weights(folder):
    return {key.rpartition(":")[2]: tensor for key, tensor in saved_tensors(folder).items()}


def test_it_has_under_40_lines():
    assert len(FEDPROX.read_text().splitlines()) < 40


def test_it_is_in_the_report(finished):
    assert "mine:FedProx" in (finished / "report.html").read_text()
    (row,) = read_table(finished / "tables/scores-unseen.csv")
    assert row["Method"] == "mine:FedProx" and float(row["Pers.2"]) > 0


def test_it_stacks_and_gives_what_it_gives_one_by_one(finished, tmp_path):
    assert manifest(finished)["cells"][0]["stacking"].startswith("stacked")
    assert [line["stacked"] for line in history(finished)] == [4] * 4
    run(tmp_path, AS_THE_DOCS_SAY, "runtime.stack_users=false")
    assert manifest(tmp_path)["cells"][0]["stacking"] == "one by one: runtime.stack_users is off"
    assert [line["stacked"] for line in history(tmp_path)] == [0] * 4
    assert_same(weights(tmp_path), weights(finished), 1e-5)


def test_it_resumes(finished, tmp_path):
    with stopped_in_round(4):
        run(tmp_path, AS_THE_DOCS_SAY)
    before = history(tmp_path, without=())
    assert_same_run(run(tmp_path, AS_THE_DOCS_SAY), finished)
    assert history(tmp_path, without=())[:2] == before[:2]  # times and all: not run again


def test_with_mu_0_it_is_fedavg(finished, tmp_path):
    without = run(tmp_path / "mu 0", AS_THE_DOCS_SAY, "methods.mine:FedProx.mu=0")
    plain = run(tmp_path / "fedavg", "methods=[{name: fedavg-ft}]")
    assert_same(weights(without), weights(plain), 1e-6)  # their layouts in memory differ
    assert [row["value"] for row in user_rows(without)] == [r["value"] for r in user_rows(plain)]
    assert distance(weights(finished), weights(plain)) > 1e-3


def test_mu_is_tuned(tmp_path):
    pytest.importorskip("optuna")
    tuned = read_experiment(
        tune(read_experiment(None, [*TINY, f"methods=[{MINE}]"]), 3, 2, tmp_path)
    )
    trials = list(read_table(tmp_path / "trials.csv"))
    assert len({row["settings"].partition(",")[0] for row in trials}) > 1
    best = max(trials, key=lambda row: float(row["validation"]))
    assert best["settings"].startswith(f"mu {tuned.methods[0].mu:g},")
    assert tuned.methods[0].name == "mine:FedProx"
