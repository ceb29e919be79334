"""The time left, by a clock that only the work moves."""

import re
from contextlib import suppress
from types import SimpleNamespace

import pytest
from experiments.running import stopped_in_round
from helpers import run

from fedpersonal.errors import RunFailedError
from fedpersonal.experiments import time_left
from fedpersonal.experiments.evaluation import Evaluation
from fedpersonal.experiments.rounds import Rounds
from fedpersonal.experiments.terminal import watching_progress

pytestmark = pytest.mark.usefixtures("made_up_flops")

# The seconds of a round, and of scoring a user.
COSTS = {"fedavg-ft": (50, 1), "fedper": (1, 2), "nearest": (0, 30)}


@pytest.fixture
def shown(monkeypatch):
    """Runs, and returns for each line whether it is a bound, its seconds, and the true ones."""
    now, one_round, serve = [0], Rounds._round, Evaluation._serve

    def timed_round(rounds, number, validate):
        now[0] += COSTS[rounds.trial.method.label][0] * (1 + 3 * validate)
        return one_round(rounds, number, validate)

    def timed_serve(evaluation, role, batch, validates):
        now[0] += COSTS[evaluation.rounds.trial.method.label][1] * len(batch)
        serve(evaluation, role, batch, validates)

    monkeypatch.setattr(time_left, "time", SimpleNamespace(monotonic=lambda: now[0]))
    monkeypatch.setattr(Rounds, "_round", timed_round)
    monkeypatch.setattr(Evaluation, "_serve", timed_serve)

    def of(*arguments):
        lines = []
        with watching_progress(lambda line: lines.append((line, now[0]))), suppress(RunFailedError):
            run(*arguments)
        assert re.fullmatch(r"100%.* 0:00:00 left", lines[-1][0])
        found = ((re.search(r"(least )?0:(\d+):(\d+) left", line), at) for line, at in lines)
        return [(bool(m[1]), 60 * int(m[2]) + int(m[3]), now[0] - at) for m, at in found if m]

    return of


def test_it_is_exact_once_each_method_is_timed_and_a_true_bound_before(shown, tmp_path):
    lines = shown(tmp_path, "methods=[fedavg-ft, nearest, fedper]", "seeds=[0, 1]", "rounds=6")
    assert all(said <= true if bound else said == true for bound, said, true in lines)
    bounds = [bound for bound, _, _ in lines]
    assert bounds == sorted(bounds, reverse=True) and any(bounds)
    assert next(true for bound, _, true in lines if not bound) >= 750 + 17 + 630 + 15 + 34


def test_work_from_before_a_resume_takes_no_time(shown, tmp_path):
    settings = "methods=[fedavg-ft]", "rounds=10"
    with stopped_in_round(6):
        run(tmp_path, *settings)
    lines = shown(tmp_path, *settings)
    assert (True, 2 * 250, 2 * 250 + 17) in lines
    assert all(said <= true for _, said, true in lines)


def test_a_failed_trial_leaves_nothing_to_wait_for(shown, tmp_path):
    assert shown(tmp_path, "methods=[{name: fedavg-ft, local_rate: 1e30}, nearest]")[-1][1:] == (
        0,
        0,
    )
