"""After every method has run: each user's chosen model, its score, and the reason for it."""

from itertools import groupby
from pathlib import Path
from typing import Any

from flwr.serverapp import Grid

from fedpersonal import records
from fedpersonal.config.experiment import Experiment, Trial
from fedpersonal.config.own import OwnSettings
from fedpersonal.core.learner import score
from fedpersonal.core.personal import predict
from fedpersonal.datasets.own import load
from fedpersonal.datasets.own.summary import user_notes
from fedpersonal.errors import RunFailedError
from fedpersonal.experiments.folder import RunFolder
from fedpersonal.experiments.runner import open_trial, run_trials
from fedpersonal.experiments.saved_models import as_network
from fedpersonal.experiments.terminal import progress
from fedpersonal.experiments.training import trial_name
from fedpersonal.fitting.ranking import Choice, Scores, choose, ranking
from fedpersonal.fitting.recipes import SHARED
from fedpersonal.records import SELECTED, Manifest, TrialRecord
from fedpersonal.report import write_report
from fedpersonal.report.results import read_results
from fedpersonal.storage import read_table, write_table

SELECTION_COLUMNS = ["user", "method", "reason", "train", "validation", "test", "note"]


def is_fitted(folder: RunFolder) -> bool:
    return folder.finished and folder.manifest.cells[-1].method == SELECTED


def run_and_select(experiment: Experiment, folder: RunFolder, grid: Grid) -> None:
    """A method that diverges is only left out. Only the first seed's models are kept."""
    run_trials(experiment, folder, grid)
    done = len(folder.manifest.cells) - len(experiment.trials)
    for seed, trials in groupby(experiment.trials, lambda trial: trial.seed):
        if seed not in experiment.seeds[:done]:
            Selection(experiment, list(trials), folder, grid).run()
    write_report(read_results(folder.path))


def validation_scores(trials: list[Trial], manifest: Manifest, folder: Path) -> Scores:
    return {
        trial.method.label: {
            row["user"]: (int(row["examples"]), float(row["value"]))
            for row in read_table(folder / records.VALIDATION / f"{trial_name(trial)}.csv")
        }
        for trial in trials
        if manifest.cells[trial.number].error is None
    }


class Selection:
    def __init__(
        self, experiment: Experiment, trials: list[Trial], folder: RunFolder, grid: Grid
    ) -> None:
        assert isinstance(experiment.dataset, OwnSettings)
        self._experiment, self._folder, self._grid = experiment, folder, grid
        self._trials, self._seed = {trial.method.label: trial for trial in trials}, trials[0].seed
        self._population = load(experiment.dataset, self._seed)
        self._positions = {user.id: at for at, user in enumerate(self._population.users)}
        self._metric = self._population.schema.task.metric
        self._scores = validation_scores(trials, folder.manifest, folder.path)
        self._models = folder.path / records.MODELS / SELECTED
        self._keeps = self._seed == experiment.seeds[0]
        self._choices: dict[str, Choice] = {}
        self._rows: list[dict[str, Any]] = []

    def run(self) -> None:
        shared = self._folder.manifest.cells[self._trials[SHARED].number]
        if shared.error:
            raise RunFailedError(shared.error)
        ranked = ranking(self._scores, self._metric)
        left = {user: list(ranked) for user in self._positions}
        with progress(total=len(left), done=0) as advance:
            while left:
                choices = {user: self._choose(user, methods) for user, methods in left.items()}
                for label in ranked:
                    for user in self._serve(label, choices):
                        self._choices[user] = choices[user]
                        del left[user]
                        advance(1, "making each user's model")
                for user, methods in left.items():  # its model failed, so the next best is tried
                    methods.remove(choices[user].method)
                    if not methods:
                        raise RunFailedError(f"no method could make a model for {user!r}")
        self._record(shared)

    def _choose(self, user: str, methods: list[str]) -> Choice:
        if SHARED in methods and not self._population.users[self._positions[user]].validation_rows:
            return Choice(SHARED, "all that so few rows allow")
        return choose(user, methods, self._scores, self._metric)

    def _serve(self, label: str, choices: dict[str, Choice]) -> list[str]:
        users, served = [user for user, choice in choices.items() if choice.method == label], []
        if not users and label != SHARED:
            return []
        folder, schema = self._folder, self._population.schema
        scoring = open_trial(
            self._experiment, self._trials[label], folder.path, folder.manifest.id, self._grid
        )
        if label == SHARED and self._keeps:
            scoring.save_model(self._models, None, scoring.training.chosen)
        for user, weights in scoring.make_models(users):
            if self._keeps:
                scoring.save_model(self._models, user, weights)
            if len(rows := self._population.load(self._positions[user]).held_out):
                outputs = predict(as_network(weights, scoring.notes(user)), rows.inputs)
                value = score(schema.task, outputs, rows.targets) * schema.unit
                values = SELECTED, self._seed, user, "seen", None, len(rows), self._metric, value
                self._rows.append(dict(zip(records.USER_COLUMNS, values, strict=True)))
            served.append(user)
        return served

    def _record(self, shared: TrialRecord) -> None:
        if self._keeps:
            notes = user_notes(self._population)
            rows = (
                [user, *self._choices[user], *map(len, split[1:]), "; ".join(notes[user])]
                for user, split in self._population.splits.items()
            )
            write_table(self._folder.path / records.SELECTION, SELECTION_COLUMNS, rows)
        changes = {
            "method": SELECTED,
            "judged_epochs": [],
            "chosen_round": 0,
            "models": f"{records.MODELS}/{SELECTED}",
            "history_lines": 0,
            "user_rows": len(self._rows),
            "unscored": {},
        }
        rows_in_order = sorted(self._rows, key=lambda row: row["user"])
        self._folder.finish_trial(shared.model_copy(update=changes), rows_in_order)
