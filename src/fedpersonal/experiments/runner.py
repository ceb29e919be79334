"""Running an experiment's cells on any Grid. This side never sees data."""

from pathlib import Path
from typing import Any

from flwr.serverapp import Grid

from fedpersonal.config.experiment import Cell, Experiment
from fedpersonal.config.personal import PersonalSettings
from fedpersonal.errors import DivergedError, RunFailedError, all_failed
from fedpersonal.experiments.folder import RunFolder
from fedpersonal.experiments.personal_scoring import PersonalScoring
from fedpersonal.experiments.records import VALIDATION, CellRecord
from fedpersonal.experiments.report import write_report
from fedpersonal.experiments.results import read_results, row_name
from fedpersonal.experiments.scoring import ROLES, Findings, RoundsScoring, Scoring
from fedpersonal.experiments.terminal import Advance, progress
from fedpersonal.experiments.training import Training, cell_name
from fedpersonal.protocol import NO_ROWS
from fedpersonal.schema import Role
from fedpersonal.storage import write_table

# For the progress bar, where only the nodes know how many users there are.
GUESSED_USERS = 100


def run_experiment(experiment: Experiment, folder: RunFolder, grid: Grid) -> None:
    run_cells(experiment, folder, grid)
    report = write_report(read_results(folder.path))
    if errors := [cell.error for cell in folder.manifest.cells if cell.error]:
        some = len(errors) < len(experiment.cells)
        raise RunFailedError("; ".join(errors) + f". The other cells are done: see {report}" * some)


def run_cells(experiment: Experiment, folder: RunFolder, grid: Grid) -> None:
    """Those that the folder does not hold yet."""
    cells, first = experiment.cells, len(folder.manifest.cells)
    work = [_rounds_work(cell) + _scoring_work(cell) for cell in cells]
    with progress(total=sum(work), done=sum(work[:first])) as advance:
        for cell in cells[first:]:
            advance(0, f"{_title(cell)}: starting")
            scoring = open_cell(experiment, cell, folder.path, folder.manifest.id, grid)
            _run_cell(scoring, folder, advance, resuming=cell.number == first)


def open_cell(experiment: Experiment, cell: Cell, folder: Path, run_id: str, grid: Grid) -> Scoring:
    """As far as its checkpoints go."""
    training = Training(cell, grid, folder, run_id, experiment.predecessor(cell))
    kind = PersonalScoring if isinstance(cell.method, PersonalSettings) else RoundsScoring
    return kind(training, folder)


def _run_cell(scoring: Scoring, folder: RunFolder, advance: Advance, *, resuming: bool) -> None:
    """A cell that diverges is recorded as such, or it would bar the way to all after it."""
    training, error = scoring.training, None
    cell, title = training.cell, _title(training.cell)
    folder.check_data(training.roster.data_hash)
    folder.manifest.layout["nodes"] = len(training.roster.nodes)
    folder.save_manifest()
    if resuming:
        folder.rewind_history(training.done)
        advance(training.done, title, earlier=True)
    try:
        for record in training.run(folder):
            advance(1, f"{title}: round {record.round}/{cell.rounds}" if cell.rounds else title)
        doing = (
            f"{title}: {'training' if isinstance(scoring, PersonalScoring) else 'scoring'} users"
        )
        advance(0, doing)
        for share in scoring.run():
            advance(share * _scoring_work(cell), doing)
        failed = {u: why for u, why in scoring.findings.unscored.items() if why != NO_ROWS}
        if failed and not scoring.findings.rows and cell.settings.evaluation.populations:
            raise all_failed(cell.method.label, failed)
    except DivergedError as diverged:
        error = title + str(diverged).removeprefix(cell.method.label)
        scoring.findings, scoring.last_line = Findings(), None
    findings = scoring.findings
    if scoring.last_line:
        folder.log_round(scoring.last_line, durably=True)
    write_table(
        folder.path / VALIDATION / f"{cell_name(cell)}.csv",
        ["user", "examples", "value"],
        ([user, *own] for user, own in sorted(findings.validation.items())),
    )
    record_of_cell = CellRecord(
        method=cell.method.label,
        seed=cell.seed,
        sweep=cell.point,
        metric=training.roster.schema.task.metric,
        after=training.predecessor.number if training.predecessor else None,
        chosen_round=training.chosen_round,
        judged_epochs=cell.method.judged_epochs(cell.settings.evaluation.epochs),
        stacking=training.roster.stacking
        if cell.method.stacks
        else "one by one: as the method needs",
        layout=folder.manifest.layout,
        packages=folder.manifest.packages,
        models=scoring.models.relative_to(folder.path).as_posix(),
        history_lines=training.done + (scoring.last_line is not None),
        user_rows=len(findings.rows),
        unscored=findings.unscored,
        unsaved=findings.unsaved,
        sharing=scoring.sharing,
        error=error,
    )
    folder.finish_cell(record_of_cell, findings.rows)


def _rounds_work(cell: Cell) -> int:
    return cell.rounds if isinstance(cell.method, PersonalSettings) else max(cell.rounds, 1)


def _scoring_work(cell: Cell) -> float:
    """In rounds. Scoring a cohort takes about one, and training one user's own model several."""
    settings = cell.settings
    counts = settings.dataset.user_counts or {Role.TRAINING: GUESSED_USERS}
    roles = {ROLES[population] for population in settings.evaluation.populations}
    if not isinstance(cell.method, PersonalSettings):
        return sum(counts.get(role, 0) for role in roles) / settings.users_per_round
    roles.add(Role.VALIDATION if counts.get(Role.VALIDATION) else Role.TRAINING)
    return sum(counts.get(role, 0) for role in roles) * cell.method.rounds_per_user


def _title(cell: Cell) -> str:
    seed: dict[str, Any] = {"seed": cell.seed} if len(cell.settings.seeds) > 1 else {}
    return row_name(cell.method.label, cell.point | seed)
