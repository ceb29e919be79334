"""A method that fails costs the others nothing, and goes on once it is mended."""

from unittest.mock import patch

import pytest
from experiments.running import assert_same_run, command, outside, stopped_in_round
from helpers import TINY, as_flags, history, manifest, run, user_rows

from experiments import outside as module
from fedpersonal.errors import RunFailedError
from fedpersonal.report.problems import problems
from fedpersonal.report.results import read_results
from fedpersonal.report.tables import all_tables

SETTINGS = [
    f"methods=[{{name: '{outside('Fragile')}', label: fragile}}, fedavg-ft,"
    " {name: local, label: follower, epochs: 2, after: fragile}]",
    "evaluation.populations=[unseen]",
]
WAITS = "follower: it starts from `fragile`, which has no model"


def broken(step):
    return patch.object(module, "BROKEN", {step})


def tables(folder):
    return all_tables(read_results(folder), ["unseen"])


def of_method(lines, label):
    return [line for line in lines if line["method"] == label]


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return run(tmp_path_factory.mktemp("unbroken"), *SETTINGS)


@pytest.mark.parametrize(
    ("step", "message"),
    [
        ("init", "fragile: `init` failed. KeyError: 'a bug in init'"),
        ("client_update", "fragile, round 4: every user failed. training-"),
        ("server_update", "fragile: `server_update` failed. KeyError: 'a bug in server_update'"),
        ("personalize", "fragile, round 2: every user failed. validation-"),
    ],
)
def test_the_others_finish_and_the_mended_method_goes_on(step, message, tmp_path, unbroken):
    with broken(step), pytest.raises(RunFailedError, match=f"{message}.*other trials are done"):
        run(tmp_path, *SETTINGS)
    failed, _, follower = manifest(tmp_path)["cells"]
    assert f"a bug in {step}" in failed["error"] and follower["error"] == WAITS
    assert user_rows(tmp_path) == of_method(user_rows(unbroken), "fedavg-ft")
    before = history(tmp_path, without=())

    assert_same_run(run(tmp_path, *SETTINGS), unbroken, order=sorted)
    assert not (tmp_path / "error.txt").exists()
    trials = sorted(manifest(tmp_path)["cells"], key=lambda trial: trial["number"])
    assert trials == manifest(unbroken)["cells"]
    assert tables(tmp_path) == tables(unbroken)
    after = history(tmp_path, without=())  # times and all: these were not run again
    assert of_method(after, "fedavg-ft") == of_method(before, "fedavg-ft")
    if step.endswith("_update"):
        assert of_method(after, "fragile")[:2] == of_method(before, "fragile")[:2]


def test_the_command_exits_with_1_and_leaves_a_whole_report(tmp_path):
    with broken("client_update"):
        result = command("run", *as_flags([*TINY, *SETTINGS]), "--out", tmp_path)
    assert result.exit_code == 1
    assert all(part in result.stderr for part in ("a bug in client_update", WAITS, "report.html"))
    page = (tmp_path / "report.html").read_text()
    assert "Left out, because it failed: fragile, round 4" in page
    assert "Left out: follower: it starts from “fragile”, which has no model" in page
    assert "fedavg-ft" in (tmp_path / "tables/scores-unseen.csv").read_text() and "<img " in page


def test_one_command_finishes_a_run_that_failed_and_was_stopped(tmp_path, unbroken):
    with broken("server_update"), stopped_in_round(4):  # that of fedavg-ft
        run(tmp_path, *SETTINGS)
    assert [trial["retry"] for trial in manifest(tmp_path)["cells"]] == [True]
    assert_same_run(run(tmp_path, *SETTINGS), unbroken, order=sorted)


def test_failing_again_repeats_no_record(tmp_path):
    found = []
    for _ in range(2):
        with broken("server_update"), pytest.raises(RunFailedError):
            run(tmp_path, *SETTINGS)
        found.append((sorted(map(str, history(tmp_path))), len(manifest(tmp_path)["cells"])))
    assert found[0] == found[1]


def test_one_that_diverged_is_not_run_again_and_its_follower_says_so(tmp_path, unbroken):
    found = []
    for _ in range(2):
        with pytest.raises(RunFailedError, match=f"fragile, round 1: .*{WAITS}"):
            run(tmp_path, *SETTINGS, "methods.fragile.local_rate=1e30")
        found.append([trial["method"] for trial in manifest(tmp_path)["cells"]])
    assert found == [["fragile", "fedavg-ft", "follower"]] * 2
    assert user_rows(tmp_path) == of_method(user_rows(unbroken), "fedavg-ft")
    diverged, waiting = problems(read_results(tmp_path))
    assert diverged.startswith("Left out, because it diverged") and waiting == f"Left out: {WAITS}"
