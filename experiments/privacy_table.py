"""Test loss against epsilon on one real table: 2,972 students' ratings of their lecturers.

    python experiments/privacy_table.py experiments/results/privacy-table.json

Each method has a run and a budget of its own, which also pays for the schema. Without privacy the
methods are `fit`'s usual ones. A score is the mean over students of their log loss on test rows.
"""

import argparse
import io
import json
from collections.abc import Iterator, Sequence
from contextlib import redirect_stdout
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from comparison.catalog import MAIN
from comparison.problem import Problem, pose

from fedpersonal.experiments.launch import launch
from fedpersonal.experiments.runner import run_trials
from fedpersonal.fitting.private import plan_privately
from fedpersonal.fitting.recipes import plan
from fedpersonal.fitting.update import Arguments
from fedpersonal.report.results import read_results

TABLE, EPSILONS, SEEDS = MAIN["InstEval"], (None, 4, 1, 2, 8), (0, 1)
# What the columns mean is public. Which values occur in them is not.
TYPES = "dataset.types={d: ids, dept: categories}"
PSEUDO_COUNTS = 0.5, 1, 2, 3, 5, 10, 30
OWN_FREQUENCIES = "own frequencies"


def privacy_table(out: Path, seeds: Sequence[int] = SEEDS) -> list[dict[str, Any]]:
    """Writes a row for each method and epsilon, where null stands for no privacy."""
    found: dict[tuple[str, float | None], list[float]] = {}
    for seed in seeds:
        with TemporaryDirectory() as work:
            for method, epsilon, score in _scores(Path(work), seed):
                print(f"seed {seed}, {method}, epsilon {epsilon}: {score:.4f}", flush=True)
                found.setdefault((method, epsilon), []).append(score)
        rows = _written(found, out)
    return rows


def _written(found: dict[tuple[str, float | None], list[float]], out: Path) -> list[dict[str, Any]]:
    rows = [
        {"method": method, "epsilon": epsilon, "score": round(fmean(own), 4)}
        | {"by_seed": [round(each, 4) for each in own]}
        for (method, epsilon), own in found.items()
    ]
    out.write_text("[\n" + ",\n".join(map(json.dumps, rows)) + "\n]\n")
    return rows


def lead_kept(rows: list[dict[str, Any]], method: str, epsilon: float) -> float:
    """The share that is left of its lead over the best method that sends nothing."""
    scores = {(row["method"], row["epsilon"]): row["score"] for row in rows}
    alone = min(scores["local", None], scores[OWN_FREQUENCIES, None])
    return float((alone - scores[method, epsilon]) / (alone - scores[method, None]))


def _scores(work: Path, seed: int) -> Iterator[tuple[str, float | None, float]]:
    problem = pose(TABLE, seed, file := work / "ratings.csv")
    plain = _run(file, seed, None, ["shared", "local", "mixed"])
    for epsilon in EPSILONS:
        # These send nothing, so no epsilon changes them.
        yield "local", epsilon, plain["local"]
        yield OWN_FREQUENCIES, epsilon, _own_frequencies(problem)
        for method, needed in {"shared": ["shared"], "mixed": ["shared", "mixed"]}.items():
            yield method, epsilon, (_run(file, seed, epsilon, needed) if epsilon else plain)[method]


def _run(file: Path, seed: int, epsilon: float | None, labels: list[str]) -> dict[str, float]:
    """`fit`'s own plan for these methods, without its blend."""
    settings = [TYPES, f"seeds={seed}"]
    if epsilon:
        settings += [f"privacy.epsilon={epsilon}", "privacy.seeded=true"]
        arguments = Arguments(columns=TABLE.arguments, settings=settings)
        planned = plan_privately(str(file), arguments, None, False)
    else:
        planned = plan({"path": str(file), **TABLE.arguments}, settings)
    keys = planned.resolved()
    keys["methods"] = [method for method in keys["methods"] if method["label"] in labels]
    keys["evaluation"]["against"] = []
    with TemporaryDirectory() as out, redirect_stdout(io.StringIO()):
        results = read_results(launch(type(planned).parse(keys), Path(out), work=run_trials))
    return {row.method: fmean(row.trials[0].final_scores("seen").values()) for row in results.rows}


def _own_frequencies(problem: Problem) -> float:
    """Each student's own shares of the ratings, smoothed by as much as validation rows favour."""
    users = problem.users

    def loss(learned: np.ndarray, scored: np.ndarray, pseudo_count: float) -> float:
        counts = np.full((users.max() + 1, len(problem.classes)), float(pseudo_count))
        np.add.at(counts, (users[learned], problem.y[learned]), 1)
        return problem.loss(scored, (counts / counts.sum(1, keepdims=True))[users[scored]])

    best = min(PSEUDO_COUNTS, key=lambda each: loss(problem.train, problem.validation, each))
    return loss(np.append(problem.train, problem.validation), problem.test, best)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--seeds", type=int, nargs="+", default=SEEDS)
    given = parser.parse_args()
    table = privacy_table(given.out, given.seeds)
    for name in ("shared", "mixed"):
        kept = ", ".join(f"{lead_kept(table, name, e):.0%} at {e}" for e in sorted(EPSILONS[1:]))
        print(f"`{name}` keeps of its lead: {kept}")
