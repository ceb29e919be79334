"""FedAvg, then fine-tuning (Jiang et al. 2019)."""

from collections.abc import Iterable
from typing import Any

from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord
from flwr.serverapp import Grid

from fedpersonal.config.methods import FedAvgFTSettings
from fedpersonal.core.aggregation import ServerOptimizer
from fedpersonal.core.learner import Tensors
from fedpersonal.errors import BadInputError
from fedpersonal.strategies.base import PersonalizedStrategy, head_count
from fedpersonal.strategies.ordinary import OrdinaryExchange, connected
from fedpersonal.strategies.privacy import Clipping
from fedpersonal.strategies.roster import sample_cohort


class FedAvgFT(PersonalizedStrategy[FedAvgFTSettings]):
    """w <- w + server_rate * (mean of the users' weights, weighted by examples - w).

    The rounds after `reptile_after` are Reptile's: every user takes the same number of steps and
    counts the same, and the server gives w - mean to Adam.

    `ordinary_clients` get Flower's plain `train` and `evaluate` messages, and train in their own
    way. To `personalize`, their ClientApp needs our half as well.
    """

    settings_type = FedAvgFTSettings

    def __init__(self, *, ordinary_clients: bool = False, **settings: Any) -> None:
        super().__init__(**settings)
        self._ordinary = ordinary_clients
        # The server cannot tell an ordinary client's buffers from its weights, so it only averages.
        usable = {"name", "label", "finetune_rate", "batch_size"}
        for key in sorted(self.settings.model_fields_set - usable) if ordinary_clients else ():
            raise BadInputError(f"`{key}` has no effect with ordinary clients; remove it")

    def make_optimizer(self) -> ServerOptimizer | None:
        rate = self.settings.reptile_rate
        return ServerOptimizer("adam", rate) if rate else None

    def step(self, server_round: int, current: Tensors, mean: Tensors) -> Tensors:
        if self.optimizer and self.settings.phase(server_round) == "reptile":
            return self.optimizer.step(current, {name: current[name] - mean[name] for name in mean})
        return {name: current[name].lerp(mean[name], self.settings.server_rate) for name in mean}

    def why_not_private(self) -> str | None:
        if self.optimizer:
            return "the server's Adam would remember updates without noise; remove `reptile_after`"
        return (
            "a `server_rate` over 1 outgrows the noise" if self.settings.server_rate > 1 else None
        )

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> list[Message]:
        if not self._ordinary:
            return super().configure_train(server_round, arrays, config, grid)
        self._current, self.clipping = dict(arrays.to_torch_state_dict()), Clipping.of_caller()
        schedule, self.last_round = self.schedule, server_round
        self.aggregator.begin(server_round)
        if self.clipping:
            self.check_privacy(self._current)
            nodes = connected(grid, schedule, self.clipping.users)
            cohort = self.private_cohort(nodes, server_round)
        else:
            nodes = connected(grid, schedule)
            cohort = sample_cohort(nodes, schedule.users_per_round, schedule.seed, server_round)
        self._asked_everyone = len(cohort) == len(nodes)
        self._plain = OrdinaryExchange("train", server_round, cohort, arrays, config)
        return self._plain.messages

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord]:
        if not self._ordinary:
            return super().aggregate_train(server_round, replies)
        report = self.last_report = self._plain.report
        updates = self._plain.updates(replies, self._current, equally=self.clipping is not None)
        mean = self.aggregator.mean(
            server_round,
            updates,
            self._current,
            report,
            clipping=self.clipping,
            asked_everyone=self._asked_everyone,
            faults=len(report.failed),
        )
        metrics = MetricRecord() if self.clipping else self._plain.mean_metrics(report.trained)
        metrics.update(head_count(report, bool(mean)))
        return ArrayRecord({name: mean[name] for name in self._current}) if mean else None, metrics

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> list[Message]:
        if not self._ordinary:
            return super().configure_evaluate(server_round, arrays, config, grid)
        nodes = connected(grid, self.schedule) if self.is_due(server_round) else []
        self._plain = OrdinaryExchange("evaluate", server_round, nodes, arrays, config)
        return self._plain.messages

    def aggregate_evaluate(
        self, server_round: int, replies: Iterable[Message]
    ) -> MetricRecord | None:
        if not self._ordinary:
            return super().aggregate_evaluate(server_round, replies)
        return self._plain.scores(server_round, replies, self.schedule)
