"""One trial's rounds, with its history, its checkpoints and the choice of its best round."""

import time
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from flwr.app import ArrayRecord, ConfigRecord
from flwr.serverapp import Grid

from fedpersonal import protocol
from fedpersonal.config.experiment import Trial
from fedpersonal.core.tensors import (
    Tensors,
    cloned,
    tensor_bytes,
    under_prefix,
    upcast,
    with_prefix,
)
from fedpersonal.errors import MethodFailedError, all_failed
from fedpersonal.experiments.backups import Backups
from fedpersonal.experiments.folder import RunFolder
from fedpersonal.frozen import Frozen
from fedpersonal.models.factory import initial_network
from fedpersonal.privacy.budget import Budget, PrivacyRecord
from fedpersonal.privacy.settings import PrivacySettings
from fedpersonal.records import CHECKPOINTS, MODELS, RoundRecord
from fedpersonal.storage import load_tensors
from fedpersonal.strategies.strategy import PersonalizedStrategy
from fedpersonal.strategies.validation import MIN_CONCLUSIVE_FAULTS, failures, skipped

CHECKPOINT_SECONDS = 30
AFRESH = "delete it to train that method afresh"


class Rounds:
    """`chosen` is all that users need of the round that did best on validation users.

    `validation` has each of those users' rows and score in that round.
    """

    def __init__(
        self,
        trial: Trial,
        grid: Grid,
        folder: Path,
        run_id: str,
        predecessor: Trial | None = None,
        budget: Budget | None = None,
    ) -> None:
        self.trial, self.predecessor, self._grid, self._folder = trial, predecessor, grid, folder
        settings, method = trial.settings, trial.method
        self.epochs = (method.round_method or method).validation_epochs(settings.evaluation.epochs)
        self.strategy = PersonalizedStrategy(
            method,
            **settings.model_dump(include={"users_per_round", "quorum", "max_weight_ratio"}),
            **settings.runtime.model_dump(include={"wait", "min_nodes"}),
            **settings.evaluation.model_dump(include={"refit", "metrics"}),
            aggregator=settings.aggregator,
            privacy=settings.privacy,
            evaluate_epochs=self.epochs or [0],
            seed=trial.seed,
            run_id=f"{run_id}/{trial.number}",
        )
        self.strategy.reset(trial.rounds, budget or _spent(settings.privacy))
        self._config = ConfigRecord({protocol.JOB: trial.job.model_dump_json()})
        federation = self.federation = self.strategy.connect(grid, self._config)
        federation.timeout = settings.runtime.timeout
        self.arguments = settings.model.network(federation.schema)
        self.network = initial_network(
            federation.schema, trial.seed, self.arguments, torch.empty(0)
        )
        federation.frozen = Frozen(self.network.frozen if method.uses_network else {})
        weights = self.network.weights()
        if predecessor and method.uses_network:
            earlier = under_prefix("chosen:", self._load(predecessor, "run in a new folder")[0])
            weights = {name: earlier[name] for name in weights}
        elif predecessor and method.by_epochs:
            earlier = self._load(predecessor, "run in a new folder")[0]
            self.strategy.load_state(under_prefix("server:", earlier))
        self._arrays = cloned(weights)
        self._rounds = trial.round_numbers
        self.done = self.chosen_round = 0
        self._chosen: Tensors | None = None
        self.validation: dict[str, tuple[int, float]] = {}
        self._best: float | None = None
        self.checkpoint = self._checkpoint(trial)
        federation.sums_folder = self.checkpoint.with_suffix(".sums")
        self._backups = Backups(self.strategy, self.checkpoint, tensor_bytes(weights))
        if self.checkpoint.exists():
            self._restore()
        else:
            self._backups.discard()

    @property
    def chosen(self) -> Tensors:
        return self._shared() if self._chosen is None else self._chosen

    def _shared(self) -> Tensors:
        return self.strategy.shared_tensors(cloned(self._arrays))

    def save(
        self, path: Path, tensors: Tensors, notes: dict[str, Any], folder: Path | None = None
    ) -> None:
        """With a reference to the network's frozen tensors, which are kept in `folder`."""
        self.federation.frozen.save_with(path, tensors, notes, folder or self._folder / MODELS)

    def adopt(self, chosen: Tensors, chosen_round: int, frozen: Tensors) -> None:
        """Takes the outcome of rounds that another server ran."""
        self._chosen, self.chosen_round, self.done = chosen, chosen_round, len(self._rounds)
        self.federation.frozen = Frozen(frozen)
        if self._rounds:
            self._save()

    def run(self, folder: RunFolder) -> Iterator[RoundRecord]:
        """Each remaining round, once it is logged."""
        saved_at = self._lap = time.monotonic()
        for server_round in self._rounds[self.done :]:
            validate = self.trial.validates(server_round)
            record = self._round(server_round, validate)
            self.done += 1
            save = validate or time.monotonic() - saved_at > CHECKPOINT_SECONDS
            # Noise that no seed gives cannot be drawn again, so its round must not be lost.
            save |= bool((budget := self.federation.budget) and not budget.seeded)
            folder.log_round(record, durably=save)
            if save:
                self._save()
                saved_at = time.monotonic()
            yield record

    def _round(self, server_round: int, validate: bool) -> RoundRecord:
        strategy, grid, federation = self.strategy, self._grid, self.federation
        found: dict[str, Any] = {"failed": {}, "skipped": {}}

        def note_users() -> None:
            if federation.budget:  # their names would tell who was sampled
                return
            found["failed"] |= failures(strategy.results)
            found["skipped"] |= skipped(strategy.results)

        if server_round:
            messages = strategy.begin_round(server_round, self._arrays, self._config, grid)
            replies = federation.nodes.send(messages, federation.timeout)
            arrays, metrics = strategy.end_round(server_round, replies)
            self._arrays = cloned(arrays) if arrays else self._arrays
            found |= metrics
            self._backups.changed.update(strategy.results.keys() - skipped(strategy.results).keys())
            note_users()
        if validate and not strategy.is_due(server_round):
            self._consider(server_round, None)
        elif validate:
            record = ArrayRecord(self._arrays)
            messages = strategy.configure_evaluate(server_round, record, self._config, grid)
            replies = federation.nodes.send(messages, federation.timeout)
            counts = strategy.aggregate_evaluate(server_round, replies) is not None
            note_users()
            self._check_validation(server_round)
            scores = strategy.mean_scores(federation.metrics[0].name) if counts else {}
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

    def _check_validation(self, server_round: int) -> None:
        """Rounds that a faulty method cannot score could not be chosen from once it is mended."""
        failed = failures(self.strategy.results)
        if len(failed) == len(self.strategy.results) >= MIN_CONCLUSIVE_FAULTS:
            error = all_failed(f"{self.trial.method.label}, round {server_round}", failed)
            if isinstance(error, MethodFailedError):
                raise error

    def _consider(self, server_round: int, score: float | None) -> None:
        """Without validation users, the latest round is chosen."""
        metric, last = self.federation.metrics[0], max(self.epochs)
        if self._best is None or (score is not None and metric.is_better(score, self._best)):
            self._best, self.chosen_round, self._chosen = score, server_round, self._shared()
            self.validation = {
                user: (result.examples, result.scores[last][metric.name])
                for user, result in self.strategy.results.items()
                if metric.name in result.scores.get(last, ())
            }

    def _save(self) -> None:
        self._backups.save()
        tensors = (
            with_prefix("model:", self._arrays)
            | with_prefix("server:", self.strategy.state())
            | with_prefix("chosen:", self.chosen)
        )
        notes = {
            "done": self.done,
            "chosen_round": self.chosen_round,
            "best": self._best,
            "validation": self.validation,
            "stacked": self.federation.stacked,
            "stack_error": self.federation.stack_error,
            "backed_up": self._backups.needed,
        }
        self.save(self.checkpoint, tensors, notes)
        self.federation.options["needed_rounds"] = [self.chosen_round, self.done]

    def _restore(self) -> None:
        (tensors, notes), federation = self._load(self.trial, AFRESH), self.federation
        self._arrays = under_prefix("model:", tensors)
        self.strategy.load_state(under_prefix("server:", tensors))
        self._chosen = under_prefix("chosen:", tensors)
        self.done, self.chosen_round = notes["done"], notes["chosen_round"]
        self._best, self.validation = notes["best"], notes["validation"]
        federation.stacked = notes.get("stacked", False)
        federation.stack_error = notes.get("stack_error", "")
        federation.options["needed_rounds"] = [self.chosen_round, self.done]
        self._backups.restore(notes.get("backed_up", False))

    def _load(self, trial: Trial, remedy: str) -> tuple[Tensors, dict[str, Any]]:
        """Also takes up the frozen tensors that it was trained with. Format 1 holds them itself."""
        tensors, notes = load_tensors(path := self._checkpoint(trial), remedy)
        stored = Frozen.of(path, notes).tensors | under_prefix("model:", tensors)
        frozen = self.federation.frozen.tensors
        self.federation.frozen = Frozen({name: stored.get(name, t) for name, t in frozen.items()})
        others = {key: t for key, t in tensors.items() if key.partition(":")[2] not in frozen}
        return {key: upcast(tensor) for key, tensor in others.items()}, notes

    def _checkpoint(self, trial: Trial) -> Path:
        return self._folder / CHECKPOINTS / f"{trial.name}.safetensors"


def _spent(privacy: PrivacySettings) -> Budget | None:
    """For a trial that is opened again after its run: nothing is left for a new release."""
    record = PrivacyRecord.of(privacy)
    return Budget(privacy, record, share=0) if record else None
