"""Running an experiment's cells on any Grid. This side never sees data."""

from pathlib import Path
from typing import Any

from flwr.serverapp import Grid

from fedpersonal.config.experiment import Cell, Experiment
from fedpersonal.config.personal import PersonalSettings
from fedpersonal.errors import DivergedError, RunFailedError
from fedpersonal.experiments.folder import RunFolder
from fedpersonal.experiments.personal_scoring import PersonalScoring
from fedpersonal.experiments.records import CellRecord
from fedpersonal.experiments.report import write_report
from fedpersonal.experiments.results import read_results, row_name
from fedpersonal.experiments.scoring import ROLES, Scoring
from fedpersonal.experiments.storage import file_name
from fedpersonal.experiments.terminal import Advance, progress
from fedpersonal.experiments.training import Training
from fedpersonal.schema import Role


def run_cells(experiment: Experiment, folder: RunFolder, grid: Grid) -> None:
    """Run the cells that the folder does not hold yet, and write the report."""
    cells, first = experiment.cells, len(folder.manifest.cells)
    work = [_work(cell) for cell in cells]
    with progress(total=sum(work), done=sum(work[:first])) as advance:
        for number in range(first, len(cells)):
            _run_cell(number, cells[number], folder, grid, advance, resuming=number == first)
    report = write_report(read_results(folder.path))
    if errors := [cell.error for cell in folder.manifest.cells if cell.error]:
        rest = f". The other cells are done: see {report}" if len(errors) < len(cells) else ""
        raise RunFailedError("; ".join(errors) + rest)


def _run_cell(
    number: int, cell: Cell, folder: RunFolder, grid: Grid, advance: Advance, *, resuming: bool
) -> None:
    """A cell that diverges is recorded as such, or it would bar the way to all after it."""
    name, title = file_name(number, cell.method.label), _title(cell)
    advance(0, f"{title}: starting")
    training = Training(cell, grid, folder.path / "checkpoints" / f"{name}.safetensors")
    folder.check_data(training.roster.data_hash)
    folder.manifest.layout["nodes"] = len(training.roster.nodes)
    folder.save_manifest()
    if resuming:
        folder.rewind_history(training.done)
        advance(training.done, title, earlier=True)
    personal, models = isinstance(cell.method, PersonalSettings), Path("models", name)
    scoring = PersonalScoring(training, folder, name) if personal else Scoring(training)
    error = None
    try:
        for record in training.run(folder):
            advance(1, f"{title}: round {record.round}/{cell.rounds}" if cell.rounds else title)
        doing = f"{title}: {'training' if personal else 'scoring'} users"
        advance(0, doing)
        for users in scoring.score_users():
            advance(users * _user_work(cell), doing)
        scoring.save_models(folder.path / models)
    except DivergedError as diverged:
        error, scoring.rows = title + str(diverged).removeprefix(cell.method.label), []
    record_of_cell = CellRecord(
        method=cell.method.label,
        seed=cell.seed,
        sweep=cell.point,
        metric=training.roster.schema.task.metric,
        chosen_round=training.chosen_round,
        judged_epochs=cell.method.judged_epochs(cell.settings.evaluation.epochs),
        stacking=training.roster.stacking,
        layout=folder.manifest.layout,
        packages=folder.manifest.packages,
        models=models.as_posix(),
        history_lines=training.done + (personal and error is None),
        user_rows=len(scoring.rows),
        unscored=scoring.unscored,
        sharing=scoring.sharing,
        error=error,
    )
    folder.finish_cell(record_of_cell, scoring.rows)


def _work(cell: Cell) -> float:
    """In rounds."""
    settings = cell.settings
    counts = settings.dataset.user_counts
    roles = {ROLES[population] for population in settings.evaluation.populations}
    if isinstance(cell.method, PersonalSettings):
        roles.add(Role.VALIDATION if counts[Role.VALIDATION] else Role.TRAINING)
        rounds = cell.rounds
    else:
        rounds = max(cell.rounds, 1)
    return rounds + sum(counts[role] for role in roles) * _user_work(cell)


def _user_work(cell: Cell) -> float:
    """Scoring a cohort takes about a round, and training one user's own model several."""
    personal = isinstance(cell.method, PersonalSettings)
    return 10 if personal else 1 / cell.settings.users_per_round


def _title(cell: Cell) -> str:
    seed: dict[str, Any] = {"seed": cell.seed} if len(cell.settings.seeds) > 1 else {}
    return row_name(cell.method.label, cell.point | seed)
