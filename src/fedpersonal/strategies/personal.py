"""What AdvPL and its baselines do alike: relay samples, and have each user keep a model."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from logging import getLogger
from statistics import fmean
from typing import Any, Generic, TypeVar, cast

import torch
from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Result, Strategy

from fedpersonal import errands
from fedpersonal.config.personal import PersonalSettings
from fedpersonal.config.registry import METHODS, parse_method
from fedpersonal.errands import Errand, Receipt
from fedpersonal.learning.learner import Tensors
from fedpersonal.schema import Role
from fedpersonal.strategies.base import PersonalizedStrategy, Schedule
from fedpersonal.strategies.courier import (
    ROW_BYTES,
    TENSOR_BYTES,
    Courier,
    Done,
    Task,
    packed_bytes,
)
from fedpersonal.strategies.roster import Roster

S = TypeVar("S", bound=PersonalSettings)

# Users who go through the phases together. It bounds the scores and samples that the server holds.
USERS_AT_ONCE = 10


@dataclass
class Account:
    """What became of one user. `auc` is how well its selector tells its rows from others'."""

    received: int = 0
    parts: int = 0
    auc: float | None = None
    validation: float | None = None
    notes: list[str] = field(default_factory=list)
    error: str = ""


class PersonalStrategy(Strategy, Generic[S]):
    """Any rounds are those of the federated `start`. The models stay with their users.

    Afterwards `ledger[giver, receiver]` counts the samples that moved, and `accounts` has each
    user's outcome.
    """

    def __init__(self, **settings: Any) -> None:
        schedule = {key: settings.pop(key) for key in Schedule.model_fields if key in settings}
        self.schedule, self.settings = Schedule.parse(schedule), cast(S, parse_method(settings))
        self.ledger = Counter[tuple[str, str]]()
        self.accounts: dict[str, Account] = {}
        # Told of each lot of samples as soon as it has left its owners.
        self.on_fetch: Callable[[Counter[tuple[str, str]]], None] = lambda moved: None
        self._first: PersonalizedStrategy[Any] | None = None
        if first := self.settings.in_rounds:
            self._first = METHODS[first.name].load("strategies")(**schedule, **first.model_dump())

    def begin(
        self, grid: Grid, roster: Roster, config: ConfigRecord, weights: Tensors, timeout: float
    ) -> None:
        self.roster, self.shared = roster, weights
        self.courier = Courier(grid, roster, config, self.settings, self.schedule.seed, timeout)

    def gather(self, users: Sequence[str]) -> None:
        """Bring these users the samples that they are to train on."""

    def personalize(self, users: Sequence[str]) -> Iterator[list[str]]:
        """Yields each batch of users once they hold their models."""
        size = max(USERS_AT_ONCE, len(self.roster.nodes))
        for at in range(0, len(users), size):
            batch = list(users[at : at + size])
            self.accounts |= {user: self.accounts.get(user, Account()) for user in batch}
            self.gather(batch)
            tasks = [
                Task(Errand(user=user, parts=self.accounts[user].parts), self.shared)
                for user in batch
            ]
            for user, (receipt, _) in zip(
                batch, self.courier.send(errands.PERSONALIZE, tasks), strict=True
            ):
                account = self.accounts[user]
                account.validation, account.error = receipt.score, receipt.error
                account.notes += filter(None, [receipt.note])
            yield [user for user in batch if not self.accounts[user].error]

    def test(self, users: Sequence[str]) -> list[Receipt]:
        tasks = [Task(Errand(user=user), self.shared) for user in users]
        return [done.receipt for done in self.courier.send(errands.TEST, tasks)]

    def export(self, users: Sequence[str]) -> list[Done]:
        size = packed_bytes(self.shared)
        return self.courier.send(
            errands.EXPORT, [Task(Errand(user=user), self.shared, size) for user in users]
        )

    def relay(self, wanted: dict[str, dict[str, list[int]]]) -> None:
        """Fetch rows by receiver and giver, note in the ledger what came, and deliver it."""
        row_bytes = self.roster.schema.row_bytes
        most = max((self.courier.room - 2 * TENSOR_BYTES) // (row_bytes + ROW_BYTES), 1)
        asked = [
            (receiver, Errand(user=giver, rows=rows[at : at + most]))
            for receiver, by_giver in wanted.items()
            for giver, rows in by_giver.items()
            for at in range(0, len(rows), most)
        ]
        tasks = [Task(e, None, len(e.rows) * row_bytes + 2 * TENSOR_BYTES) for _, e in asked]
        moved = Counter[tuple[str, str]]()
        came: dict[str, list[Tensors]] = {receiver: [] for receiver in wanted}
        reasons: dict[str, Counter[str]] = {receiver: Counter() for receiver in wanted}
        for (receiver, errand), (receipt, samples) in zip(
            asked, self.courier.send(errands.FETCH, tasks), strict=True
        ):
            count = len(samples.get("targets", ()))
            if count:
                moved[errand.user, receiver] += count
                came[receiver].append(samples)
            if count < len(errand.rows):
                reasons[receiver][receipt.error or receipt.note] += len(errand.rows) - count
        self.ledger += moved
        self.on_fetch(moved)
        for receiver, withheld in reasons.items():
            self.accounts[receiver].notes += [
                f"{count} samples did not come: {reason}" for reason, count in withheld.items()
            ]
        self._deliver({receiver: parts for receiver, parts in came.items() if parts}, most)

    def _deliver(self, samples: dict[str, list[Tensors]], most: int) -> None:
        tasks = []
        for receiver, parts in samples.items():
            joined = {key: torch.cat([part[key] for part in parts]) for key in parts[0]}
            account = self.accounts[receiver]
            account.received = len(joined["targets"])
            for at in range(0, account.received, most):
                part = {key: rows[at : at + most].clone() for key, rows in joined.items()}
                tasks.append(Task(Errand(user=receiver, parts=account.parts), part))
                account.parts += 1
        for task, (receipt, _) in zip(
            tasks, self.courier.send(errands.DELIVER, tasks), strict=True
        ):
            if receipt.error:
                account = self.accounts[task.errand.user]
                account.received = account.parts = 0
                account.notes.append(f"its samples were not delivered: {receipt.error}")

    def start(
        self,
        grid: Grid,
        initial_arrays: ArrayRecord,
        num_rounds: int = 3,
        timeout: float = 3600,
        train_config: ConfigRecord | None = None,
        evaluate_config: ConfigRecord | None = None,
        evaluate_fn: Any = None,
    ) -> Result:
        """Personalizes for the training users. Their mean validation score is the last metric."""
        config, rounds = train_config or ConfigRecord(), num_rounds if self._first else 0
        result = super().start(
            grid, initial_arrays, rounds, timeout, config, evaluate_config, evaluate_fn
        )
        roster = Roster.greet(grid, config, self.schedule.greeting_timeout)
        weights = dict((result.arrays or initial_arrays).to_torch_state_dict())
        self.begin(grid, roster, config, weights, timeout)
        served = sum(map(len, self.personalize(roster.users[Role.TRAINING])))
        metrics = MetricRecord({"users": served, "samples": self.ledger.total()})
        if scores := [a.validation for a in self.accounts.values() if a.validation is not None]:
            metrics[roster.schema.task.metric] = fmean(scores)
        result.arrays, result.evaluate_metrics_clientapp[rounds + 1] = (
            ArrayRecord(self.shared),
            metrics,
        )
        return result

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        return self._rounds.configure_train(server_round, arrays, config, grid)

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        return self._rounds.aggregate_train(server_round, replies)

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        return self._rounds.configure_evaluate(server_round, arrays, config, grid)

    def aggregate_evaluate(
        self, server_round: int, replies: Iterable[Message]
    ) -> MetricRecord | None:
        return self._rounds.aggregate_evaluate(server_round, replies)

    @property
    def _rounds(self) -> PersonalizedStrategy[Any]:
        if self._first is None:
            raise ValueError(f"{self.settings.name} without a `start` has no rounds; call start()")
        return self._first

    def summary(self) -> None:
        for key, value in self.settings:
            getLogger("flwr").info("\t├──> %s: %s", key, value)
