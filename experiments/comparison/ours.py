"""fedpersonal's side, through its public functions and the files of a fit."""

import time
from pathlib import Path

import numpy as np
import pandas as pd

import fedpersonal
from comparison.problem import Problem

STEPS = 0, 1, 5, 20
# A new user is scored on at least the first and at most the second number of rows.
FEWEST_SCORED, MOST_SCORED = 4, 100
NEW_SHARE, MOST_NEW = 0.2, 50


def fit_scores(problem: Problem, work: Path) -> dict[str, float]:
    """For a quantity, `covered` counts the test rows that lie in their intervals."""
    start = time.perf_counter()
    folder = _fit(problem, np.arange(len(problem.y)), work / "all")
    seconds = time.perf_counter() - start
    splits = pd.read_csv(folder / "splits.csv")
    for part in ("train", "validation", "test"):
        if not np.array_equal(splits["row"][splits["split"] == part], getattr(problem, part)):
            raise RuntimeError(f"the {part} rows of the fit are not those of the rivals")
    predicted, answers = _predict(problem, folder, problem.test, work)
    found = problem.scores(predicted) | {"seconds": seconds}
    if "lower" in answers:
        covered = pd.Series(problem.y[problem.test]).between(answers["lower"], answers["upper"])
        found |= {"covered": covered.sum(), "intervals": len(covered)}
    return found


def newcomer_losses(problem: Problem, work: Path) -> dict[int, float]:
    """The loss on the same rows of users who were in no fit, by the number of their other rows
    that `adapt` got. It is empty if too few users have enough rows."""
    newcomers = _newcomers(problem)
    if not newcomers:
        return {}
    others = np.setdiff1d(np.arange(len(problem.y)), np.concatenate(newcomers))
    folder, most, losses = _fit(problem, others, work / "others"), max(STEPS), {}
    scored = np.concatenate([own[most : most + MOST_SCORED] for own in newcomers])
    for count in STEPS:
        if count:  # adapting a user again replaces its model
            given = np.concatenate([own[most - count : most] for own in newcomers])
            fedpersonal.adapt(folder, _written(problem.rows.iloc[given], work / "given.csv"))
        losses[count] = problem.loss(scored, _predict(problem, folder, scored, work)[0])
    return losses


def _newcomers(problem: Problem) -> list[np.ndarray]:
    """The rows of each, in order of time or else shuffled."""
    random, table = np.random.default_rng(problem.seed), problem.table
    rows = problem.rows.iloc[random.permutation(len(problem.y))]
    rows = rows.sort_values(table.time) if table.time else rows
    users = [own.index.to_numpy() for _, own in rows.groupby(table.user)]
    able = [own for own in users if len(own) >= max(STEPS) + FEWEST_SCORED]
    count = min(int(NEW_SHARE * len(able)), MOST_NEW)
    return [able[at] for at in random.permutation(len(able))[:count]]


def _fit(problem: Problem, at: np.ndarray, folder: Path) -> Path:
    file = _written(problem.rows.iloc[at], folder.with_suffix(".csv"))
    settings = problem.table.settings | {"seeds": problem.seed}
    return fedpersonal.fit(file, **problem.table.arguments, out=folder, settings=settings)


def _predict(
    problem: Problem, folder: Path, at: np.ndarray, work: Path
) -> tuple[np.ndarray, pd.DataFrame]:
    """With time, the labels go along, for the lags of later rows. Otherwise they stay behind."""
    rows, table = problem.rows.iloc[at], problem.table
    rows = rows if table.time else rows.drop(columns=table.label)
    answers = pd.DataFrame(fedpersonal.predict(folder, _written(rows, work / "asked.csv")))
    if not problem.classes:
        return answers["prediction"].to_numpy(), answers
    names = [f"probability of {name}" for name in problem.classes]
    # A class that only new users have is unknown to the fit.
    return answers.reindex(columns=names, fill_value=0.0).to_numpy(), answers


def _written(rows: pd.DataFrame, file: Path) -> Path:
    rows.to_csv(file, index=False)
    return file
