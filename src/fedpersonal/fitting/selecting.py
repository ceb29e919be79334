"""After every method has run: each user's chosen model, its score, and the reason for it."""

from itertools import groupby
from pathlib import Path
from typing import Any

from flwr.serverapp import Grid

from fedpersonal.config.experiment import Cell, Experiment
from fedpersonal.config.own import OwnSettings
from fedpersonal.datasets.own import load
from fedpersonal.datasets.own.summary import user_notes
from fedpersonal.errors import RunFailedError
from fedpersonal.experiments import records
from fedpersonal.experiments.folder import RunFolder
from fedpersonal.experiments.records import SELECTED, CellRecord, Manifest
from fedpersonal.experiments.report import write_report
from fedpersonal.experiments.results import read_results
from fedpersonal.experiments.runner import open_cell, run_cells
from fedpersonal.experiments.saved_models import as_network
from fedpersonal.experiments.terminal import progress
from fedpersonal.experiments.training import cell_name
from fedpersonal.fitting.choosing import Choice, Scores, choose, ranking
from fedpersonal.fitting.recipes import SHARED
from fedpersonal.learning.learner import score
from fedpersonal.learning.personal import predict
from fedpersonal.storage import read_table, write_table

SELECTION_COLUMNS = ["user", "method", "reason", "train", "validation", "test", "note"]


def is_fitted(folder: RunFolder) -> bool:
    return folder.finished and folder.manifest.cells[-1].method == SELECTED


def run_and_select(experiment: Experiment, folder: RunFolder, grid: Grid) -> None:
    """A method that diverges is only left out. Only the first seed's models are kept."""
    run_cells(experiment, folder, grid)
    done = len(folder.manifest.cells) - len(experiment.cells)
    for seed, cells in groupby(experiment.cells, lambda cell: cell.seed):
        if seed not in experiment.seeds[:done]:
            Selection(experiment, list(cells), folder, grid).run()
    write_report(read_results(folder.path))


def validation_scores(cells: list[Cell], manifest: Manifest, folder: Path) -> Scores:
    return {
        cell.method.label: {
            row["user"]: (int(row["examples"]), float(row["value"]))
            for row in read_table(folder / records.VALIDATION / f"{cell_name(cell)}.csv")
        }
        for cell in cells
        if manifest.cells[cell.number].error is None
    }


class Selection:
    def __init__(
        self, experiment: Experiment, cells: list[Cell], folder: RunFolder, grid: Grid
    ) -> None:
        assert isinstance(experiment.dataset, OwnSettings)
        self._experiment, self._folder, self._grid = experiment, folder, grid
        self._cells, self._seed = {cell.method.label: cell for cell in cells}, cells[0].seed
        self._population = load(experiment.dataset, self._seed)
        self._positions = {user.id: at for at, user in enumerate(self._population.users)}
        self._metric = self._population.schema.task.metric
        self._scores = validation_scores(cells, folder.manifest, folder.path)
        self._models = folder.path / records.MODELS / SELECTED
        self._keeps = self._seed == experiment.seeds[0]
        self._choices: dict[str, Choice] = {}
        self._rows: list[dict[str, Any]] = []

    def run(self) -> None:
        shared = self._folder.manifest.cells[self._cells[SHARED].number]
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
        scoring = open_cell(
            self._experiment, self._cells[label], folder.path, folder.manifest.id, self._grid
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

    def _record(self, shared: CellRecord) -> None:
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
        self._folder.finish_cell(shared.model_copy(update=changes), rows_in_order)
