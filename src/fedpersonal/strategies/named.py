"""The papers' methods as strategies, which take their settings as keyword arguments."""

from collections.abc import Iterable
from typing import Any, ClassVar

from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord
from flwr.serverapp import Grid

from fedpersonal.core.seeding import sample_cohort
from fedpersonal.errors import BadInputError
from fedpersonal.privacy.settings import refusal
from fedpersonal.strategies.ordinary import OrdinaryDispatch, connected
from fedpersonal.strategies.schedule import Schedule
from fedpersonal.strategies.strategy import PersonalizedStrategy
from fedpersonal.strategies.validation import MIN_CONCLUSIVE_FAULTS, failures
from fedpersonal.strategies.wrappers import Clipping


class _Named(PersonalizedStrategy):
    name: ClassVar[str]

    def __init__(self, **settings: Any) -> None:
        schedule = {key: settings.pop(key) for key in Schedule.model_fields if key in settings}
        super().__init__({"name": self.name} | settings, **schedule)


class FedPerMeta(_Named):
    """Per-FedAvg: users take several meta-steps, and the server averages their weights."""

    name = "fedper-meta"


class AFML(_Named):
    """Learns a distribution over encoders, and a head that adapts on their noisy output."""

    name = "afml"


class AdvPL(_Named):
    """Each user borrows samples like its own, and trains on them against an adversary.

    Raw samples leave their owners, so a node takes part only if its own config allows it.
    """

    name = "advpl"


class FedMAML(_Named):
    """Learns a start from which a few steps on a user's support set fit its query set."""

    name = "fedmaml"


class FedAvgFT(_Named):
    """FedAvg, then fine-tuning.

    `ordinary_clients` get Flower's plain `train` and `evaluate` messages, and train in their own
    way. To `personalize`, their ClientApp needs our half as well.
    """

    name = "fedavg-ft"

    def __init__(self, *, ordinary_clients: bool = False, **settings: Any) -> None:
        super().__init__(**settings)
        self._ordinary = ordinary_clients
        if ordinary_clients and self.schedule.privacy.epsilon:
            raise refusal("ordinary clients neither clip nor withhold; call `serve` on their app")
        if ordinary_clients and self.schedule.privacy.secure_sums:
            raise BadInputError("ordinary clients mask nothing; call `serve` on their app")
        # The server cannot tell an ordinary client's buffers from its weights, so it only averages.
        unused = self.method.model_fields_set - {"name", "label", "finetune_rate", "batch_size"}
        if ordinary_clients and unused:
            raise BadInputError(f"`{min(unused)}` has no effect with ordinary clients; remove it")

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> list[Message]:
        if not self._ordinary:
            return super().configure_train(server_round, arrays, config, grid)
        self._arrays = dict(arrays.to_torch_state_dict())
        self.clipping = Clipping.of_caller(self._arrays)
        schedule, self.last_round = self.schedule, server_round
        if self.clipping:
            self.check_privacy(self._arrays)
            nodes = connected(grid, schedule, self.clipping.users)
            cohort = self.private_cohort(nodes, server_round)
        else:
            nodes = connected(grid, schedule)
            cohort = sample_cohort(nodes, schedule.users_per_round, schedule.seed, server_round)
        self._asked_everyone = len(cohort) == len(nodes)
        self._plain = OrdinaryDispatch("train", server_round, cohort, arrays, config)
        return self._plain.messages

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord]:
        if not self._ordinary:
            return super().aggregate_train(server_round, replies)
        current, results = self._arrays, self._plain.results
        replies = self.all_replies(replies)
        updates = self._plain.updates(replies, current, equally=self.clipping is not None)
        conclusive = self._asked_everyone or len(failures(results)) >= MIN_CONCLUSIVE_FAULTS
        mean = self.validator.aggregate(
            server_round, updates, results, current, current, self.clipping, conclusive
        )
        self.results, trained = results, [node for node, own in results.items() if own.weight]
        metrics = MetricRecord() if self.clipping else self._plain.mean_metrics(trained)
        metrics.update(self.user_counts(bool(mean)))
        return ArrayRecord({name: mean[name] for name in current}) if mean else None, metrics

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> list[Message]:
        if not self._ordinary:
            return super().configure_evaluate(server_round, arrays, config, grid)
        nodes = connected(grid, self.schedule) if self.is_due(server_round) else []
        self._plain = OrdinaryDispatch("evaluate", server_round, nodes, arrays, config)
        return self._plain.messages

    def aggregate_evaluate(
        self, server_round: int, replies: Iterable[Message]
    ) -> MetricRecord | None:
        if not self._ordinary:
            return super().aggregate_evaluate(server_round, replies)
        return self._plain.scores(server_round, replies, self.schedule)
