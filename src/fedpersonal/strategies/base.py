"""What every strategy does alike: greet, sample users, send the model, and average the replies."""

from abc import abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from logging import getLogger
from statistics import fmean
from typing import Any, ClassVar, Generic, TypeVar, cast

from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Strategy

from fedpersonal import protocol
from fedpersonal.config.base import Count, Natural, Positive, Settings, Several
from fedpersonal.config.methods import MethodSettings
from fedpersonal.learning.aggregation import ServerOptimizer, WeightedMean
from fedpersonal.learning.learner import Tensors, under_prefix, with_prefix
from fedpersonal.protocol import Report, Request
from fedpersonal.strategies.exchange import Exchange
from fedpersonal.strategies.roster import Roster

S = TypeVar("S", bound=MethodSettings)

logger = getLogger("fedpersonal")

_EXTRA, _OPTIMIZER = "extra:", "optimizer:"


class Schedule(Settings):
    """The arguments that every strategy takes beside its method's settings."""

    users_per_round: Count = 10
    seed: Natural = 0
    evaluate_every: Count = 1
    evaluate_epochs: Several[Natural] = [1, 5]
    greeting_timeout: Positive = 600.0


@dataclass
class _Round:
    exchange: Exchange
    weights: Tensors
    shared: Tensors


class PersonalizedStrategy(Strategy, Generic[S]):
    """A subclass gives the server's `step`, and any tensors that it shares beside the model's.

    The arrays that go in and out are always the model's own `state_dict`.
    """

    settings_type: ClassVar[type[MethodSettings]]

    def __init__(self, **settings: Any) -> None:
        schedule = {key: settings.pop(key) for key in Schedule.model_fields if key in settings}
        self.schedule = Schedule.parse(schedule)
        self.settings = cast(S, self.settings_type.parse(settings))
        self.optimizer = self.make_optimizer()
        self.last_report = Report()
        self._roster: Roster | None = None
        self._extras: Tensors | None = None

    @abstractmethod
    def step(self, server_round: int, current: Tensors, mean: Tensors) -> Tensors:
        """New values for the trained tensors, from the mean of the users' updates."""

    def make_optimizer(self) -> ServerOptimizer | None:
        return None

    def initial_extras(self, trainable: Tensors, latent_width: int | None) -> Tensors:
        """Trained tensors that are not part of the model."""
        return {}

    def greet(self, grid: Grid, config: ConfigRecord) -> Roster:
        if self._roster is None:
            self._roster = Roster.greet(grid, config, self.schedule.greeting_timeout)
        return self._roster

    def shared_tensors(self, weights: Tensors) -> Tensors:
        """All that a user needs in order to personalize."""
        assert self._roster is not None
        if self._extras is None:
            trainable = {name: weights[name] for name in self._roster.trainable}
            self._extras = self.initial_extras(trainable, self._roster.latent_width)
        return weights | self._extras

    def exchange(
        self,
        server_round: int,
        users: list[str],
        epochs: Sequence[int] = (),
        validating: bool = False,
    ) -> Exchange:
        assert self._roster is not None
        request = Request(
            method=self.settings,
            seed=self.schedule.seed,
            round=server_round,
            users=users,
            epochs=sorted(epochs),
            validating=validating,
        )
        return Exchange(self._roster, request)

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> list[Message]:
        roster, weights = self.greet(grid, config), dict(arrays.to_torch_state_dict())
        cohort = roster.cohort(self.schedule.users_per_round, self.schedule.seed, server_round)
        exchange = self.exchange(server_round, cohort)
        self._round = _Round(exchange, weights, self.shared_tensors(weights))
        return exchange.messages(protocol.TRAIN, self._round.shared, config)

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord]:
        exchange, mean = self._round.exchange, WeightedMean()
        for _, report, content in exchange.collect(replies):
            if report.trained:
                weight = sum(user.weight for user in report.trained.values())
                mean.add(protocol.read_tensors(content), weight)
        self._note(server_round, exchange.report)
        update = mean.result()
        metrics = self._train_metrics(update)
        if not update:
            logger.warning(
                "Round %s changes nothing: no sampled user has rows to train", server_round
            )
            return None, metrics
        return ArrayRecord(self._apply(server_round, update)), metrics

    def _apply(self, server_round: int, update: Tensors) -> Tensors:
        """Buffers take the users' mean as it is. Only trained tensors reach `step`."""
        assert self._roster is not None and self._extras is not None
        trained = sorted([*self._roster.trainable, *self._extras])
        current = {name: self._round.shared[name] for name in trained}
        new = update | self.step(server_round, current, {name: update[name] for name in trained})
        self._extras = {name: new[name] for name in self._extras}
        return {name: new[name] for name in self._round.weights}

    def _train_metrics(self, update: Tensors) -> MetricRecord:
        exchange = self._round.exchange
        trained = exchange.report.trained.values()
        metrics = MetricRecord(
            {
                "users": len(trained),
                "stacked": sum(user.stacked for user in trained),
                "flops": sum(user.flops for user in trained),
                # As if each user had a device of its own, so that layouts compare.
                "bytes_down": len(exchange.request.users)
                * protocol.tensor_bytes(self._round.shared),
                "bytes_up": len(trained) * protocol.tensor_bytes(update),
                "message_bytes_down": exchange.sent_bytes,
                "message_bytes_up": exchange.received_bytes,
            }
        )
        if trained:
            metrics["train_loss"] = fmean(user.loss for user in trained)
        return metrics

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> list[Message]:
        """Scores validation users. Unseen users are kept for the end."""
        due = server_round % self.schedule.evaluate_every == 0
        users = self.greet(grid, config).validators if due else []
        self._evaluation = self.exchange(
            server_round, users, self.schedule.evaluate_epochs, validating=True
        )
        if not users:
            return []
        shared = self.shared_tensors(dict(arrays.to_torch_state_dict()))
        return self._evaluation.messages(protocol.EVALUATE, shared, config)

    def aggregate_evaluate(
        self, server_round: int, replies: Iterable[Message]
    ) -> MetricRecord | None:
        assert self._roster is not None
        report = self._evaluation.gather(replies)
        self._note(server_round, report)
        if not report.scored:
            return None
        metric = self._roster.schema.task.metric
        return MetricRecord(
            {f"{metric}_after_{epochs}": score for epochs, score in report.mean_scores().items()}
        )

    def _note(self, server_round: int, report: Report) -> None:
        self.last_report = report
        for user, reason in report.failed.items():
            logger.warning("Round %s: left out %s: %s", server_round, user, reason)

    def summary(self) -> None:
        for key, value in [*self.schedule, *self.settings]:
            getLogger("flwr").info("\t├──> %s: %s", key, value)

    def state(self) -> Tensors:
        """All that the server remembers between rounds, apart from the model."""
        moments = self.optimizer.state if self.optimizer else {}
        return with_prefix(_EXTRA, self._extras or {}) | with_prefix(_OPTIMIZER, moments)

    def load_state(self, state: Tensors) -> None:
        self._extras = under_prefix(_EXTRA, state)
        if self.optimizer:
            self.optimizer.state = under_prefix(_OPTIMIZER, state)
