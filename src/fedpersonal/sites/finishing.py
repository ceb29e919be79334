"""A site's own fit, from what all sites have learned and the candidates that it holds."""

import shutil
from dataclasses import replace
from pathlib import Path
from statistics import fmean

from flwr.clientapp import ClientApp
from flwr.serverapp import Grid

from fedpersonal import records
from fedpersonal.clients.handlers import add_handlers
from fedpersonal.config.experiment import Experiment, Trial
from fedpersonal.core.tensors import Tensors
from fedpersonal.datasets.own import holding
from fedpersonal.datasets.own.dataset import OwnDataset
from fedpersonal.errors import BadMessageError
from fedpersonal.experiments.folder import RunFolder
from fedpersonal.experiments.own_data import describe_own_data
from fedpersonal.experiments.runner import identity, open_trial, write_validation
from fedpersonal.fitting.blending import blend_file
from fedpersonal.fitting.selection import run_and_select
from fedpersonal.fitting.stored_rows import store_rows_of_fit
from fedpersonal.fitting.update import update_fit
from fedpersonal.privacy.ledger import LEDGER, Ledger
from fedpersonal.records import RoundRecord, TrialRecord
from fedpersonal.runtime.inline import InlineGrid
from fedpersonal.sites.boundary import Boundary
from fedpersonal.sites.messages import Outcome
from fedpersonal.storage import save_tensors


def finish(
    path: Path,
    experiment: Experiment,
    dataset: OwnDataset,
    boundary: Boundary,
    outcome: Outcome,
    learned: dict[int | None, Tensors],
) -> None:
    """Any earlier fit in the folder can be used until this one is whole."""
    trials = experiment.trials
    if len(outcome.trials) != len(trials) or len(trials) not in learned:
        raise BadMessageError("the organizer's outcome is not that of the run's methods")
    app, node = ClientApp(), replace(boundary.node, failure_rate=0)
    add_handlers(app, lambda context, config: node)
    grid = InlineGrid(app, 1)

    def fit_into(staged: Path) -> None:
        shutil.rmtree(staged, ignore_errors=True)
        with RunFolder.open(staged, experiment) as folder:
            folder.manifest.id, folder.manifest.data_hash = outcome.run, dataset.data_hash
            folder.manifest.privacy = outcome.privacy if experiment.privacy.epsilon else None
            with folder.running({"engine": records.SITES_ENGINE}):
                if (path / LEDGER).exists():  # for the report
                    Ledger.read(path).write(staged)
                describe_own_data(experiment, staged)
                store_rows_of_fit(staged, dataset)
                for trial, record in zip(trials, outcome.trials, strict=True):
                    tensors = learned.get(trial.number, {})
                    _adopt(experiment, trial, record, tensors, folder, grid, boundary)
                save_tensors(blend_file(staged, experiment.seeds[0]), learned[len(trials)], {})
                run_and_select(experiment, folder, grid)

    with holding(dataset):
        update_fit(path, experiment, fit_into)


def _adopt(
    experiment: Experiment,
    trial: Trial,
    record: TrialRecord,
    learned: Tensors,
    folder: RunFolder,
    grid: Grid,
    boundary: Boundary,
) -> None:
    """It counts as failed only if it did for all sites, since the blend was made of the others."""
    before = experiment.predecessor(trial)
    changes = identity(trial) | {"after": before and before.number, "user_rows": 0}
    changes |= {"history_lines": 0, "layout": folder.manifest.layout}
    if record.error:
        folder.finish_trial(record.model_copy(update=changes), [])
        return
    evaluation = open_trial(experiment, trial, folder.path, folder.manifest.id, grid, True)
    evaluation.adopt(learned, record.chosen_round)
    findings, results = evaluation.findings, boundary.validation(trial.number)
    validation = {
        user: (result.examples, score)
        for user, result in results.items()
        if result.scores
        and (score := result.scores[max(result.scores)].get(record.metric)) is not None
    }
    write_validation(folder.path, trial, validation)
    line = RoundRecord(
        method=trial.method.label,
        seed=trial.seed,
        sweep=trial.point,
        round=record.chosen_round,
        personal=True,
        validation=fmean(score for _, score in validation.values()) if validation else None,
        seconds=0,
    )
    folder.log_round(line, durably=True)
    failed = {user: result.error for user, result in results.items() if result.error}
    changes |= {"history_lines": 1, "user_rows": len(findings.rows)}
    changes |= {"unscored": findings.unscored | failed, "judged_epochs": evaluation.epochs}
    folder.finish_trial(record.model_copy(update=changes), findings.rows)
