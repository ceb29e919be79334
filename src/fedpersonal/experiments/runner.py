"""Running an experiment's trials on any Grid. This side never sees data."""

from collections import defaultdict
from collections.abc import Hashable
from pathlib import Path
from typing import Any

from flwr.serverapp import Grid

from fedpersonal.config.experiment import Experiment, Trial
from fedpersonal.core.stacking import Stacking
from fedpersonal.errors import (
    NO_ROWS,
    BadInputError,
    DivergedError,
    MethodFailedError,
    RunFailedError,
    all_failed,
)
from fedpersonal.experiments.evaluation import Evaluation, Findings
from fedpersonal.experiments.folder import RunFolder
from fedpersonal.experiments.progress import Step, TrialProgress, planned_work
from fedpersonal.experiments.rounds import Rounds
from fedpersonal.experiments.terminal import progress
from fedpersonal.privacy.budget import Budget, charge_schema
from fedpersonal.records import MODELS, NOT_RUN, VALIDATION, TrialRecord
from fedpersonal.report import write_report
from fedpersonal.report.results import read_results, row_name
from fedpersonal.storage import write_table


def run_experiment(experiment: Experiment, folder: RunFolder, grid: Grid) -> None:
    run_trials(experiment, folder, grid)
    if experiment.evaluation.against is None:
        results = read_results(folder.path)
        validated = {row.method for row in results.rows if row.trials[0].validation is not None}
        folder.manifest.floors = [label for label in experiment.floors if label in validated]
        folder.manifest.baselines = results.best_of(experiment.floors)
        folder.save_manifest()
    report = write_report(read_results(folder.path))
    if errors := [trial.error for trial in folder.manifest.cells if trial.error]:
        others = f". The other trials are done: see {report}"
        raise RunFailedError("; ".join(errors) + others * (len(errors) < len(experiment.trials)))


def run_trials(
    experiment: Experiment, folder: RunFolder, grid: Grid, candidates: bool = False
) -> None:
    """Those that the folder does not hold yet. Nodes keep `candidates` for a fit's blend."""
    if whole := folder.budget:
        charge_schema(whole)
    trials, recorded = experiment.trials, folder.manifest.trials
    pending = [trial for trial in trials if trial.number not in recorded]
    planned: defaultdict[Hashable, float] = defaultdict(float)
    for trial in pending:
        for phase, work in planned_work(trial).items():
            planned[Step.of(trial, phase)] += work
    done = sum(sum(planned_work(t).values()) for t in trials if t.number in recorded)
    with progress(planned, done) as advance:
        for trial in pending:
            advance(0, f"{_title(trial)}: starting")
            steps = TrialProgress(trial, _title(trial), advance)
            before = experiment.predecessor(trial)
            if before and (failed := folder.manifest.trials[before.number]).error:
                folder.finish_trial(_without_predecessor(trial, failed), [])
                steps.end()
                continue
            budget = folder.budget
            budget = budget and budget.part(_title(trial), experiment.privacy_share(trial))
            evaluation = open_trial(
                experiment, trial, folder.path, folder.manifest.id, grid, candidates, budget
            )
            data_hash = evaluation.rounds.federation.directory.data_hash
            if data_hash and experiment.has_first_data(trial):
                folder.check_data(data_hash)
            if not folder.is_new:
                folder.rewind_history(trial, evaluation.rounds.done)
                steps.resume(evaluation.rounds.done)
            _run_trial(evaluation, folder, steps)
            steps.end()


def open_trial(
    experiment: Experiment,
    trial: Trial,
    folder: Path,
    run_id: str,
    grid: Grid,
    candidate: bool = False,
    budget: Budget | None = None,
) -> Evaluation:
    """As far as its checkpoints go."""
    rounds = Rounds(trial, grid, folder, run_id, experiment.predecessor(trial), budget)
    return Evaluation(rounds, folder, candidate)


def _run_trial(evaluation: Evaluation, folder: RunFolder, steps: TrialProgress) -> None:
    """A method that fails is recorded as such, or it would bar the way to all after it."""
    rounds, federation = evaluation.rounds, evaluation.rounds.federation
    trial, title, error, retry = rounds.trial, _title(rounds.trial), None, False
    folder.manifest.layout["nodes"] = len(federation.directory.nodes)
    folder.save_manifest()
    try:
        for record in rounds.run(folder):
            steps.round_done(record.round)
        steps.follow(evaluation.run(), evaluation.resumes)
        failed = {u: why for u, why in evaluation.findings.unscored.items() if why != NO_ROWS}
        if failed and not evaluation.findings.rows and trial.settings.evaluation.populations:
            raise all_failed(trial.method.label, failed)
    except (MethodFailedError, BadInputError) as cause:
        text, label = str(cause), trial.method.label
        error = title + text.removeprefix(label) if text.startswith(label) else f"{title}: {text}"
        retry = not isinstance(cause, DivergedError)
        evaluation.findings, evaluation.last_line = Findings(), None
    findings = evaluation.findings
    if evaluation.last_line:
        folder.log_round(evaluation.last_line, durably=True)
    write_validation(folder.path, trial, findings.validation)
    trial_record = TrialRecord(
        **identity(trial),
        metric=federation.metrics[0].name,
        metrics=federation.metrics,
        encoder=federation.schema.encoder or federation.schema.base,
        after=rounds.predecessor.number if rounds.predecessor else None,
        chosen_round=rounds.chosen_round,
        judged_epochs=evaluation.epochs,
        stacking=_stacking(rounds),
        layout=folder.manifest.layout,
        packages=folder.manifest.packages,
        history_lines=rounds.done + (evaluation.last_line is not None),
        user_rows=len(findings.rows),
        unscored=findings.unscored,
        unsaved=findings.unsaved,
        sharing=evaluation.sharing,
        error=error,
        retry=retry,
    )
    folder.finish_trial(trial_record, findings.rows)


def write_validation(folder: Path, trial: Trial, scores: dict[str, tuple[int, float]]) -> None:
    write_table(
        folder / VALIDATION / f"{trial.name}.csv",
        ["user", "examples", "value"],
        ([user, *own] for user, own in sorted(scores.items())),
    )


def identity(trial: Trial) -> dict[str, Any]:
    names = {"method": trial.method.label, "models": f"{MODELS}/{trial.name}"}
    return {"number": trial.number, "seed": trial.seed, "sweep": trial.point, **names}


def _without_predecessor(trial: Trial, failed: TrialRecord) -> TrialRecord:
    error = f"{_title(trial)}: it starts from `{failed.method}`, which has no model"
    changes = {"after": failed.number, "error": error, "chosen_round": 0, "history_lines": 0}
    return failed.model_copy(update=identity(trial) | changes | {"stacking": NOT_RUN})


def _stacking(rounds: Rounds) -> str:
    """What happened, which may be less than the nodes' rule allows."""
    federation, rule = rounds.federation, rounds.federation.directory.stacking
    failure = f"a stack failed with {federation.stack_error}"
    if federation.stacked:
        allowed = (each.stacking for each in federation.directory.registrations.values())
        rule = next(each for each in allowed if each.startswith("stacked"))
        return f"{rule}; {failure}" if federation.stack_error else rule
    if federation.stack_error:
        return f"one by one: {failure}"
    method, allowed_methods = rounds.strategy.round_method, federation.directory.stacking_methods
    if not method.can_stack:
        return "one by one: as the method needs"
    rule = Stacking(0, rule, tuple(allowed_methods)).of_method(method.name).rule
    return (
        "one by one: no node had enough users of like size" if rule.startswith("stacked") else rule
    )


def _title(trial: Trial) -> str:
    seed: dict[str, Any] = {"seed": trial.seed} if len(trial.settings.seeds) > 1 else {}
    return row_name(trial.method.label, trial.point | seed)
