"""The one Flower Strategy: it runs a Method's rounds, and then has the users personalize."""

from collections.abc import Sequence
from logging import getLogger
from statistics import fmean
from typing import Any

from flwr.app import ArrayRecord, ConfigRecord, MetricRecord
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Result as FlowerResult

from fedpersonal import protocol
from fedpersonal.core.tensors import Tensors
from fedpersonal.errors import BadInputError, all_failed
from fedpersonal.methods.exchange import Call, ExchangeMethod, Result, UserRecord
from fedpersonal.schema import Role
from fedpersonal.strategies.directory import in_batches
from fedpersonal.strategies.federation import Progress
from fedpersonal.strategies.rounds import RoundStrategy
from fedpersonal.strategies.validation import failures

logger = getLogger("fedpersonal")

SEEDED = (
    "This simulation's noise is seeded, so it can be taken out again. To publish a model of real "
    "people's data, set `seeded` to False in `privacy`."
)


class PersonalizedStrategy(RoundStrategy):
    """Drives any Method: an instance, a name, or a mapping with a `name` and its settings.

    The arrays that go in and out are the network's own `state_dict`. `results` has what became of
    each user in the latest exchange.
    """

    def prepare(self, shared: Tensors, of_earlier: bool = False) -> Tensors:
        """An ExchangeMethod's work for all users. Returns the tensors that they start from."""
        if not isinstance(self.method, ExchangeMethod):
            return shared
        if self.directory.has_privacy_mods:
            self.check_privacy(shared)
        with self._method_errors("prepare"):
            if of_earlier:
                return self.method.prepare_after(self.federation, shared)
            return self.method.prepare(self.federation, shared if self.method.uses_network else {})

    @property
    def sees_scores(self) -> bool:
        """With an epsilon, only a simulation's experimenter does."""
        return not self.private and (self.directory.simulated or not self.schedule.privacy.epsilon)

    def batches(self, users: Sequence[str]) -> list[list[str]]:
        size = (
            self.method if isinstance(self.method, ExchangeMethod) else ExchangeMethod
        ).users_at_once
        size += -size % len(self.directory.nodes)  # as many for each node
        return in_batches(self.directory.interleaved(users) if len(users) > size else users, size)

    def make_models(self, users: Sequence[str], shared: Tensors) -> list[str]:
        """Has an ExchangeMethod's users keep a model. Returns those who can now be scored."""
        if not isinstance(self.method, ExchangeMethod):
            return list(users)
        federation = self.federation
        records = [federation.record(user) for user in users]
        with self._method_errors("exchange"):
            self.method.exchange(federation, users, shared)
        results = federation.call(protocol.PERSONALIZE, list(map(Call, users)), shared, epochs=[0])
        for user, record, result in zip(users, records, results, strict=True):
            record.validation = result.scores.get(0, {}).get(federation.metrics[0].name)
            record.error = result.error
            record.notes += filter(None, [result.note])
            if result.error:
                logger.warning("No model for %s: %s", user, result.error)
        return [user for user, record in zip(users, records, strict=True) if not record.error]

    def evaluate(
        self, users: Sequence[str], shared: Tensors, epochs: list[int], keep: int | None = None
    ) -> dict[str, Result]:
        """On test rows. A node with a disk keeps each user's model after `keep` epochs."""
        options = {"epochs": epochs, "keep": keep, "private": self.private}
        results = self.federation.call(protocol.EVALUATE, list(map(Call, users)), shared, **options)
        return dict(zip(users, results, strict=True))

    # For Flower apps

    def start(
        self,
        grid: Grid,
        initial_arrays: ArrayRecord,
        num_rounds: int = 3,
        timeout: float = 3600,
        train_config: ConfigRecord | None = None,
        evaluate_config: ConfigRecord | None = None,
        evaluate_fn: Any = None,
    ) -> FlowerResult:
        """Runs the rounds. An ExchangeMethod then makes its training users' models, and their mean
        validation score is the last entry of the result's metrics."""
        rounds = self.method.rounds_of(num_rounds)
        self.reset(rounds)
        if self.schedule.privacy.secure_sums:  # whose later steps Flower's loop does not send
            self.connect(grid, train_config or ConfigRecord()).timeout = timeout
        budget = self._budget and self.connect(grid, train_config or ConfigRecord()).budget
        if budget and budget.seeded:
            logger.warning(SEEDED)
        configs = train_config, evaluate_config
        result = super().start(grid, initial_arrays, rounds, timeout, *configs, evaluate_fn)
        if not self.method.round_method:
            result.arrays = initial_arrays
        if self.method.by_epochs:
            return result
        federation = self.connect(grid, train_config or ConfigRecord())
        federation.progress, federation.timeout = Progress(), timeout
        federation.options["round"] = rounds
        arrays = dict((result.arrays or initial_arrays).to_torch_state_dict())
        shared = self.prepare(self.shared_tensors(arrays))
        for batch in self.batches(federation.training_users):
            self.make_models(batch, shared)
        records = federation.progress.accounts
        failed = {user: record.error for user, record in records.items() if record.error}
        if failed and len(failed) == len(records):
            raise all_failed(self.method.label, failed)
        counts = {"users": len(records) - len(failed), "left_out": len(failed)}
        metrics = MetricRecord({**counts, "samples": federation.progress.samples})
        if scores := [r.validation for r in records.values() if r.validation is not None]:
            metrics[federation.metrics[0].name] = fmean(scores)
        result.evaluate_metrics_clientapp[rounds + 1] = metrics
        whole = self.as_arrays(shared, arrays) if self.method.uses_network else shared
        result.arrays = ArrayRecord(whole)
        return result

    def personalize(
        self, grid: Grid, arrays: ArrayRecord, timeout: float = 3600
    ) -> dict[str, float]:
        """Have every user adapt `arrays` and keep the model on its node.

        Returns the test score of each user who has test rows, and none under differential privacy.
        """
        method, given = self.method, dict(arrays.to_torch_state_dict())
        if not method.by_epochs and not hasattr(self, "federation"):
            raise BadInputError("call `start` before `personalize`")
        if not given and method.uses_network:
            raise BadInputError("the arrays are empty, as a Result's are if no round succeeded")
        federation, self._frozen_known = self.connect(grid, ConfigRecord()), False
        federation.timeout, federation.options["round"] = timeout, self.last_round
        users = sorted(user for role in Role for user in federation.nodes.refresh().users[role])
        shared = self.shared_tensors(given) | ({} if method.uses_network else given)
        learned = shared.keys() - given.keys()
        if learned and method.federated and method.needs_extras and not self.last_round:
            raise BadInputError(
                f"the learned `{min(learned)}` is not in the arrays; use the strategy that trained"
            )
        if self.private:
            shared = given | shared
        last, keep, records = 0, None, federation.progress.accounts
        if method.by_epochs:
            last = keep = max(self.schedule.evaluate_epochs)
        for batch in self.batches([u for u in users if u not in records or records[u].error]):
            self.make_models(batch, shared)
        ready = [user for user in users if not records.get(user, UserRecord()).error]
        results = self.evaluate(ready, shared, [last] if self.sees_scores else [], keep)
        for user, reason in (failed := failures(results)).items():
            logger.warning("No model for %s: %s", user, reason)
        if failed and len(failed) == len(users):
            raise all_failed(method.label, failed)
        name = federation.metrics[0].name
        return {
            u: r.scores[last][name] for u, r in results.items() if name in r.scores.get(last, ())
        }
