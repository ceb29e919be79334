"""The rivals' predictions of the test rows, each made once."""

import time
import warnings
from pathlib import Path

import numpy as np

from comparison.boosting import GPBoost, LightGBM
from comparison.features import Features
from comparison.linear import Linear
from comparison.problem import Problem
from comparison.tuning import Choice

LAST = "last value"
TUNED = {"GPBoost": GPBoost, "LightGBM": LightGBM, "linear": Linear}
RIVALS = [*TUNED, LAST]


def rivals_of(problem: Problem) -> list[str]:
    return RIVALS if problem.table.time else list(TUNED)


def predictions(rival: str, problem: Problem, name: str, cache: Path) -> np.ndarray:
    """The file in `cache` also holds the chosen settings, and the CPU seconds that it all took."""
    file = cache / f"{name}-{problem.seed}-{problem.fingerprint}-{rival}.npz"
    if not file.exists():
        start = time.process_time()
        predicted, choice = _run(rival, problem)
        cache.mkdir(parents=True, exist_ok=True)
        whole = file.with_suffix(".part.npz")
        np.savez(
            whole, predicted=predicted, choice=repr(choice), seconds=time.process_time() - start
        )
        whole.replace(file)
    with np.load(file) as stored:
        return stored["predicted"]


def _run(rival: str, problem: Problem) -> tuple[np.ndarray, Choice]:
    if rival == LAST:
        return Features(problem, problem.train).last[problem.test], {}
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="gpboost")  # of categories, in every trial
        return TUNED[rival](problem).run()
