"""Running an experiment's trials on any Grid. This side never sees data."""

from pathlib import Path
from typing import Any

from flwr.serverapp import Grid

from fedpersonal.config.experiment import Experiment, Trial
from fedpersonal.config.personal import PersonalSettings
from fedpersonal.errors import DivergedError, RunFailedError, all_failed
from fedpersonal.experiments.folder import RunFolder
from fedpersonal.experiments.personal_scoring import PersonalScoring
from fedpersonal.experiments.scoring import ROLES, Findings, RoundsScoring, Scoring
from fedpersonal.experiments.terminal import Advance, progress
from fedpersonal.experiments.training import Training, trial_name
from fedpersonal.protocol import NO_ROWS
from fedpersonal.records import VALIDATION, TrialRecord
from fedpersonal.report import write_report
from fedpersonal.report.results import read_results, row_name
from fedpersonal.schema import Role
from fedpersonal.storage import write_table

# For the progress bar, where only the nodes know how many users there are.
GUESSED_USERS = 100


def run_experiment(experiment: Experiment, folder: RunFolder, grid: Grid) -> None:
    run_trials(experiment, folder, grid)
    report = write_report(read_results(folder.path))
    if errors := [trial.error for trial in folder.manifest.cells if trial.error]:
        some = len(errors) < len(experiment.trials)
        raise RunFailedError(
            "; ".join(errors) + f". The other trials are done: see {report}" * some
        )


def run_trials(experiment: Experiment, folder: RunFolder, grid: Grid) -> None:
    """Those that the folder does not hold yet."""
    trials, first = experiment.trials, len(folder.manifest.cells)
    work = [_rounds_work(trial) + _scoring_work(trial) for trial in trials]
    with progress(total=sum(work), done=sum(work[:first])) as advance:
        for trial in trials[first:]:
            advance(0, f"{_title(trial)}: starting")
            scoring = open_trial(experiment, trial, folder.path, folder.manifest.id, grid)
            _run_trial(scoring, folder, advance, resuming=trial.number == first)


def open_trial(
    experiment: Experiment, trial: Trial, folder: Path, run_id: str, grid: Grid
) -> Scoring:
    """As far as its checkpoints go."""
    training = Training(trial, grid, folder, run_id, experiment.predecessor(trial))
    kind = PersonalScoring if isinstance(trial.method, PersonalSettings) else RoundsScoring
    return kind(training, folder)


def _run_trial(scoring: Scoring, folder: RunFolder, advance: Advance, *, resuming: bool) -> None:
    """A trial that diverges is recorded as such, or it would bar the way to all after it."""
    training, error = scoring.training, None
    trial, title = training.trial, _title(training.trial)
    folder.check_data(training.roster.data_hash)
    folder.manifest.layout["nodes"] = len(training.roster.nodes)
    folder.save_manifest()
    if resuming:
        folder.rewind_history(training.done)
        advance(training.done, title, earlier=True)
    try:
        for record in training.run(folder):
            advance(1, f"{title}: round {record.round}/{trial.rounds}" if trial.rounds else title)
        doing = (
            f"{title}: {'training' if isinstance(scoring, PersonalScoring) else 'scoring'} users"
        )
        advance(0, doing)
        for share in scoring.run():
            advance(share * _scoring_work(trial), doing)
        failed = {u: why for u, why in scoring.findings.unscored.items() if why != NO_ROWS}
        if failed and not scoring.findings.rows and trial.settings.evaluation.populations:
            raise all_failed(trial.method.label, failed)
    except DivergedError as diverged:
        error = title + str(diverged).removeprefix(trial.method.label)
        scoring.findings, scoring.last_line = Findings(), None
    findings = scoring.findings
    if scoring.last_line:
        folder.log_round(scoring.last_line, durably=True)
    write_table(
        folder.path / VALIDATION / f"{trial_name(trial)}.csv",
        ["user", "examples", "value"],
        ([user, *own] for user, own in sorted(findings.validation.items())),
    )
    record_of_trial = TrialRecord(
        method=trial.method.label,
        seed=trial.seed,
        sweep=trial.point,
        metric=training.roster.schema.task.metric,
        after=training.predecessor.number if training.predecessor else None,
        chosen_round=training.chosen_round,
        judged_epochs=trial.method.judged_epochs(trial.settings.evaluation.epochs),
        stacking=training.roster.stacking
        if trial.method.stacks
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
    folder.finish_trial(record_of_trial, findings.rows)


def _rounds_work(trial: Trial) -> int:
    return trial.rounds if isinstance(trial.method, PersonalSettings) else max(trial.rounds, 1)


def _scoring_work(trial: Trial) -> float:
    """In rounds. Scoring a cohort takes about one, and training one user's own model several."""
    settings = trial.settings
    counts = settings.dataset.user_counts or {Role.TRAINING: GUESSED_USERS}
    roles = {ROLES[population] for population in settings.evaluation.populations}
    if not isinstance(trial.method, PersonalSettings):
        return sum(counts.get(role, 0) for role in roles) / settings.users_per_round
    roles.add(Role.VALIDATION if counts.get(Role.VALIDATION) else Role.TRAINING)
    return sum(counts.get(role, 0) for role in roles) * trial.method.rounds_per_user


def _title(trial: Trial) -> str:
    seed: dict[str, Any] = {"seed": trial.seed} if len(trial.settings.seeds) > 1 else {}
    return row_name(trial.method.label, trial.point | seed)
