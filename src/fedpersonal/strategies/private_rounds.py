"""What an epsilon changes in a round: who is asked, how updates are summed, and what is told."""

import math
from collections.abc import Sequence
from logging import getLogger

import torch
from flwr.app import MetricRecord

from fedpersonal.core.tensors import Tensors, all_finite, check_like, norm
from fedpersonal.errors import BadMessageError, RunFailedError
from fedpersonal.methods import checks
from fedpersonal.methods.base import Method
from fedpersonal.methods.exchange import Result
from fedpersonal.privacy.aggregators import Gaussian, PrivateAggregator, RowGaussian
from fedpersonal.privacy.budget import Budget
from fedpersonal.privacy.clipping import UNDER
from fedpersonal.privacy.dp_sgd import NORM
from fedpersonal.privacy.noise import Noise
from fedpersonal.schema import Role
from fedpersonal.strategies.directory import UserDirectory
from fedpersonal.strategies.private_sums import REMEDY
from fedpersonal.strategies.schedule import Schedule
from fedpersonal.strategies.validation import CLIPPING_SLACK, Update

logger = getLogger("fedpersonal")

FIRST_ROW_NORM = 1.0


class PrivateRounds:
    """Charges all rounds when it is made. `state` has the clipping norm, and is checkpointed."""

    def __init__(
        self,
        budget: Budget,
        method: Method,
        schedule: Schedule,
        directory: UserDirectory,
        rounds: int,
        share: float,
        state: Tensors,
    ) -> None:
        self._budget, self._seed, self._state = budget, schedule.seed, state
        privacy, users = budget.settings, len(directory.users[Role.TRAINING])
        self._by_row = privacy.unit == "row"
        epochs = checks.dp_sgd_epochs(method, directory.schema) if self._by_row else None
        self._adapts = privacy.clip_norm is None and (rounds > 1 or bool(epochs))
        self._first = privacy.clip_norm or (FIRST_ROW_NORM if epochs else method.first_clip_norm)
        self._steps = math.ceil(epochs / (privacy.sampling_rate or 1)) if epochs else 0
        what = "gradients of rows" if epochs else "whole updates of users"
        what += " and their clipping norm" * self._adapts
        # A row's budget is spent whether or not its user is asked, so everyone is.
        everyone = self._by_row or privacy.noised_by == "nodes"
        rate = 1.0 if everyone else min(schedule.users_per_round / max(users, 1), 1.0)
        self.release = budget.plan(
            what,
            share,
            sampling_rate=privacy.sampling_rate or 1 if epochs else rate,
            steps=rounds * max(self._steps, 1),
            noised_by="server" if privacy.trusts_server else "nodes",
            sampled_by="nodes" if self._by_row else "server",
        )
        self._rate = 1.0 if self._by_row else self.release.sampling_rate
        self.expected_users = self._rate * users
        if self._by_row and not epochs:
            logger.warning(
                "%s cannot use DP-SGD here, so each node hides a user's whole update, which takes "
                "far more noise. See docs/privacy.md.",
                method.label,
            )
        if users * budget.record.delta >= 1 and not self._by_row:
            logger.warning("privacy.delta should be well below one over the %s users.", users)

    def begin(self, server_round: int, users: Sequence[str]) -> list[str]:
        """The round's cohort, which is empty if a run that was cut off has spent the round."""
        self._round = server_round
        self.aggregator = self._aggregator()
        # A trusted server has released nothing until it adds the noise.
        self._paid = self.release.noised_by == "server" or self._spend()
        noise = Noise(self._budget.seed(self._seed, "cohort", server_round))
        return [users[at] for at in noise.sample(len(users), self._rate).tolist() if self._paid]

    def finish(self, updates: list[Update], results: dict[str, Result], origin: Tensors) -> Tensors:
        """Noise is added however few have answered, since their number is a secret."""
        aggregator = self.aggregator
        sound = [each for each in updates if self._is_sound(each, results, origin)]
        if not (self._spend() if self.release.noised_by == "server" else self._paid and sound):
            return {}
        weights = [sum(results[user].weight or 0 for user in each.users) for each in sound]
        mean = aggregator.finish([each.tensors for each in sound], weights, origin)
        if NORM in mean:
            self._state["norm"] = mean.pop(NORM).exp()
        if isinstance(aggregator, Gaussian) and aggregator.adapts:
            variance = aggregator.node_variance * len(sound) or 1
            deviation = aggregator.deviation * math.sqrt(variance) / aggregator.users
            new = aggregator.clip.next_norm(float(mean.pop(UNDER)), deviation, self._round)
            self._state["norm"] = torch.tensor(new)
        return mean

    def metrics(self, applied: bool, size: int) -> MetricRecord:
        """For the expected cohort. The real one's size, losses and work are not told."""
        users = round(self.expected_users)
        sizes = dict.fromkeys(("bytes_down", "bytes_up"), users * size)
        return MetricRecord({"users": users, "applied": int(applied), **sizes})

    def _spend(self) -> bool:
        release, step = self.release, self._round * max(self._steps, 1)
        if not (paid := self._budget.spend(release, step)):
            if step < release.begun:  # a run that is cut off loses one round at most
                raise RunFailedError(f"the checkpoint of `{release.what}` is lost; {REMEDY}")
            logger.warning("Round %s changes nothing: a run that was cut off spent it", self._round)
        return paid

    def _aggregator(self) -> PrivateAggregator:
        release = self.release
        keys = {
            "noise_multiplier": release.noise_multiplier,
            "clip_norm": float(self._state.get("norm", self._first))
            if self._adapts
            else self._first,
            "adapts": self._adapts,
            "seed": self._budget.seed(self._seed, "noise", self._round),
        }
        if self._steps:
            rows = {"sampling_rate": release.sampling_rate, "steps": self._steps}
            return RowGaussian.parse(keys | rows)
        at_nodes = {"sensitivity": 2, "node_variance": 1} if self._by_row else {}
        if not self._budget.settings.trusts_server:
            at_nodes["node_variance"] = 1
        return Gaussian.parse(keys | at_nodes | {"users": self.expected_users})

    def _is_sound(self, update: Update, results: dict[str, Result], origin: Tensors) -> bool:
        """No update is judged against the others, or one user could get another's left out."""
        if not update.tensors:
            return False
        try:
            check_like(update.tensors, self.aggregator.zeros(origin))
            if not all_finite(update.tensors):
                raise BadMessageError("FloatingPointError: its update is not finite")
            clean = self.release.noised_by == "server"
            if clean and norm(update.tensors) > len(update.users) * CLIPPING_SLACK:
                raise BadMessageError("its update is not clipped")
        except BadMessageError as error:
            results.update(dict.fromkeys(update.users, Result(error=str(error))))
            return False
        return True
