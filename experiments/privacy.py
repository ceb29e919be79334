"""Accuracy against epsilon on digits, and one figure of that and of privacy_table.py's results.

Each method and epsilon is a run of digits-privacy.yaml with a budget of its own. Finished runs in
`--out` are not repeated.
"""

import argparse
import io
import json
from collections.abc import Callable
from contextlib import redirect_stdout
from pathlib import Path
from statistics import fmean

import matplotlib
from matplotlib.figure import Figure

from fedpersonal.config.files import read_experiment
from fedpersonal.experiments.launch import launch
from fedpersonal.experiments.runner import run_trials
from fedpersonal.report.figures import STYLE
from fedpersonal.report.palette import COLOURS
from fedpersonal.report.results import read_results

HERE = Path(__file__).parent
SETTINGS, TABLE = HERE / "digits-privacy.yaml", HERE / "results/privacy-table.json"
EPSILONS = 1, 2, 4, 8, None

# By method, a score for each epsilon.
Curves = dict[str, list[float]]


def on_digits(out: Path, overrides: list[str]) -> tuple[Curves, Curves]:
    """The methods that send something, and those that do not."""
    private, alone = Curves(), Curves()
    for method in read_experiment(SETTINGS, overrides).methods:
        label, sends = method.label, bool(method.privacy_weight)
        for epsilon in EPSILONS:
            spent = epsilon if sends else None
            keys = [*overrides, f"methods={label}", f"privacy.epsilon={spent or 'null'}"]
            with redirect_stdout(io.StringIO()):
                experiment = read_experiment(SETTINGS, keys)
                folder = launch(experiment, out / f"{label}-{spent}", work=run_trials)
            (trial,) = read_results(folder).rows[0].trials
            score = 100 * fmean(trial.final_scores("unseen").values())
            (private if sends else alone).setdefault(label, []).append(score)
            if label == "fedavg-ft":
                shared = 100 * fmean(trial.scores["unseen", 0].values())
                private.setdefault("shared", []).append(shared)
    return private, alone


def on_the_table() -> tuple[Curves, Curves]:
    scores = {(r["method"], r["epsilon"]): r["score"] for r in json.loads(TABLE.read_text())}
    curves = {method: [scores[method, each] for each in EPSILONS] for method, _ in scores}
    alone = {method: own for method, own in curves.items() if len(set(own)) == 1}
    return {method: own for method, own in curves.items() if method not in alone}, alone


def markdown(private: Curves, alone: Curves, best: Callable[..., float], digits: int) -> str:
    floor = best(own[-1] for own in alone.values())
    lines = ["| Method | 1 | 2 | 4 | 8 | None | Lead kept at 4 |", "| --- |" + " ---: |" * 6]
    for method, own in (private | alone).items():
        leads = method in private and best([own[-1], floor]) != floor
        share = max((own[EPSILONS.index(4)] - floor) / (own[-1] - floor), 0) if leads else None
        kept = "" if share is None else f"{share:.0%}"
        lines.append(f"| `{method}` | {' | '.join(f'{s:.{digits}f}' for s in own)} | {kept} |")
    return "\n".join(lines)


def draw(path: Path, panels: dict[tuple[str, str], tuple[Curves, Curves]]) -> None:
    with matplotlib.rc_context(STYLE):
        figure = Figure((10, 4.8), layout="constrained")
        places = [str(epsilon or "none") for epsilon in EPSILONS]
        for axes, (title, measure) in zip(figure.subplots(1, 2), panels, strict=True):
            private, alone = panels[title, measure]
            # Where most users have relabelled it is far below, and would flatten the others.
            shown = {m: own for m, own in private.items() if (m, measure[0]) != ("shared", "A")}
            for (method, own), colour in zip(shown.items(), COLOURS, strict=False):
                axes.plot(places, own, "o-", color=colour, label=method)
            for (method, own), dashes in zip(alone.items(), ("--", ":", "-."), strict=False):
                axes.plot(places, own, dashes, color="black", label=f"{method} (sends nothing)")
            axes.set(title=title, xlabel="Epsilon", ylabel=measure)
            axes.legend(frameon=False, loc="upper center", bbox_to_anchor=(0.5, -0.15), ncols=2)
        figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs/privacy"))
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    parser.add_argument("--figure", type=Path)
    asked = parser.parse_args()
    digits = on_digits(asked.out, asked.set)
    print(markdown(*digits, max, 1))
    if asked.figure:
        print(f"\n{markdown(*(table := on_the_table()), min, 3)}")
        panels = {
            ("Digits: simulated users", "Accuracy (%)"): digits,
            ("InstEval: real students", "Log loss (lower is better)"): table,
        }
        draw(asked.figure, panels)


if __name__ == "__main__":
    main()
