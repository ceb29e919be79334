"""One trial's rounds, with its history, its checkpoints and the choice of its best round."""

import time
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean
from typing import Any

from flwr.app import ArrayRecord, ConfigRecord
from flwr.serverapp import Grid

from fedpersonal import protocol
from fedpersonal.config.experiment import Trial
from fedpersonal.config.methods import LocalSettings
from fedpersonal.config.personal import PersonalSettings
from fedpersonal.config.registry import METHODS
from fedpersonal.core.learner import Tensors, under_prefix, with_prefix
from fedpersonal.core.seeding import derive_seed
from fedpersonal.experiments.backups import Backups
from fedpersonal.experiments.folder import RunFolder
from fedpersonal.models.networks import build_network
from fedpersonal.records import CHECKPOINTS, RoundRecord
from fedpersonal.schema import is_better
from fedpersonal.storage import file_name, load_tensors, save_tensors
from fedpersonal.strategies.base import PersonalizedStrategy
from fedpersonal.strategies.reception import Reception
from fedpersonal.strategies.roster import Roster

CHECKPOINT_SECONDS = 30
AFRESH = "delete it to train that method afresh"


def trial_name(trial: Trial) -> str:
    return file_name(trial.number, trial.method.label)


def schedule_of(trial: Trial, run_id: str) -> dict[str, Any]:
    settings = trial.settings
    return {
        **settings.model_dump(include={"users_per_round", "quorum", "max_weight_ratio"}),
        **settings.runtime.model_dump(include={"wait", "min_nodes"}),
        "seed": trial.seed,
        "refit": settings.evaluation.refit,
        "run_id": f"{run_id}/{trial.number}",
    }


class Training:
    """`chosen` is all that users need of the round that did best on validation users.

    `validation` has each of those users' rows and score in that round.
    """

    def __init__(
        self, trial: Trial, grid: Grid, folder: Path, run_id: str, predecessor: Trial | None = None
    ) -> None:
        self.trial, self.grid, self.run_id, self.predecessor = trial, grid, run_id, predecessor
        self.checkpoint = _checkpoint(folder, trial)
        settings = trial.settings
        personal = isinstance(trial.method, PersonalSettings)
        # A personal method without a federated start needs only the greeting and first weights.
        method = trial.method.in_rounds or (LocalSettings() if personal else trial.method)
        self.judged_epochs = method.judged_epochs(settings.evaluation.epochs)
        self.timeout = settings.runtime.timeout
        self.config = ConfigRecord({protocol.JOB: trial.job.model_dump_json()})
        self.strategy: PersonalizedStrategy[Any] = METHODS[method.name].load("strategies")(
            evaluate_epochs=self.judged_epochs, **schedule_of(trial, run_id), **method.model_dump()
        )
        self.reception: Reception = self.strategy.greet(grid, self.config)
        self.network = settings.model.network(schema := self.roster.schema)
        network = build_network(schema, derive_seed(trial.seed, "initial weights"), **self.network)
        weights = dict(network.state_dict())
        if predecessor:
            earlier, _ = load_tensors(_checkpoint(folder, predecessor), "run in a new folder")
            weights = {name: earlier[f"chosen:{name}"] for name in weights}
        self._arrays = ArrayRecord(weights)
        self.rounds = range(1, trial.rounds + 1) if trial.rounds or personal else range(1)
        self.done = 0
        self.strategy.reset(trial.rounds)
        self._backups = Backups(self.strategy, self.checkpoint.with_suffix(""), self.timeout)
        self.chosen: Tensors = {} if self.rounds else weights
        self.chosen_round = 0
        self.validation: dict[str, tuple[int, float]] = {}
        self._best: float | None = None
        if self.checkpoint.exists():
            self._restore()

    @property
    def roster(self) -> Roster:
        return self.reception.roster

    def run(self, folder: RunFolder) -> Iterator[RoundRecord]:
        """Each remaining round, once it is logged."""
        saved_at = self._lap = time.monotonic()
        for server_round in self.rounds[self.done :]:
            every = self.trial.settings.evaluation.every
            validate = server_round % every == 0 or server_round == self.rounds[-1]
            record = self._round(server_round, validate)
            self.done += 1
            save = validate or time.monotonic() - saved_at > CHECKPOINT_SECONDS
            folder.log_round(record, durably=save)
            if save:
                self._save()
                saved_at = time.monotonic()
            yield record

    def _round(self, server_round: int, validate: bool) -> RoundRecord:
        strategy, grid = self.strategy, self.grid
        found: dict[str, Any] = {"failed": {}, "skipped": {}}

        def note_users() -> None:
            found["failed"] |= strategy.last_report.failed
            found["skipped"] |= strategy.last_report.skipped

        if server_round:
            messages = strategy.configure_train(server_round, self._arrays, self.config, grid)
            replies = grid.send_and_receive(messages, timeout=self.timeout)
            arrays, metrics = strategy.aggregate_train(server_round, replies)
            self._arrays = arrays or self._arrays
            found |= metrics
            self._backups.changed.update(strategy.last_report.trained, strategy.last_report.failed)
            note_users()
        if validate:
            messages = strategy.configure_evaluate(server_round, self._arrays, self.config, grid)
            replies = grid.send_and_receive(messages, timeout=self.timeout) if messages else []
            counts = strategy.aggregate_evaluate(server_round, replies) is not None
            note_users()
            scores = strategy.last_report.mean_scores() if counts else {}
            found["validation_by_epochs"] = scores
            found["validation"] = fmean(scores.values()) if scores else None
            self._consider(server_round, found["validation"])
        # Since the round before, so that the lines add up to all the time that was spent.
        started, self._lap = self._lap, time.monotonic()
        return RoundRecord(
            method=self.trial.method.label,
            seed=self.trial.seed,
            sweep=self.trial.point,
            round=server_round,
            seconds=round(self._lap - started, 5),
            **found,
        )

    def _consider(self, server_round: int, score: float | None) -> None:
        """Without validation users, the latest round is chosen."""
        metric = self.roster.schema.task.metric
        if self._best is None or (score is not None and is_better(metric, score, self._best)):
            self._best, self.chosen_round = score, server_round
            self.validation = {
                user: (own.examples, own.by_epochs[max(self.judged_epochs)])
                for user, own in self.strategy.last_report.scored.items()
            }
            self.chosen = self.strategy.shared_tensors(dict(self._arrays.to_torch_state_dict()))

    def _save(self) -> None:
        self._backups.save()
        tensors = (
            with_prefix("model:", dict(self._arrays.to_torch_state_dict()))
            | with_prefix("server:", self.strategy.state())
            | with_prefix("chosen:", self.chosen)
        )
        notes = {"done": self.done, "chosen_round": self.chosen_round, "best": self._best}
        save_tensors(self.checkpoint, tensors, notes | {"validation": self.validation})
        self.strategy.needed_rounds = [self.chosen_round, self.done]

    def _restore(self) -> None:
        tensors, notes = load_tensors(self.checkpoint, AFRESH)
        self._arrays = ArrayRecord(under_prefix("model:", tensors))
        self.strategy.load_state(under_prefix("server:", tensors))
        self.chosen = under_prefix("chosen:", tensors)
        self.done, self.chosen_round = notes["done"], notes["chosen_round"]
        self._best, self.validation = notes["best"], notes["validation"]
        self.strategy.needed_rounds = [self.chosen_round, self.done]
        self._backups.restore()


def _checkpoint(folder: Path, trial: Trial) -> Path:
    return folder / CHECKPOINTS / f"{trial_name(trial)}.safetensors"
