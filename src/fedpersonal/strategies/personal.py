"""What AdvPL and its baselines do alike: relay samples, and have each user keep a model."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from logging import getLogger
from statistics import fmean
from typing import Any, Generic, TypeVar, cast

import torch
from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Result, Strategy

from fedpersonal import errands, protocol
from fedpersonal.config.personal import PersonalSettings
from fedpersonal.config.registry import METHODS, parse_method
from fedpersonal.core.learner import Tensors
from fedpersonal.errands import Errand, Errands, Receipt
from fedpersonal.errors import BadInputError, all_failed
from fedpersonal.schema import Role
from fedpersonal.strategies.base import PersonalizedStrategy
from fedpersonal.strategies.courier import (
    ROW_BYTES,
    TENSOR_BYTES,
    Courier,
    Done,
    Task,
    Traffic,
    packed_bytes,
)
from fedpersonal.strategies.enclosures import check_samples
from fedpersonal.strategies.privacy import Clipping, refusal
from fedpersonal.strategies.reception import Reception
from fedpersonal.strategies.roster import Roster, in_batches
from fedpersonal.strategies.schedule import Schedule

S = TypeVar("S", bound=PersonalSettings)

# Users who go through the phases together. It bounds the scores and samples that the server holds.
USERS_AT_ONCE = 10
NOT_PRIVATE = "AdvPL moves raw samples, which no noise hides; use FedAvgFT"

logger = getLogger("fedpersonal")


@dataclass
class Account:
    """What became of one user. `auc` is how well its selector tells its rows from others'."""

    received: int = 0
    parts: int = 0
    auc: float | None = None
    validation: float | None = None
    notes: list[str] = field(default_factory=list)
    error: str = ""


@dataclass
class Progress(Traffic):
    """All that the server remembers between batches of users, apart from the shared model."""

    accounts: dict[str, Account] = field(default_factory=dict)
    samples: int = 0
    profile_bytes: int | None = None


class PersonalStrategy(Strategy, Generic[S]):
    """Any rounds are those of the federated `start`. The models stay with their users.

    Afterwards `ledger[giver, receiver]` counts the samples that moved, and `accounts` has each
    user's outcome.
    """

    def __init__(self, **settings: Any) -> None:
        self.schedule = Schedule.take_from(settings)
        self.settings = cast(S, parse_method(settings))
        self.ledger, self.progress = Counter[tuple[str, str]](), Progress()
        # Told of each lot of samples as soon as it has left its owners.
        self.on_fetch: Callable[[Counter[tuple[str, str]]], None] = lambda moved: None
        self._first: PersonalizedStrategy[Any] | None = None
        if first := self.settings.in_rounds:
            both = self.schedule.model_dump() | first.model_dump()
            self._first = METHODS[first.name].load("strategies")(**both)

    def begin(self, reception: Reception, weights: Tensors, timeout: float, rounds: int) -> None:
        """`weights` are the first ones, or those of the last of `rounds`."""
        if reception.roster.has_privacy_mods:
            raise refusal(NOT_PRIVATE)
        reception.roster.check_network(self.settings)
        schedule = self.schedule
        blank = Errands(
            run=schedule.run_id,
            method=self.settings,
            seed=schedule.seed,
            round=rounds,
            refit=schedule.refit,
            errands=[],
        )
        self.shared = {} if self.settings.own_network else weights
        self.courier = Courier(
            reception, blank, self.settings.message_bytes, timeout, self.progress
        )

    @property
    def roster(self) -> Roster:
        return self.courier.reception.roster

    @property
    def accounts(self) -> dict[str, Account]:
        return self.progress.accounts

    def prepare(self) -> None:
        """Whatever is done once for all users. It may replace `shared`."""

    def check_model(self, tensors: Tensors) -> None:
        protocol.checked_model(tensors, None if self.settings.sized_by_data else self.shared)

    def gather(self, users: Sequence[str]) -> None:
        """Bring these users the samples that they are to train on."""

    def batches(self, users: Sequence[str]) -> list[list[str]]:
        return in_batches(users, max(USERS_AT_ONCE, len(self.roster.nodes)))

    def train(self, batch: Sequence[str]) -> list[str]:
        """Returns those of the users who now hold their models."""
        self.accounts.update({user: self.accounts.get(user, Account()) for user in batch})
        self.gather(batch)
        tasks = [Task(Errand(user=u, parts=self.accounts[u].parts), self.shared) for u in batch]
        done = self.courier.send(errands.PERSONALIZE, tasks)
        for user, (receipt, _) in zip(batch, done, strict=True):
            account = self.accounts[user]
            account.validation, account.error, account.parts = receipt.score, receipt.error, 0
            account.notes += filter(None, [receipt.note])
            if receipt.error:
                logger.warning("No model for %s: %s", user, receipt.error)
        return [user for user in batch if not self.accounts[user].error]

    def test(self, users: Sequence[str]) -> list[Receipt]:
        tasks = [Task(Errand(user=user), self.shared) for user in users]
        return [done.receipt for done in self.courier.send(errands.TEST, tasks)]

    def export(self, users: Sequence[str]) -> list[Done]:
        size = packed_bytes(self.shared)
        tasks = [Task(Errand(user=user), self.shared, size, self.check_model) for user in users]
        return self.courier.send(errands.EXPORT, tasks)

    def forget(self, users: Sequence[str]) -> None:
        """Or a simulation's memory would grow with its users."""
        if not self.roster.keeps_models:
            self.courier.send(errands.FORGET, [Task(Errand(user=user)) for user in users])

    def relay(self, wanted: dict[str, dict[str, list[int]]]) -> None:
        """Fetch rows by receiver and giver, note in the ledger what came, and deliver it."""
        schema = self.roster.schema
        row_bytes = schema.row_bytes
        most = max((self.courier.room - 2 * TENSOR_BYTES) // (row_bytes + ROW_BYTES), 1)
        asked = [
            (receiver, Errand(user=giver, rows=rows[at : at + most]))
            for receiver, by_giver in wanted.items()
            for giver, rows in by_giver.items()
            for at in range(0, len(rows), most)
        ]
        tasks = [
            Task(
                errand,
                reply_bytes=len(errand.rows) * row_bytes + 2 * TENSOR_BYTES,
                check=partial(check_samples, schema, len(errand.rows)),
            )
            for _, errand in asked
        ]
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
        self.progress.samples += moved.total()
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
        if self._first:
            self._first.reset(rounds)
        result = super().start(
            grid, initial_arrays, rounds, timeout, config, evaluate_config, evaluate_fn
        )
        reception = (self._first and self._first.reception) or Reception(
            grid, config, self.schedule
        )
        self.progress = Progress()
        self.begin(
            reception,
            dict((result.arrays or initial_arrays).to_torch_state_dict()),
            timeout,
            rounds,
        )
        self.prepare()
        roster = self.roster
        served = sum(len(self.train(batch)) for batch in self.batches(roster.users[Role.TRAINING]))
        if self.accounts and not served:
            raise all_failed(self.settings.label, {u: a.error for u, a in self.accounts.items()})
        counts = {"users": served, "left_out": len(self.accounts) - served}
        metrics = MetricRecord({**counts, "samples": self.progress.samples})
        if scores := [a.validation for a in self.accounts.values() if a.validation is not None]:
            metrics[roster.schema.task.metric] = fmean(scores)
        result.arrays, result.evaluate_metrics_clientapp[rounds + 1] = (
            ArrayRecord(self.shared),
            metrics,
        )
        return result

    def personalize(
        self, grid: Grid, arrays: ArrayRecord, timeout: float = 3600
    ) -> dict[str, float]:
        """After `start`: a model for each user who has none yet, and everyone's test score."""
        if not hasattr(self, "courier"):
            raise BadInputError("call `start` before `personalize`")
        self.shared, self.courier.timeout = dict(arrays.to_torch_state_dict()), timeout
        roster = self.courier.reception.refresh()
        users = sorted(user for role in Role for user in roster.users[role])
        served = [user for user, account in self.accounts.items() if not account.error]
        for batch in self.batches(sorted(set(users) - set(served))):
            served += self.train(batch)
        scores = zip(served, self.test(served), strict=True)
        return {user: receipt.score for user, receipt in scores if receipt.score is not None}

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        if Clipping.of_caller():
            raise refusal(NOT_PRIVATE)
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
