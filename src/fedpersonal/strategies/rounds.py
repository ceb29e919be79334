"""A Method's rounds as Flower's steps: sampling users, aggregating, and validating."""

import secrets
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from logging import getLogger
from statistics import fmean
from typing import Any

from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Strategy

from fedpersonal import protocol
from fedpersonal.core.seeding import sample_cohort
from fedpersonal.core.tensors import Tensors, tensor_bytes, under_prefix, upcast, with_prefix
from fedpersonal.errors import (
    BadInputError,
    MethodFailedError,
    RunFailedError,
    all_failed,
    describe,
    diverged,
)
from fedpersonal.frozen import Frozen
from fedpersonal.methods import checks
from fedpersonal.methods.base import Method, Server
from fedpersonal.methods.exchange import Result
from fedpersonal.privacy.budget import Budget, PrivacyRecord
from fedpersonal.privacy.settings import refusal
from fedpersonal.strategies.directory import UserDirectory
from fedpersonal.strategies.federation import GridFederation
from fedpersonal.strategies.privacy import check_private
from fedpersonal.strategies.private_rounds import PrivateRounds
from fedpersonal.strategies.schedule import Schedule
from fedpersonal.strategies.validation import (
    MIN_CONCLUSIVE_FAULTS,
    RoundValidator,
    Update,
    failures,
)
from fedpersonal.strategies.wrappers import Clipping

logger = getLogger("fedpersonal")

# Checkpoints hold these prefixes.
_EXTRA, _STATE, _PRIVACY = "extra:", "optimizer:", "privacy:"


class RoundStrategy(Strategy):
    federation: GridFederation

    def __init__(self, method: Method | str | Mapping[str, Any], **schedule: Any) -> None:
        self.method, self.schedule = Method.resolve(method), Schedule.parse(schedule)
        # An ExchangeMethod's rounds are those of its `start`.
        self.round_method = self.method.round_method or self.method
        if self.round_method.one_round:
            self.schedule = self.schedule.model_copy(update={"users_per_round": sys.maxsize})
        self.clipping: Clipping | None = None
        privacy = self.schedule.privacy
        if privacy.epsilon and (cause := self.method.why_no_epsilon(privacy)):
            raise refusal(f"{self.method.label}: {cause}")
        self.method.check_secure_sums(privacy)
        self.reset(None)

    def reset(self, total_rounds: int | None, budget: Budget | None = None) -> None:
        """Forget any earlier run. With an epsilon, the next spends `budget` or one of its own."""
        record = PrivacyRecord.of(self.schedule.privacy)
        self._budget = budget or (Budget(self.schedule.privacy, record) if record else None)
        self._private_rounds: PrivateRounds | None = None
        self._privacy_state: Tensors = {}
        self.validator = RoundValidator(self.schedule, self.method.label)
        self.results: dict[str, Result] = {}
        self.last_round, self._total_rounds = 0, total_rounds
        self._state: Tensors = {}
        self._extras: Tensors | None = None
        self._frozen_known = False

    def connect(self, grid: Grid, config: ConfigRecord) -> GridFederation:
        if not hasattr(self, "federation") or self.federation.nodes.grid is not grid:
            self.federation = GridFederation(grid, config, self.method, self.schedule)
        self.federation.budget = self._budget
        return self.federation

    @property
    def privacy(self) -> dict[str, Any] | None:
        """What the latest run has spent, in the form of `privacy` in run.json."""
        return self._budget.record.model_dump() if self._budget else None

    def plan_privacy(self) -> PrivateRounds | None:
        """Charges the rounds to the budget, once."""
        if (budget := self.federation.budget) and not self._private_rounds:
            if not self._total_rounds:
                raise refusal("the noise depends on the number of rounds; call `start`")
            self._private_rounds = PrivateRounds(
                budget,
                self.round_method,
                self.schedule,
                self.directory,
                self._total_rounds,
                self.method.rounds_share,
                self._privacy_state,
            )
        return self._private_rounds

    @property
    def directory(self) -> UserDirectory:
        return self.federation.directory

    @property
    def private(self) -> bool:
        return self.clipping is not None or self.directory.has_privacy_mods

    def shared_tensors(self, arrays: Tensors) -> Tensors:
        """All that a user needs in order to personalize: no frozen tensor, and a tied one once."""
        network, method = self.directory.network, self.round_method
        names = {*network.trainable, *network.buffers} if method.uses_network else set()
        if missing := names - arrays.keys():
            raise BadInputError(f"the nodes' network has `{min(missing)}`, which the arrays lack")
        weights = {name: upcast(tensor) for name, tensor in arrays.items() if name in names}
        if not self._frozen_known:
            self._learn_frozen(arrays)
        if self._extras is None:
            self.method.check_network(network)
            with self._method_errors("init"):
                self._extras = method.init(weights, self._server(0))
        return weights | self._extras

    def _learn_frozen(self, arrays: Tensors) -> None:
        federation, hashes = self.federation, self.directory.frozen_hashes
        frozen = Frozen({n: arrays[n] for n in self.directory.network.frozen if n in arrays})
        is_new = frozen.tensors and frozen.hashes != federation.frozen.hashes
        if is_new:
            federation.frozen = frozen
        for name in hashes.keys() - federation.frozen.tensors.keys():
            if len(hashes[name]) > 1:
                raise BadInputError(
                    f"the nodes' frozen weights differ, as `{name}` does; "
                    "put the right ones in the arrays"
                )
        self._frozen_known = True
        if is_new and not self.private and (unlike := frozen.unlike(hashes)):
            logger.warning(
                "The nodes' frozen weights differ from the server's, as `%s` does, so each message "
                "carries those. To save that, build the network from one seed or file everywhere.",
                min(unlike),
            )

    def _server(self, server_round: int) -> Server:
        network, seed = self.directory.network, self.schedule.seed
        data = self.federation.schema, len(self.federation.training_users)
        return Server(network, seed, self._total_rounds, server_round, self._state, *data)

    @contextmanager
    def _method_errors(self, step: str) -> Iterator[None]:
        """A fault in a method's own code is the method's failure, not the whole run's."""
        try:
            yield
        except (BadInputError, RunFailedError, OSError):
            raise
        except Exception as error:
            logger.exception("%s: `%s` failed", self.method.label, step)
            cause = f"{self.method.label}: `{step}` failed. {describe(error)}"
            raise MethodFailedError(cause) from error

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> list[Message]:
        return self.begin_round(server_round, dict(arrays.to_torch_state_dict()), config, grid)

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord]:
        arrays, metrics = self.end_round(server_round, replies)
        return None if arrays is None else ArrayRecord(arrays), metrics

    def begin_round(
        self, server_round: int, arrays: Tensors, config: ConfigRecord, grid: Grid
    ) -> list[Message]:
        """With `end_round`, a round on plain tensors: an ArrayRecord would serialize them."""
        self._arrays = arrays
        self.clipping = Clipping.of_caller(self._arrays)
        if self.clipping:
            config = ConfigRecord({**config, protocol.WRAPPED: True})
        federation, schedule, method = self.connect(grid, config), self.schedule, self.round_method
        directory, options = federation.nodes.refresh(), dict[str, Any]()
        if self.private:
            self.check_privacy(self._arrays)
            if any(len(each.users) > 1 for each in directory.registrations.values()):
                raise refusal("a node has several users, and Flower clips each node's reply")
            # Flower's clipping divides by the length of an update, so nobody idle may be asked.
            able = [u for u in federation.training_users if directory.info(u).train_rows > 1]
            cohort = self.private_cohort(able, server_round)
        elif method.federated and (private := self.plan_privacy()):
            cohort = private.begin(server_round, federation.training_users)
            options["aggregator"] = private.aggregator
        else:
            cohort = directory.cohort(schedule.users_per_round, schedule.seed, server_round)
        if not method.federated:
            raise BadInputError(f"`{method.name}` has no rounds of its own; call start()")
        if directory.away:
            federation.nodes.await_users(cohort, schedule.quorum)
        self._shared, self.last_round = self.shared_tensors(self._arrays), server_round
        with self._method_errors("personal"):
            personal = checks.personal_names(method, directory.network)
        self._uploaded = checks.uploaded(
            self._shared, personal, directory.network, schedule.privacy
        )
        self._moving = set(self._uploaded)
        if self.clipping:
            self.clipping.noise_only(self._moving, directory.network.aliases)
        if self.private:  # Flower's wrappers want all of the arrays back, and no others
            if self._shared.keys() - self._arrays.keys():
                raise refusal(f"`{method.name}` shares tensors that are not in the arrays")
            self._uploaded = self._shared = self._arrays | (self._extras or {})
        options |= {"method": method, "round": server_round, "private": self.private}
        self._sent = federation.dispatch(protocol.TRAIN, cohort, self._shared, config, **options)
        return self._sent.messages

    def end_round(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[Tensors | None, MetricRecord]:
        sent, buffers = self._sent, self.directory.network.buffers
        results = self.results = self.federation.collect(sent, self.all_replies(replies))
        if self.private:
            results |= {user: Result(weight=1) for user, result in results.items() if result.weight}
        updates = [
            Update(users, tensors)
            for node, tensors in sent.updates.items()
            if (users := [call.user for call in sent.calls[node] if results[call.user].weight])
            or self._private_rounds
        ]
        everyone = len(results) == len(self.federation.training_users)
        conclusive = everyone or sent.faults >= MIN_CONCLUSIVE_FAULTS
        origin = self.round_method.origin(self._uploaded, buffers)
        if private := self._private_rounds:
            mean = private.finish(updates, results, origin)
            self.validator.check_failures(server_round, results, conclusive)
            arrays = self._step(server_round, mean) if mean else None
            return arrays, private.metrics(bool(mean or not origin), tensor_bytes(origin))
        with self._method_errors("finish"):
            mean = self.validator.aggregate(
                server_round, updates, results, self._uploaded, origin, self.clipping, conclusive
            )
        trained, size = [r for r in results.values() if r.weight], tensor_bytes(self._uploaded)
        # Under a frozen encoder, users who keep their heads have nothing to send.
        applied = bool(mean if self._uploaded else trained)
        metrics = MetricRecord(
            {
                **self.user_counts(applied),
                "stacked": sum(result.stacked for result in trained),
                "flops": sum(result.flops for result in trained),
                # As if each user had a device of its own, so that layouts compare. What is
                # never uploaded never changes, so such a device need not fetch it in each round.
                "bytes_down": len(results) * size,
                "bytes_up": len(trained) * size,
                "message_bytes_down": sent.sent_bytes,
                "message_bytes_up": sent.received_bytes,
            }
        )
        if losses := [result.loss for result in trained if result.loss is not None]:
            metrics["train_loss"] = fmean(losses)
        return self._step(server_round, mean) if applied else None, metrics

    def _step(self, server_round: int, mean: Tensors) -> Tensors:
        """Buffers take the users' mean as it is. Only trained tensors reach the method."""
        network, extras = self.directory.network, self._extras or {}
        mean = {name: tensor for name, tensor in mean.items() if name in self._moving}
        trained = sorted(mean.keys() & {*network.trainable, *extras})
        current, own = ({name: each[name] for name in trained} for each in (self._shared, mean))
        with self._method_errors("server_update"):
            server = self._server(server_round)
            stepped = checks.server_update(self.round_method, current, own, server)
        new = self._shared | mean | stepped
        self._extras = {name: new[name] for name in extras if name not in self._arrays}
        return self.as_arrays(new, self._arrays)

    def as_arrays(self, shared: Tensors, like: Tensors) -> Tensors:
        """The whole `state_dict` again, in its own order and types."""
        aliases = self.directory.network.aliases
        return {
            name: shared.get(aliases.get(name, name), t).to(t.dtype) for name, t in like.items()
        }

    def user_counts(self, applied: bool) -> dict[str, int]:
        trained = sum(bool(result.weight) for result in self.results.values())
        return {"users": trained, "left_out": len(failures(self.results)), "applied": int(applied)}

    def all_replies(self, replies: Iterable[Message]) -> list[Message]:
        return [*replies, *(self.clipping.passed_over if self.clipping else ())]

    def check_privacy(self, weights: Tensors) -> None:
        if cause := self.method.why_not_private():
            raise refusal(cause)
        check_private(self.schedule, weights, self.clipping)

    def private_cohort(self, users: Sequence[str], server_round: int) -> list[str]:
        """From a secret seed: whoever knew the cohorts would undo what sampling hides."""
        size = self.clipping.users if self.clipping else self.schedule.users_per_round
        if self.clipping and len(users) < size:
            raise refusal(f"`num_sampled_clients` is {size}, and only {len(users)} users can train")
        return sample_cohort(users, size, secrets.randbits(63), server_round)

    # Validation

    def is_due(self, server_round: int) -> bool:
        every = self.schedule.evaluate_every
        if self._budget:  # scores get no noise, so they are a simulation's and choose nothing
            simulated = hasattr(self, "federation") and self.directory.simulated
            return every > 0 and simulated and server_round == (self._total_rounds or 0)
        return every > 0 and server_round % every == 0 and self.clipping is None

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> list[Message]:
        """Scores validation users. Unseen users are kept for the end."""
        federation = self.connect(grid, config)
        due = self.is_due(server_round) and not self.private
        users = self.directory.validated_users if due else []
        shared = self.shared_tensors(dict(arrays.to_torch_state_dict())) if users else {}
        self._sent = federation.dispatch(
            protocol.EVALUATE,
            users,
            shared,
            config,
            method=self.round_method,
            round=server_round,
            epochs=sorted(self.schedule.evaluate_epochs),
            validating=True,
        )
        return self._sent.messages

    def aggregate_evaluate(
        self, server_round: int, replies: Iterable[Message]
    ) -> MetricRecord | None:
        """None without a quorum, since a few users' mean cannot be compared with other rounds'."""
        self.results = self.federation.collect(self._sent, replies)
        scored, failed = sum(bool(r.scores) for r in self.results.values()), failures(self.results)
        for user, reason in failed.items():
            logger.warning("Round %s: no score from %s: %s", server_round, user, reason)
        if failed and not scored and diverged(failed):
            raise all_failed(f"{self.method.label}, round {server_round}", failed)
        if not self.schedule.has_quorum(scored, len(failed)):
            return None
        return MetricRecord(
            {
                f"{metric.name}_after_{epochs}": value
                for metric in self.federation.metrics
                for epochs, value in self.mean_scores(metric.name).items()
            }
        )

    def mean_scores(self, metric: str) -> dict[int, float]:
        """Of the latest results, by epochs, with every user counting the same."""
        values: dict[int, list[float]] = {}
        for result in self.results.values():
            for epochs, own in result.scores.items():
                if metric in own:
                    values.setdefault(epochs, []).append(own[metric])
        return {epochs: fmean(each) for epochs, each in values.items()}

    def summary(self) -> None:
        for key, value in [*self.schedule, *self.method]:
            getLogger("flwr").info("\t├──> %s: %s", key, value)

    def state(self) -> Tensors:
        """All that the server remembers between rounds, apart from the model."""
        state = with_prefix(_EXTRA, self._extras or {}) | with_prefix(_STATE, self._state)
        return state | with_prefix(_PRIVACY, self._privacy_state)

    def load_state(self, state: Tensors) -> None:
        self._extras, self._state = under_prefix(_EXTRA, state), under_prefix(_STATE, state)
        self._privacy_state.update(under_prefix(_PRIVACY, state))
