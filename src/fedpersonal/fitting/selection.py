"""After every method has run: each user's kept model, what it is made of, and its score."""

import io
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory
from typing import Any

import torch
from flwr.serverapp import Grid
from torch import nn

from fedpersonal import records
from fedpersonal.config.experiment import Experiment
from fedpersonal.config.files import overridden, parse_experiment
from fedpersonal.config.own import OwnSettings
from fedpersonal.core.inputs import predict
from fedpersonal.datasets.own import load
from fedpersonal.datasets.own.summary import user_notes
from fedpersonal.errors import BadInputError, RunFailedError
from fedpersonal.experiments.folder import RunFolder
from fedpersonal.experiments.launch import launch
from fedpersonal.experiments.runner import run_trials
from fedpersonal.experiments.terminal import progress
from fedpersonal.fitting.blending import Blending
from fedpersonal.fitting.checksums import CHECKSUMS, write_checksums
from fedpersonal.fitting.diagnostics import Collector
from fedpersonal.fitting.repeats import repeated_test_rows
from fedpersonal.metrics import score
from fedpersonal.records import SELECTED, TrialRecord
from fedpersonal.report import write_report
from fedpersonal.report.results import read_results
from fedpersonal.schema import Role
from fedpersonal.storage import replace_file, write_table

SELECTION_COLUMNS = ["user", "method", "reason", "train", "validation", "test", "note", "weights"]
# A score on fewer test rows than this says nothing.
MIN_UNREPEATED_ROWS = 30


def is_fitted(folder: RunFolder) -> bool:
    return folder.finished and folder.manifest.cells[-1].method == SELECTED


def run_and_select(
    experiment: Experiment, folder: RunFolder, grid: Grid, report: bool = True
) -> None:
    """A method that fails is only left out. Only the first seed's models are kept."""
    (folder.path / CHECKSUMS).unlink(missing_ok=True)
    run_trials(experiment, folder, grid, candidates=True)
    done = len(folder.manifest.trials) - len(experiment.trials)
    for seed in experiment.seeds[done:]:
        Selection(experiment, seed, folder, grid).run()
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


class Selection:
    """For the users whose rows are at hand."""

    def __init__(self, experiment: Experiment, seed: int, folder: RunFolder, grid: Grid) -> None:
        assert isinstance(experiment.dataset, OwnSettings)
        self._experiment, self._seed, self._folder, self._grid = experiment, seed, folder, grid
        self._dataset = load(experiment.dataset, seed)
        self._metrics = [metric.name for metric in folder.manifest.cells[0].metrics]
        self._keeps = seed == experiment.seeds[0]
        self._shares: dict[str | None, dict[str, float]] = {}
        self._rows: list[dict[str, Any]] = []
        self._repeated = repeated_test_rows(self._dataset) if self._keeps else None
        self._without_repeats: list[float] = []
        self._diagnostics = Collector(self._dataset)

    def run(self) -> None:
        manifest, users = self._folder.manifest, list(self._dataset.splits)
        recorded = [record for record in manifest.trials.values() if record.seed == self._seed]
        if all(record.error for record in recorded):
            raise RunFailedError("; ".join(str(record.error) for record in recorded))
        with progress({None: len(users)}) as advance:
            advance(0, "blending the methods")
            blending = Blending(
                self._experiment, self._seed, self._folder.path, manifest, self._grid
            )
            blending.make_candidates(users)
            advance(0, "making each user's model")
            models = blending.models(users)
            for model in blending.saving(models) if self._keeps else models:
                self._shares[model.user] = model.shares
                self._score(str(model.user), blending.module(model))
                advance(1, "making each user's model")
        for user, reason in blending.failed.items():
            raise RunFailedError(f"no method could make a model for {user!r}: {reason}")
        if self._keeps:
            blending.save_shared()
        self._record(next(record for record in recorded if not record.error))

    def _score(self, user: str, model: nn.Module) -> None:
        dataset, names, split = self._dataset, self._metrics, self._dataset.splits[user]
        if not len(test := split.held_out):
            return
        schema, targets = dataset.schema, torch.from_numpy(dataset.targets[test])
        outputs = predict(model, torch.from_numpy(dataset.encode(test)))
        population = "unseen" if split.role is Role.UNSEEN else "seen"
        for metric in score(names, schema, targets, outputs).items():
            values = SELECTED, self._seed, user, population, None, len(targets), *metric
            self._rows.append(dict(zip(records.USER_COLUMNS, values, strict=True)))
        if self._keeps:
            self._diagnostics.add(user, model, outputs)
        if self._repeated is not None and (new := ~self._repeated[test]).any():
            self._without_repeats += score(names[:1], schema, targets[new], outputs[new]).values()

    def _line(self, user: str, notes: list[str]) -> list[Any]:
        shares, split = self._shares[user], self._dataset.splits[user]
        reason = "the largest part of its blend" if len(shares) > 1 else "the whole of its blend"
        weights = "; ".join(f"{label} {share:.2f}" for label, share in shares.items())
        return [user, next(iter(shares)), reason, *map(len, split[1:]), "; ".join(notes), weights]

    def _record(self, like: TrialRecord) -> None:
        if self._keeps:
            notes = user_notes(self._dataset)
            rows = (self._line(user, notes[user]) for user in self._dataset.splits)
            write_table(self._folder.path / records.SELECTION, SELECTION_COLUMNS, rows)
            self._diagnostics.write(self._folder.path)
        if self._repeated is not None:
            repeats = records.Repeats(
                test_rows=sum(len(own.held_out) for own in self._dataset.splits.values()),
                repeated=int(self._repeated.sum()),
                score_without=fmean(self._without_repeats) if self._without_repeats else None,
            )
            few = repeats.test_rows - repeats.repeated < MIN_UNREPEATED_ROWS
            # A site cannot fit again by itself, and a private fit has no budget left for it.
            if few and not (self._dataset.settings.site or self._experiment.privacy.epsilon):
                repeats.score_without = _score_without_duplicates(self._experiment)
                repeats.fitted_again = True
            replace_file(self._folder.path / records.REPEATS, repeats.model_dump_json() + "\n")
        changes = {
            "number": len(self._folder.manifest.trials),
            "method": SELECTED,
            "after": None,
            "sharing": None,
            "stacking": "as each user's methods",
            "judged_epochs": [],
            "chosen_round": 0,
            "models": f"{records.MODELS}/{SELECTED}",
            "history_lines": 0,
            "user_rows": len(self._rows),
            "unscored": {},
        }
        rows_in_order = sorted(self._rows, key=lambda row: row["user"])
        self._folder.finish_trial(like.model_copy(update=changes), rows_in_order)
