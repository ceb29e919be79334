"""What follows a cell's rounds: every user's test score, and the models that are kept."""

from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

from flwr.app import Message

from fedpersonal import protocol
from fedpersonal.config.experiment import Population
from fedpersonal.errors import RunFailedError
from fedpersonal.experiments.records import USER_COLUMNS, Sharing
from fedpersonal.experiments.storage import file_name, save_tensors
from fedpersonal.experiments.training import Training
from fedpersonal.learning.learner import Tensors
from fedpersonal.protocol import Report
from fedpersonal.schema import Role
from fedpersonal.strategies.exchange import Exchange

ROLES: dict[Population, Role] = {"unseen": Role.UNSEEN, "seen": Role.TRAINING}

# Users in one exchange: few enough to keep the progress bar moving and exports small.
SCORED_AT_ONCE, EXPORTED_AT_ONCE = 100, 10


class Scoring:
    def __init__(self, training: Training) -> None:
        self._training, self._settings = training, training.cell.settings
        self._epochs = sorted({*self._settings.evaluation.epochs, *training.judged_epochs})
        self._saved_epochs: int | None = max(training.judged_epochs)
        self.sharing: Sharing | None = None
        self.rows: list[dict[str, Any]] = []
        self.unscored: dict[str, str] = {}

    def score_users(self) -> Iterator[int]:
        """Fills `rows`, and yields the number of users in each batch that is done."""
        for population, role in ROLES.items():
            if population in self._settings.evaluation.populations:
                for users in self._batches(role, SCORED_AT_ONCE):
                    exchange, replies = self._ask(protocol.EVALUATE, users, self._epochs)
                    self._add_rows(population, exchange.gather(replies))
                    yield len(users)

    def _add_rows(self, population: Population, report: Report) -> None:
        self.unscored |= dict(sorted((report.failed | report.skipped).items()))
        for user, score in sorted(report.scored.items()):
            for epochs, value in sorted(score.by_epochs.items()):
                self._add_row(population, user, epochs, score.examples, value)

    def _add_row(
        self, population: Population, user: str, epochs: int | None, examples: int, value: float
    ) -> None:
        cell, metric = self._training.cell, self._training.roster.schema.task.metric
        values = cell.method.label, cell.seed, user, population, epochs, examples, metric, value
        self.rows.append(dict(zip(USER_COLUMNS, values, strict=True)))

    def save_models(self, folder: Path) -> None:
        training = self._training
        notes = {
            "network": self._network,
            "schema": asdict(training.roster.schema),
            "method": training.cell.method.model_dump(),
            "round": training.chosen_round,
        }
        self._save_shared(folder / "shared.safetensors", notes)
        for population in self._settings.save_personal_models:
            numbers = {user: at for at, user in enumerate(training.roster.users[ROLES[population]])}
            for batch in self._batches(ROLES[population], EXPORTED_AT_ONCE):
                for user, weights in self._exported(batch):
                    name = f"{file_name(numbers[user], user)}.safetensors"
                    own = {"user": user, "epochs": self._saved_epochs}
                    save_tensors(folder / population / name, weights, notes | own)

    @property
    def _network(self) -> dict[str, Any]:
        return self._settings.model.network

    def _save_shared(self, path: Path, notes: dict[str, Any]) -> None:
        save_tensors(path, self._training.chosen, notes)

    def _exported(self, users: list[str]) -> Iterator[tuple[str, Tensors]]:
        exchange, replies = self._ask(protocol.EXPORT, users, [self._saved_epochs or 0])
        for asked, _, content in exchange.collect(replies):
            weights = protocol.by_number(protocol.read_tensors(content))
            yield from ((user, weights[at]) for at, user in enumerate(asked) if at in weights)
        for user, reason in exchange.report.failed.items():
            raise RunFailedError(f"the model of {user} could not be saved: {reason}")

    def _batches(self, role: Role, size: int) -> Iterator[list[str]]:
        users = self._training.roster.users[role]
        return (users[start : start + size] for start in range(0, len(users), size))

    def _ask(
        self, message_type: str, users: list[str], epochs: list[int]
    ) -> tuple[Exchange, list[Message]]:
        training = self._training
        exchange = training.strategy.exchange(training.chosen_round, users, epochs)
        messages = exchange.messages(message_type, training.chosen, training.config)
        return exchange, list(training.grid.send_and_receive(messages, timeout=training.timeout))
