"""What every strategy does alike: greet, sample users, send the model, and average the replies."""

import secrets
from abc import abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from logging import getLogger
from statistics import fmean
from typing import Any, ClassVar, Generic, TypeVar, cast

from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Result, Strategy

from fedpersonal import protocol
from fedpersonal.config.methods import MethodSettings
from fedpersonal.core.aggregation import ServerOptimizer
from fedpersonal.core.learner import Tensors, under_prefix, with_prefix
from fedpersonal.errors import BadInputError, all_failed, diverged
from fedpersonal.protocol import Report, Request
from fedpersonal.schema import Role
from fedpersonal.strategies.aggregator import Aggregator, Update
from fedpersonal.strategies.exchange import Exchange
from fedpersonal.strategies.privacy import Clipping, check_private, refusal
from fedpersonal.strategies.reception import Reception
from fedpersonal.strategies.replies import ABSENCES
from fedpersonal.strategies.roster import Roster, sample_cohort
from fedpersonal.strategies.schedule import Schedule

S = TypeVar("S", bound=MethodSettings)

logger = getLogger("fedpersonal")

_EXTRA, _OPTIMIZER = "extra:", "optimizer:"


@dataclass
class _Round:
    exchange: Exchange
    weights: Tensors
    shared: Tensors
    uploaded: Tensors


class PersonalizedStrategy(Strategy, Generic[S]):
    """A subclass gives the server's `step`, and any tensors that it shares beside the model's.

    The arrays that go in and out are always the model's own `state_dict`.
    """

    settings_type: ClassVar[type[MethodSettings]]

    def __init__(self, **settings: Any) -> None:
        self.schedule = Schedule.take_from(settings)
        self.settings = cast(S, self.settings_type.parse(settings))
        self.reception: Reception | None = None
        self.clipping: Clipping | None = None
        self.reset(None)

    def reset(self, total_rounds: int | None) -> None:
        """Forget any earlier run."""
        self.optimizer = self.make_optimizer()
        self.aggregator = Aggregator(self.schedule, self.settings.label)
        self.last_report, self.last_round, self.total_rounds = Report(), 0, total_rounds
        self._extras: Tensors | None = None
        # Those that whoever runs the rounds may go back to.
        self.needed_rounds: list[int] = []

    def start(
        self, grid: Grid, initial_arrays: ArrayRecord, num_rounds: int = 3, *args: Any, **keys: Any
    ) -> Result:
        self.reset(num_rounds)
        return super().start(grid, initial_arrays, num_rounds, *args, **keys)

    @abstractmethod
    def step(self, server_round: int, current: Tensors, mean: Tensors) -> Tensors:
        """New values for the trained tensors, from the mean of the users' updates."""

    def make_optimizer(self) -> ServerOptimizer | None:
        return None

    def initial_extras(self, trainable: Tensors, latent_width: int | None) -> Tensors:
        """Trained tensors that are not part of the model."""
        return {}

    def why_not_private(self) -> str | None:
        """Flower clips `reply - weights`, and its noise is sized for their plain mean."""
        return f"the replies of {type(self).__name__} are gradients, not weights; use FedAvgFT"

    def greet(self, grid: Grid, config: ConfigRecord) -> Reception:
        if self.reception is None or self.reception.grid is not grid:
            self.reception = Reception(grid, config, self.schedule)
        return self.reception

    @property
    def roster(self) -> Roster:
        assert self.reception is not None
        return self.reception.roster

    @property
    def private(self) -> bool:
        return self.clipping is not None or self.roster.has_privacy_mods

    def shared_tensors(self, weights: Tensors) -> Tensors:
        """All that a user needs in order to personalize."""
        if self._extras is None:
            self.roster.check_network(self.settings)
            for name in sorted(set(self.roster.trainable) - set(weights)):
                raise BadInputError(f"the nodes' network has `{name}`, which the arrays lack")
            trainable = {name: weights[name] for name in self.roster.trainable}
            self._extras = self.initial_extras(trainable, self.roster.latent_width)
        return weights | self._extras

    def exchange(
        self, message_type: str, server_round: int, users: list[str], **keys: Any
    ) -> Exchange:
        schedule = self.schedule
        request = Request(
            run=schedule.run_id,
            method=self.settings,
            seed=schedule.seed,
            round=server_round,
            refit=schedule.refit and message_type != protocol.TRAIN and not keys.get("validating"),
            users=users,
            private=self.private,
            needed_rounds=self.needed_rounds,
            **keys,
        )
        return Exchange(self.roster, message_type, request)

    def check_privacy(self, weights: Tensors) -> None:
        if cause := self.why_not_private():
            raise refusal(cause)
        check_private(self.schedule, weights, self.clipping)

    def private_cohort(self, users: Sequence[str], server_round: int) -> list[str]:
        """From a secret seed: whoever knew the cohorts would undo what sampling hides."""
        size = self.clipping.users if self.clipping else self.schedule.users_per_round
        if self.clipping and len(users) < size:
            raise refusal(f"`num_sampled_clients` is {size}, and only {len(users)} users can train")
        return sample_cohort(users, size, secrets.randbits(63), server_round)

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> list[Message]:
        weights, self.clipping = dict(arrays.to_torch_state_dict()), Clipping.of_caller()
        self.aggregator.begin(server_round)
        reception, schedule = self.greet(grid, config), self.schedule
        roster = reception.refresh()
        if self.private:
            self.check_privacy(weights)
            if any(len(greeting.users) > 1 for greeting in roster.greetings.values()):
                raise refusal("a node has several users, and Flower clips each node's reply")
            # Flower's clipping divides by the length of an update, so nobody idle may be asked.
            able = [u for u in roster.users[Role.TRAINING] if roster.about(u).train_rows > 1]
            cohort = self.private_cohort(able, server_round)
        else:
            cohort = roster.cohort(schedule.users_per_round, schedule.seed, server_round)
        if roster.away:
            reception.await_users(cohort, schedule.quorum)
        exchange = self.exchange(protocol.TRAIN, server_round, cohort)
        shared = self.shared_tensors(weights)
        uploaded = {name: tensor for name, tensor in shared.items() if self.settings.uploads(name)}
        self._round, self.last_round = _Round(exchange, weights, shared, uploaded), server_round
        return exchange.messages(shared, config)

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord]:
        exchange = self._round.exchange
        report = self.last_report = exchange.report
        updates = [
            Update(trained, tensors)
            for users, tensors in exchange.collect(replies)
            if (trained := [user for user in users if user in report.trained])
        ]
        if self.private:
            report.trained.update(dict.fromkeys(report.trained, protocol.Training(weight=1)))
        mean = self.aggregator.mean(
            server_round,
            updates,
            self._round.uploaded,
            report,
            clipping=self.clipping,
            asked_everyone=len(exchange.request.users) == len(self.roster.users[Role.TRAINING]),
            faults=exchange.faults,
        )
        metrics = self._train_metrics(applied=bool(mean))
        return ArrayRecord(self._apply(server_round, mean)) if mean else None, metrics

    def _apply(self, server_round: int, update: Tensors) -> Tensors:
        """Buffers take the users' mean as it is. Only trained tensors reach `step`."""
        assert self._extras is not None
        trained = sorted(filter(self.settings.uploads, [*self.roster.trainable, *self._extras]))
        current = {name: self._round.shared[name] for name in trained}
        stepped = self.step(server_round, current, {name: update[name] for name in trained})
        new = self._round.shared | update | stepped
        self._extras = {name: new[name] for name in self._extras}
        return {name: new[name] for name in self._round.weights}

    def _train_metrics(self, applied: bool) -> MetricRecord:
        exchange, size = self._round.exchange, protocol.tensor_bytes(self._round.uploaded)
        trained = exchange.report.trained.values()
        metrics = MetricRecord(
            {
                **head_count(exchange.report, applied),
                "stacked": sum(user.stacked for user in trained),
                "flops": sum(user.flops for user in trained),
                # As if each user had a device of its own, so that layouts compare. What is
                # never uploaded never changes, so such a device need not fetch it in each round.
                "bytes_down": len(exchange.request.users) * size,
                "bytes_up": len(trained) * size,
                "message_bytes_down": exchange.sent_bytes,
                "message_bytes_up": exchange.received_bytes,
            }
        )
        if losses := [user.loss for user in trained if user.loss is not None]:
            metrics["train_loss"] = fmean(losses)
        return metrics

    def is_due(self, server_round: int) -> bool:
        every = self.schedule.evaluate_every
        return every > 0 and server_round % every == 0 and self.clipping is None

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> list[Message]:
        """Scores validation users. Unseen users are kept for the end."""
        roster = self.greet(grid, config).roster
        users = roster.validators if self.is_due(server_round) and not self.private else []
        epochs = sorted(self.schedule.evaluate_epochs)
        self._evaluation = self.exchange(
            protocol.EVALUATE, server_round, users, epochs=epochs, validating=True
        )
        if not users:
            return []
        shared = self.shared_tensors(dict(arrays.to_torch_state_dict()))
        return self._evaluation.messages(shared, config)

    def aggregate_evaluate(
        self, server_round: int, replies: Iterable[Message]
    ) -> MetricRecord | None:
        """None without a quorum, since a few users' mean cannot be compared with other rounds'."""
        self._evaluation.collect(replies)
        report = self.last_report = self._evaluation.report
        for user, reason in report.failed.items():
            logger.warning("Round %s: no score from %s: %s", server_round, user, reason)
        if report.failed and not report.scored and diverged(report.failed):
            raise all_failed(f"{self.settings.label}, round {server_round}", report.failed)
        if not self.schedule.has_quorum(len(report.scored), len(report.failed)):
            return None
        metric = self.roster.schema.task.metric
        return MetricRecord(
            {f"{metric}_after_{epochs}": score for epochs, score in report.mean_scores().items()}
        )

    def ask(
        self,
        message_type: str,
        server_round: int,
        users: list[str],
        shared: Tensors,
        timeout: float,
        **keys: Any,
    ) -> tuple[Report, dict[str, Tensors]]:
        """Outside the rounds nobody can stand in, so an absent node is awaited and asked again."""
        assert self.reception is not None
        reception, report = self.reception, Report()
        models: dict[str, Tensors] = {}
        for _ in range(2):
            reception.await_users(users)
            exchange = self.exchange(message_type, server_round, users, **keys)
            messages = exchange.messages(shared, reception.config)
            replies = reception.grid.send_and_receive(messages, timeout=timeout) if messages else []
            for asked, tensors in exchange.collect(replies):
                models |= exchange.models(asked, tensors, self._model_of(shared))
            for user in users:
                report.failed.pop(user, None)
            report.add(exchange.report)
            if not (users := [user for user in users if report.failed.get(user) in ABSENCES]):
                break
        return report, models

    def _model_of(self, shared: Tensors) -> Tensors:
        return {name: tensor for name, tensor in shared.items() if name not in (self._extras or ())}

    def personalize(
        self, grid: Grid, arrays: ArrayRecord, timeout: float = 3600
    ) -> dict[str, float]:
        """Have every user adapt `arrays` and keep the model on its node.

        Returns the test score of each user who has test rows, and none under differential privacy.
        """
        if not arrays:
            raise BadInputError("the arrays are empty, as a Result's are if no round succeeded")
        roster = self.greet(grid, ConfigRecord()).refresh()
        users = [user for role in Role for user in roster.users[role]]
        shared, last = (
            self.shared_tensors(dict(arrays.to_torch_state_dict())),
            max(self.schedule.evaluate_epochs),
        )
        epochs = [] if self.private else [last]
        report, _ = self.ask(
            protocol.EVALUATE, self.last_round, users, shared, timeout, epochs=epochs, keep=last
        )
        for user, reason in report.failed.items():
            logger.warning("No model for %s: %s", user, reason)
        if len(report.failed) == len(users):
            raise all_failed(self.settings.label, report.failed)
        return {user: score.by_epochs[last] for user, score in sorted(report.scored.items())}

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


def head_count(report: Report, applied: bool) -> dict[str, int]:
    return {"users": len(report.trained), "left_out": len(report.failed), "applied": int(applied)}
