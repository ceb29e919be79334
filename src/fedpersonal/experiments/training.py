"""One cell's rounds, with its history, its checkpoints and the choice of its best round."""

import time
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean
from typing import Any

from flwr.app import ArrayRecord, ConfigRecord
from flwr.serverapp import Grid

from fedpersonal import protocol
from fedpersonal.config.experiment import Cell
from fedpersonal.config.methods import LocalSettings
from fedpersonal.config.personal import PersonalSettings
from fedpersonal.config.registry import METHODS
from fedpersonal.experiments.folder import RunFolder
from fedpersonal.experiments.measures import is_better
from fedpersonal.experiments.records import RoundRecord
from fedpersonal.experiments.storage import load_tensors, save_tensors
from fedpersonal.learning.learner import Tensors, under_prefix, with_prefix
from fedpersonal.models.networks import build_network
from fedpersonal.seeding import derive_seed
from fedpersonal.strategies.base import PersonalizedStrategy

CHECKPOINT_SECONDS = 30
STARTING_SECONDS = 600


class Training:
    """`chosen` is all that users need of the round that did best on validation users."""

    def __init__(self, cell: Cell, grid: Grid, checkpoint: Path) -> None:
        self.cell, self.grid, self._checkpoint = cell, grid, checkpoint
        settings = cell.settings
        personal = isinstance(cell.method, PersonalSettings)
        # A personal method without a federated start needs only the greeting and first weights.
        method = cell.method.in_rounds or (LocalSettings() if personal else cell.method)
        self.judged_epochs = method.judged_epochs(settings.evaluation.epochs)
        self.timeout = settings.runtime.timeout
        self.config = ConfigRecord({protocol.JOB: cell.job.model_dump_json()})
        self.strategy: PersonalizedStrategy[Any] = METHODS[method.name].load("strategies")(
            users_per_round=settings.users_per_round,
            seed=cell.seed,
            evaluate_epochs=self.judged_epochs,
            greeting_timeout=max(self.timeout, STARTING_SECONDS),
            **method.model_dump(),
        )
        self.roster = self.strategy.greet(grid, self.config)
        network = build_network(
            self.roster.schema, derive_seed(cell.seed, "initial weights"), **settings.model.network
        )
        self._arrays = ArrayRecord(network.state_dict())
        self.rounds = range(1, cell.rounds + 1) if cell.rounds or personal else range(1)
        self.done = 0
        self.chosen: Tensors = {} if self.rounds else network.state_dict()
        self.chosen_round = 0
        self._best: float | None = None
        if checkpoint.exists():
            self._restore()

    def run(self, folder: RunFolder) -> Iterator[RoundRecord]:
        """Each remaining round, once it is logged."""
        saved_at = self._lap = time.monotonic()
        for server_round in self.rounds[self.done :]:
            every = self.cell.settings.evaluation.every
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
            note_users()
        if validate:
            messages = strategy.configure_evaluate(server_round, self._arrays, self.config, grid)
            replies = grid.send_and_receive(messages, timeout=self.timeout) if messages else []
            strategy.aggregate_evaluate(server_round, replies)
            note_users()
            scores = found["validation_by_epochs"] = strategy.last_report.mean_scores()
            found["validation"] = fmean(scores.values()) if scores else None
            self._consider(server_round, found["validation"])
        # Since the round before, so that the lines add up to all the time that was spent.
        started, self._lap = self._lap, time.monotonic()
        return RoundRecord(
            method=self.cell.method.label,
            seed=self.cell.seed,
            sweep=self.cell.point,
            round=server_round,
            seconds=round(self._lap - started, 5),
            **found,
        )

    def _consider(self, server_round: int, score: float | None) -> None:
        """Without validation users, the latest round is chosen."""
        metric = self.roster.schema.task.metric
        if self._best is None or (score is not None and is_better(metric, score, self._best)):
            self._best, self.chosen_round = score, server_round
            self.chosen = self.strategy.shared_tensors(dict(self._arrays.to_torch_state_dict()))

    def _save(self) -> None:
        tensors = (
            with_prefix("model:", dict(self._arrays.to_torch_state_dict()))
            | with_prefix("server:", self.strategy.state())
            | with_prefix("chosen:", self.chosen)
        )
        notes = {"done": self.done, "chosen_round": self.chosen_round, "best": self._best}
        save_tensors(self._checkpoint, tensors, notes)

    def _restore(self) -> None:
        tensors, notes = load_tensors(self._checkpoint, "delete it to train that method afresh")
        self._arrays = ArrayRecord(under_prefix("model:", tensors))
        self.strategy.load_state(under_prefix("server:", tensors))
        self.chosen = under_prefix("chosen:", tensors)
        self.done, self.chosen_round, self._best = (
            notes["done"],
            notes["chosen_round"],
            notes["best"],
        )
