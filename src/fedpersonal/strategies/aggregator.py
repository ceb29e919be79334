"""From a round's updates to their mean, leaving out those that would spoil the model."""

import math
from dataclasses import dataclass
from logging import getLogger
from statistics import median_low

from fedpersonal import protocol
from fedpersonal.core.aggregation import WeightedMean
from fedpersonal.core.learner import Tensors, descend, norm
from fedpersonal.errors import BadMessageError, RunFailedError, all_failed, diverged
from fedpersonal.protocol import Report
from fedpersonal.strategies.privacy import Clipping
from fedpersonal.strategies.replies import ABSENCES
from fedpersonal.strategies.schedule import Schedule

logger = getLogger("fedpersonal")

# An update is absurd at this many times the length of both the model and the round's median one.
ABSURD = 100
# The median vouches for no more than this many times the model's length, since it may be alone.
MAX_MEDIAN_NORM = 10**4
MAX_MISSED_ROUNDS = 10
NO_COINCIDENCE = 4
CLIPPING_SLACK = 1.001
TOO_HEAVY = "its weight is over `max_weight_ratio` times the median"


@dataclass(frozen=True)
class Update:
    """The weighted mean of these users, who are all of one node."""

    users: list[str]
    tensors: Tensors


class Aggregator:
    """Moves the users of an update that it refuses from a report's `trained` to its `failed`."""

    def __init__(self, schedule: Schedule, label: str) -> None:
        self._schedule, self._label = schedule, label
        self._missed, self._open = 0, False

    def begin(self, server_round: int) -> None:
        """A privacy wrapper drops a round in which a node raised or was lost, and tells nobody."""
        if self._open and server_round > 1:
            self._miss(server_round - 1, "a node raised or was lost, so the wrapper dropped it")
        self._open = True

    def mean(
        self,
        server_round: int,
        updates: list[Update],
        current: Tensors,
        report: Report,
        *,
        clipping: Clipping | None,
        asked_everyone: bool,
        faults: int,
    ) -> Tensors:
        """Empty where the round must change nothing. A whole node's failure is one of `faults`."""
        self._open = False
        updates = self._sound(updates, current, report, clipping)
        for user, reason in report.failed.items():
            logger.warning("Round %s: left out %s: %s", server_round, user, reason)
        if not self._has_quorum(server_round, report, asked_everyone or faults >= NO_COINCIDENCE):
            return {}
        mean = WeightedMean()
        for update in updates:
            mean.add(update.tensors, sum(report.trained[user].weight for user in update.users))
        if clipping and len(updates) < clipping.users:
            # A missing user counts as one who changed nothing, or the others would weigh too much.
            mean.add(current, clipping.users - len(updates))
        return mean.result()

    def _sound(
        self, updates: list[Update], current: Tensors, report: Report, clipping: Clipping | None
    ) -> list[Update]:
        def refuse(update: Update, reason: str) -> None:
            for user in update.users:
                del report.trained[user]
                report.failed[user] = reason

        measured = []
        for update in updates:
            try:
                protocol.check_like(update.tensors, current)
                measured.append((update, _finite_length(update.tensors)))
            except BadMessageError as error:
                refuse(update, str(error))
        if not measured:
            return []
        own = max(_length(current), 1)
        usual = min(median_low(length for _, length in measured), MAX_MEDIAN_NORM * own)
        most = self._schedule.heaviest(user.weight for user in report.trained.values())
        sound = []
        for update, length in measured:
            weight = max(report.trained[user].weight for user in update.users)
            if length > ABSURD * max(own, usual):
                refuse(
                    update, f"FloatingPointError: its node's update is absurdly long ({length:.3g})"
                )
            elif weight > most:
                refuse(update, f"{TOO_HEAVY}: {weight:g}")
            elif clipping and _is_unclipped(update.tensors, current, clipping.norm):
                refuse(update, "its update is not clipped; its ClientApp needs the wrapper's mod")
            else:
                sound.append(update)
        return sound

    def _has_quorum(self, server_round: int, report: Report, conclusive: bool) -> bool:
        where, failed = f"{self._label}, round {server_round}", report.failed
        trained, able = len(report.trained), len(report.trained) + len(failed)
        if not able:
            logger.warning(
                "Round %s changes nothing: no sampled user has rows to train", server_round
            )
            return False
        if self._schedule.has_quorum(trained, len(failed)):
            self._missed = 0
            return True
        # A few users can all fail by chance. Many, the first ever or all there are hardly can.
        by_chance = any(reason in (*ABSENCES, protocol.DROPPED) for reason in failed.values())
        if not trained and not by_chance and (server_round == 1 or conclusive or diverged(failed)):
            raise all_failed(where, failed)
        example = f"{min(failed)}: {failed[min(failed)]}"
        self._miss(server_round, f"{trained} of {able} users are no quorum. {example}")
        return False

    def _miss(self, server_round: int, cause: str) -> None:
        self._missed += 1
        if self._missed >= MAX_MISSED_ROUNDS:
            raise RunFailedError(
                f"{self._label}, round {server_round}: {self._missed} rounds in a row missed the "
                f"quorum. In the last, {cause}"
            )
        logger.warning("Round %s changes nothing: %s", server_round, cause)


def _length(tensors: Tensors) -> float:
    values = {name: t for name, t in tensors.items() if t.is_floating_point()}
    return float(norm(values)) if values else 0.0


def _finite_length(tensors: Tensors) -> float:
    # A variance grows with the square of a user's inputs, and one user's may well be larger.
    spreads = {name: t.sqrt() for name, t in tensors.items() if name.endswith("running_var")}
    if not math.isfinite(length := _length(tensors | spreads)):
        raise BadMessageError("FloatingPointError: its update is not finite")
    return length


def _is_unclipped(tensors: Tensors, current: Tensors, limit: float) -> bool:
    rounding = 1e-6 * _length(current)
    return _length(descend(tensors, current, 1)) > limit * CLIPPING_SLACK + rounding
