"""What is left of AdvPL's borrowing at each epsilon, on the UNIX commands. It prints Markdown.

    python experiments/private_advpl.py --runs runs/private-advpl

Each method has a run and a budget of its own. Finished runs are kept in `--runs` and read again.
"""

import argparse
import json
import sys
from collections.abc import Iterable
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from scipy import stats

from fedpersonal.config.experiment import Experiment
from fedpersonal.core.examples import Examples
from fedpersonal.datasets.loader import load_dataset
from fedpersonal.experiments.launch import launch
from fedpersonal.experiments.runner import run_trials
from fedpersonal.metrics import area_under_curve
from fedpersonal.privacy.clipping import Clip
from fedpersonal.privacy.dp_sgd import DPSGD
from fedpersonal.privacy.local import RowEncoding
from fedpersonal.privacy.noise import Noise
from fedpersonal.report.results import read_results

EPSILONS, USERS, SELECTORS = (1, 2, 4, 8, None), 12, 6
# The paper's rows, cut to six inputs: each further token would take a share of a sample's budget.
DATASET = {"name": "schonlau", "labels": "last", "split": "random", "window": 6, "stride": 30}
SETTINGS = {
    "rounds": 4,
    "users_per_round": USERS,
    "evaluation": {"populations": ["seen"]},
    "runtime": {"engine": "inline"},
}
STEPS = {"joint_steps": 200}
ADVPL = {"name": "advpl", "code": 16, "autoencoder_width": 32, "selector_steps": 60, **STEPS}
ALONE = {
    "local": {"name": "local", "rate": 0.3, "epochs": 20},
    "pl": {"name": "pl", **STEPS},
    "ngram-cache": {"name": "ngram-cache"},
}
# The private rate did best of 0.03, 0.3 and 1 on validation rows, at epsilon 4. At 1 it diverges.
PRIVATE_NETWORK, NETWORK = (
    {"name": "pl", "start": {"name": "fedavg-ft", "local_rate": rate, "local_epochs": 1}} | STEPS
    for rate in (0.03, 1.0)
)
COUNTS, POOLED = {"name": "private-counts"}, {"name": "ngram"}
# Each with its unit of privacy, its users, its floor, and its private and plain forms.
SHARING = {
    "advpl": ("row", USERS, "pl", ADVPL, ADVPL),
    "shared-network": ("row", USERS, "pl", PRIVATE_NETWORK, NETWORK),
    "shared-counts": ("user", USERS, "ngram-cache", COUNTS, POOLED),
    "shared-counts-of-50": ("user", 50, "ngram-cache", COUNTS, POOLED),
}


def experiment(
    method: dict[str, Any], epsilon: float | None = None, unit: str = "", users: int = USERS
) -> Experiment:
    privacy = {"epsilon": epsilon, "unit": unit} if epsilon else {}
    dataset = DATASET | {"training_users": users}
    return Experiment.parse(
        SETTINGS | {"dataset": dataset, "methods": [method], "privacy": privacy}
    )


def accuracies(folder: Path, planned: Experiment) -> list[float]:
    with redirect_stdout(sys.stderr):
        (row,) = read_results(launch(planned, folder, work=run_trials)).rows
    scores = row.trials[0].final_scores("seen")
    return [100 * scores[f"User{number}"] for number in range(1, USERS + 1)]


def against(own: list[float], floor: list[float]) -> str:
    """The mean, and the paired difference with the half-width of its 95% interval."""
    low, high = stats.ttest_rel(own, floor).confidence_interval()
    return f"{fmean(own):.1f} ({(low + high) / 2:+.1f} ± {(high - low) / 2:.1f})"


def what_survives(folder: Path) -> tuple[float, float, float]:
    """With the noise of this AdvPL run: a selector's AUC, that of its scores, and labels kept."""
    privacy = json.loads((folder / "run.json").read_text()).get("privacy")
    copies, scores, steps = (
        [r["noise_multiplier"] for r in privacy["releases"]] if privacy else [0] * 3
    )
    planned, noise = experiment(ADVPL), Noise(0)
    dataset = load_dataset(planned.dataset, 0)
    users, clean, noisy = [dataset.load(at) for at in range(USERS)], [], []
    for user in users[:SELECTORS]:
        torch.manual_seed(0)
        selector = planned.methods[0].new_selector(dataset.schema)
        if privacy:
            dp_sgd = partial(DPSGD, steps, 0.1, clip=Clip(1.0, adapts=True), noise=noise)
            selector.fit_privately(user.train.all, dp_sgd)
        else:
            selector.fit(user.train.all)
        others = Examples.joined([other.validation for other in users if other is not user])
        with torch.no_grad():
            found = {"own": selector(user.validation)[:, 1], "others": selector(others)[:, 1]}
        clean.append(area_under_curve(*found.values()))
        noisy += [area_under_curve(*noise.added(found, scores).values()) for _ in range(50)]
    encoding, kept = RowEncoding(dataset.schema, 1.0), []
    for rows in (user.train.all for user in users):
        sent = encoding.decode(noise.added(encoding.encode(rows), copies))
        kept.append(float((sent.targets == rows.targets).float().mean()))
    return fmean(clean), fmean(noisy), fmean(kept)


def show(first: str, rows: dict[str, Iterable[str]]) -> None:
    print(
        f"| {first} | " + " | ".join(f"Epsilon {e}" if e else "No noise" for e in EPSILONS) + " |"
    )
    print("| --- |" + " ---: |" * len(EPSILONS))
    for name, cells in rows.items():
        print(f"| {name} | " + " | ".join(cells) + " |")
    print(flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=Path, default=Path("runs/private-advpl"))
    parser.add_argument("--methods", nargs="+", choices=SHARING, default=list(SHARING))
    given = parser.parse_args()
    alone = {name: accuracies(given.runs / name, experiment(ALONE[name])) for name in ALONE}
    print(", ".join(f"{name} {fmean(own):.1f}" for name, own in alone.items()), end="\n\n")
    rows: dict[str, list[str]] = {name: [] for name in given.methods}
    for name in given.methods:
        unit, users, floor, private, plain = SHARING[name]
        for epsilon in EPSILONS:
            planned = experiment(private if epsilon else plain, epsilon, unit, users)
            rows[name].append(
                against(accuracies(given.runs / f"{name}-{epsilon}", planned), alone[floor])
            )
    show("Accuracy (%), and the lead over its floor", rows)
    if "advpl" in given.methods:
        found = [what_survives(given.runs / f"advpl-{epsilon}") for epsilon in EPSILONS]
        parts = {
            "The selector's AUC": [f"{each[0]:.2f}" for each in found],
            "Its AUC once the scores have their noise": [f"{each[1]:.2f}" for each in found],
            "Samples that keep their label": [f"{each[2]:.2%}" for each in found],
        }
        show("What survives", parts)


if __name__ == "__main__":
    main()
