"""Searching each method's settings with Optuna. No trial reads a test row."""

import math
from contextlib import suppress
from pathlib import Path
from statistics import fmean
from typing import Any

import yaml
from flwr.serverapp import Grid

from fedpersonal import records
from fedpersonal.config.experiment import Experiment
from fedpersonal.config.files import parse_experiment
from fedpersonal.errors import BadInputError, RunFailedError
from fedpersonal.experiments.folder import RunFolder, locked, new_folder
from fedpersonal.experiments.launch import launch
from fedpersonal.experiments.runner import run_trials
from fedpersonal.experiments.terminal import show_table
from fedpersonal.extras import import_extra
from fedpersonal.methods.base import Method
from fedpersonal.report.results import Results, read_results
from fedpersonal.report.table import Table, as_score
from fedpersonal.schema import MetricInfo
from fedpersonal.storage import replace_file, write_table

# Each key is searched from its given value divided by this, to that value times this.
REACH = 5
# Before TPE takes over. It does not follow their number, so that a search can be extended.
FIRST_TRIALS = 3
TUNED, TRIALS = "tuned.yaml", "trials.csv"


class Search:
    """One method's. Its first trial has the given settings, and a seed fixes all later ones."""

    def __init__(self, method: Method) -> None:
        optuna = import_extra("optuna", "tune", "`tune`")
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        self.method, self.tried = method, list[tuple[dict[str, Any], float | None]]()
        self._given = {key: value for key in method.tuned if (value := getattr(method, key))}
        sampler = optuna.samplers.TPESampler(seed=0, n_startup_trials=FIRST_TRIALS)
        self._study = optuna.create_study(sampler=sampler)
        self._study.enqueue_trial(self._given)

    def ask(self) -> dict[str, Any]:
        trial = self._trial = self._study.ask()
        self._values: dict[str, Any] = {}
        for key, value in self._given.items():
            limits = type(self.method).model_fields[key].metadata
            bounds = (getattr(limit, kind, math.inf) for limit in limits for kind in ("le", "lt"))
            high = min([value * REACH, *bounds])
            if isinstance(value, int):
                drawn = trial.suggest_int(key, math.ceil(value / REACH), high, log=True)
            elif (drawn := trial.suggest_float(key, value / REACH, high, log=True)) != value:
                drawn = float(f"{drawn:.2g}")
            self._values[key] = value
            with suppress(BadInputError):  # the method may have other limits than those
                self.method.parse(self.method.model_dump() | self._values | {key: drawn})
                self._values[key] = drawn
        return self._values

    def tell(self, score: float | None, metric: MetricInfo) -> None:
        """None for settings that diverged."""
        loss = math.inf if score is None else metric.as_loss(score)
        self._study.tell(self._trial, loss)
        self.tried.append((self._values, score))

    def best(self, metric: MetricInfo) -> tuple[dict[str, Any], float]:
        scored = [(values, score) for values, score in self.tried if score is not None]
        if not scored:
            raise RunFailedError(
                f"{self.method.label}: every trial diverged or failed; see their run.json"
            )
        return min(scored, key=lambda each: metric.as_loss(each[1]))


def tune(experiment: Experiment, trials: int, rounds: int | None, out: Path | None) -> Path:
    """Each trial is a run of all methods, so repeating the command resumes the search."""
    searches = [Search(method) for method in experiment.methods]
    searched = {f"methods.{m.label}.{name}" for m in experiment.methods for name in m.tuned}
    for key in experiment.sweep:
        if key in searched:
            raise BadInputError(f"sweep: `{key}` is what `tune` searches; remove it")
    there = {path.name for path in out.glob("*")} - {records.LOCK} if out else None
    if there and "trial-001" not in there:
        raise BadInputError(f"{out} holds files that are not a search; choose another folder")
    begun = sum(name.startswith("trial-") for name in there or ())
    if trials < begun:
        raise BadInputError(f"{out} holds {begun} trials; ask for as many or more")
    folder = out or new_folder()
    print(f"Search:  {folder}")
    if experiment.privacy.epsilon:
        print("Each trial spends the epsilon anew, and the search reads scores without noise.")
        print("So tune on data that needs no protection, such as simulated or public users.")
    with locked(folder):
        for number in range(1, trials + 1):
            print(f"Trial {number} of {trials}", flush=True)
            keys = _with_values(experiment, [search.ask() for search in searches])
            keys["evaluation"] = keys.get("evaluation", {}) | {"populations": []}
            keys |= {"save_personal_models": [], "rounds": rounds or experiment.rounds}
            work = _run_as_given if number == 1 else run_trials
            run = launch(parse_experiment(keys), folder / f"trial-{number:03}", work=work)
            results = read_results(run)
            for search in searches:
                search.tell(_score(results, search.method.label), results.metric)
            if number >= begun:  # or a replay that stops early would cut the list short
                _write_trials(searches, folder)
        best = [search.best(results.metric) for search in searches]
        note = f"# The best on validation data: {trials} trials of {keys['rounds']} rounds.\n"
        tuned = _with_values(experiment, [values for values, _ in best])
        text = yaml.safe_dump(tuned, sort_keys=False, allow_unicode=True, default_flow_style=None)
        replace_file(folder / TUNED, note + text)
    _show(searches, results.metric)
    print(f"Next: fedpersonal run {folder / TUNED}")
    return folder / TUNED


def _run_as_given(experiment: Experiment, folder: RunFolder, grid: Grid) -> None:
    """A faulty method stops the search before anything is drawn from its failure."""
    run_trials(experiment, folder, grid)
    if errors := [str(trial.error) for trial in folder.manifest.cells if trial.retry]:
        raise RunFailedError("; ".join(errors))


def _with_values(experiment: Experiment, values: list[dict[str, Any]]) -> dict[str, Any]:
    keys = experiment.model_dump(exclude_unset=True)
    return keys | {
        "methods": [given | own for given, own in zip(keys["methods"], values, strict=True)]
    }


def _score(results: Results, label: str) -> float | None:
    """The mean over seeds and sweep points."""
    if any(trial.error for trial in results.manifest.cells if trial.method == label):
        return None
    scores = [
        trial.validation for row in results.rows if row.method == label for trial in row.trials
    ]
    if None in scores:
        raise BadInputError(
            "there is no validation data to tune on; "
            "set dataset.validation_users or dataset.validation_share"
        )
    return fmean(score or 0 for score in scores)


def _text(values: dict[str, Any]) -> str:
    return ", ".join(f"{key} {value:g}" for key, value in values.items())


def _write_trials(searches: list[Search], folder: Path) -> None:
    rows = (
        [search.method.label, number, score, _text(values)]
        for search in searches
        for number, (values, score) in enumerate(search.tried, 1)
    )
    write_table(folder / TRIALS, ["method", "trial", "validation", "settings"], rows)


def _show(searches: list[Search], metric: MetricInfo) -> None:
    def line(search: Search) -> list[str]:
        (values, score), first = search.best(metric), search.tried[0][1]
        given = "diverged" if first is None else as_score(first, metric)
        return [search.method.label, given, as_score(score, metric), _text(values)]

    columns, caption = ["Method", "As given", "Best", "With"], f"{TRIALS} has every trial."
    show_table(Table("tuning", "Validation scores", columns, list(map(line, searches)), caption))
