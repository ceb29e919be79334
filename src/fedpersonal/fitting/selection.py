"""After every method has run: each user's chosen model, its score, and the reason for it."""

import io
from contextlib import redirect_stdout
from functools import partial
from itertools import groupby
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory
from typing import Any

from flwr.serverapp import Grid
from torch import Tensor

from fedpersonal import records
from fedpersonal.config.experiment import Experiment, Trial
from fedpersonal.config.files import overridden, parse_experiment
from fedpersonal.config.own import OwnSettings
from fedpersonal.core.learner import Learner
from fedpersonal.datasets.own import load
from fedpersonal.datasets.own.summary import user_notes
from fedpersonal.errors import BadInputError, RunFailedError
from fedpersonal.experiments.folder import RunFolder
from fedpersonal.experiments.launch import launch
from fedpersonal.experiments.runner import open_trial, run_trials
from fedpersonal.experiments.saved_models import network_of
from fedpersonal.experiments.terminal import progress
from fedpersonal.fitting.checksums import CHECKSUMS, REMEDY, write_checksums
from fedpersonal.fitting.diagnostics import Collector
from fedpersonal.fitting.ranking import Choice, Scores, choose, ranking
from fedpersonal.fitting.recipes import SHARED
from fedpersonal.fitting.repeats import repeated_test_rows
from fedpersonal.metrics import score
from fedpersonal.models.factory import personal_network
from fedpersonal.records import SELECTED, Manifest, TrialRecord
from fedpersonal.report import write_report
from fedpersonal.report.results import read_results
from fedpersonal.schema import Role
from fedpersonal.storage import model_file, read_table, replace_file, write_table

SELECTION_COLUMNS = ["user", "method", "reason", "train", "validation", "test", "note"]
# A score on fewer test rows than this says nothing.
MIN_UNREPEATED_ROWS = 30


def is_fitted(folder: RunFolder) -> bool:
    return folder.finished and folder.manifest.cells[-1].method == SELECTED


def run_and_select(
    experiment: Experiment, folder: RunFolder, grid: Grid, report: bool = True
) -> None:
    """A method that fails is only left out. Only the first seed's models are kept."""
    (folder.path / CHECKSUMS).unlink(missing_ok=True)
    run_trials(experiment, folder, grid)
    done = len(folder.manifest.trials) - len(experiment.trials)
    for seed, trials in groupby(experiment.trials, lambda trial: trial.seed):
        if seed not in experiment.seeds[:done]:
            Selection(experiment, list(trials), folder, grid).run()
    write_checksums(folder.path)
    if report:
        write_report(read_results(folder.path))


def _score_without_duplicates(experiment: Experiment) -> float | None:
    """The kept models' mean test score, in a second fit that is not kept."""
    print("Few test rows are new, so fitting again without duplicates, to score that", flush=True)
    changes = ["dataset.drop_duplicates=true", f"seeds={experiment.seeds[0]}"]
    keys = overridden(experiment.resolved() | {"runtime": {"engine": "inline"}}, changes)
    with TemporaryDirectory() as out, redirect_stdout(io.StringIO()):
        try:
            launch(parse_experiment(keys), Path(out), work=partial(run_and_select, report=False))
        except (BadInputError, RunFailedError):  # too few rows are left
            return None
        scores = read_results(Path(out)).rows[-1].trials[0].final_scores("seen").values()
    return fmean(scores) if scores else None


def builds_on_others(trial: Trial) -> bool:
    return bool(trial.rounds or trial.method.starts_from)


def validation_scores(trials: list[Trial], manifest: Manifest, folder: Path) -> Scores:
    return {
        trial.method.label: {
            row["user"]: (int(row["examples"]), float(row["value"]))
            for row in read_table(folder / records.VALIDATION / f"{trial.name}.csv")
        }
        for trial in trials
        if manifest.trials[trial.number].error is None
    }


class Selection:
    def __init__(
        self, experiment: Experiment, trials: list[Trial], folder: RunFolder, grid: Grid
    ) -> None:
        assert isinstance(experiment.dataset, OwnSettings)
        self._experiment, self._folder, self._grid = experiment, folder, grid
        self._trials, self._seed = {trial.method.label: trial for trial in trials}, trials[0].seed
        self._dataset = load(experiment.dataset, self._seed)
        self._positions = {user.id: at for at, user in enumerate(self._dataset.users)}
        self._metrics = folder.manifest.cells[0].metrics
        self._scores = validation_scores(trials, folder.manifest, folder.path)
        self._models = folder.path / records.MODELS / SELECTED
        self._keeps = self._seed == experiment.seeds[0]
        self._choices: dict[str, Choice] = {}
        self._rows: list[dict[str, Any]] = []
        self._repeated = repeated_test_rows(self._dataset) if self._keeps else None
        self._without_repeats: list[float] = []
        self._diagnostics = Collector(self._dataset)

    def run(self) -> None:
        recorded = [self._folder.manifest.trials[trial.number] for trial in self._trials.values()]
        if not self._scores:
            raise RunFailedError("; ".join(str(record.error) for record in recorded))
        ranked = ranking(self._scores, self._metrics[0])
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
        self._record(next(record for record in recorded if not record.error))

    def _choose(self, user: str, methods: list[str]) -> Choice:
        if self._dataset.splits[user].role is Role.UNSEEN:
            helped = [label for label in methods if builds_on_others(self._trials[label])]
            return Choice((helped or methods)[0], "the best that builds on other users")
        if SHARED in methods and not self._dataset.users[self._positions[user]].validation_rows:
            return Choice(SHARED, "all that so few rows allow")
        return choose(user, methods, self._scores, self._metrics[0])

    def _serve(self, label: str, choices: dict[str, Choice]) -> list[str]:
        users, served = [user for user, choice in choices.items() if choice.method == label], []
        if not users and label != SHARED:
            return []
        folder, schema = self._folder, self._dataset.schema
        evaluation = open_trial(
            self._experiment, self._trials[label], folder.path, folder.manifest.id, self._grid
        )
        if label == SHARED and self._keeps:
            evaluation.save_model(self._models, None, evaluation.rounds.chosen)
        rounds = evaluation.rounds
        network = rounds.network.with_frozen(rounds.federation.frozen.tensors)
        model = Learner(
            personal_network(network, schema, rounds.trial.method.architecture), schema.task
        )
        for user, weights in evaluation.make_models(users):
            if self._keeps:
                evaluation.save_model(self._models, user, weights)
            if len(rows := self._dataset.load(self._positions[user]).held_out):
                self._score(user, rows.targets, model.predict(weights, rows.inputs))
            served.append(user)
        return served

    def _score(self, user: str, targets: Tensor, outputs: Tensor) -> None:
        names, schema = [metric.name for metric in self._metrics], self._dataset.schema
        split = self._dataset.splits[user]
        population = "unseen" if split.role is Role.UNSEEN else "seen"
        for metric in score(names, schema, targets, outputs).items():
            values = SELECTED, self._seed, user, population, None, len(targets), *metric
            self._rows.append(dict(zip(records.USER_COLUMNS, values, strict=True)))
        if self._keeps:
            self._diagnostics.add(
                user, network_of(self._models / model_file(user), REMEDY), outputs
            )
        if self._repeated is not None and (new := ~self._repeated[split.held_out]).any():
            self._without_repeats += score(names[:1], schema, targets[new], outputs[new]).values()

    def _record(self, like: TrialRecord) -> None:
        if self._keeps:
            notes = user_notes(self._dataset)
            rows = (
                [user, *self._choices[user], *map(len, split[1:]), "; ".join(notes[user])]
                for user, split in self._dataset.splits.items()
            )
            write_table(self._folder.path / records.SELECTION, SELECTION_COLUMNS, rows)
            self._diagnostics.write(self._folder.path)
        if self._repeated is not None:
            repeats = records.Repeats(
                test_rows=sum(len(own.held_out) for own in self._dataset.splits.values()),
                repeated=int(self._repeated.sum()),
                score_without=fmean(self._without_repeats) if self._without_repeats else None,
            )
            if repeats.test_rows - repeats.repeated < MIN_UNREPEATED_ROWS:
                repeats.score_without = _score_without_duplicates(self._experiment)
                repeats.fitted_again = True
            replace_file(self._folder.path / records.REPEATS, repeats.model_dump_json() + "\n")
        changes = {
            "number": len(self._folder.manifest.trials),
            "method": SELECTED,
            "after": None,
            "sharing": None,
            "stacking": "as each user's method",
            "judged_epochs": [],
            "chosen_round": 0,
            "models": f"{records.MODELS}/{SELECTED}",
            "history_lines": 0,
            "user_rows": len(self._rows),
            "unscored": {},
        }
        rows_in_order = sorted(self._rows, key=lambda row: row["user"])
        self._folder.finish_trial(like.model_copy(update=changes), rows_in_order)
