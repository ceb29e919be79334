"""Which of a round's updates count, and whether enough of them do."""

import math
from collections.abc import Mapping
from logging import getLogger
from statistics import median_low
from typing import NamedTuple

from fedpersonal.aggregator import Aggregator
from fedpersonal.core.tensors import Tensors, check_like, descend, floating, norm
from fedpersonal.errors import (
    ABSENCES,
    DROPPED,
    BadMessageError,
    MethodFailedError,
    RunFailedError,
    all_failed,
    diverged,
)
from fedpersonal.methods.exchange import Result
from fedpersonal.strategies.schedule import Schedule
from fedpersonal.strategies.wrappers import Clipping

logger = getLogger("fedpersonal")

# An update is refused if its norm is this many times both the model's and the round's median.
MAX_NORM_RATIO = 100
# The median counts for no more than this many times the model's norm, since it may be alone.
MAX_MEDIAN_NORM = 10**4
MAX_MISSED_ROUNDS = 10
# So many separate failures are no coincidence.
MIN_CONCLUSIVE_FAULTS = 4
CLIPPING_SLACK = 1.001
TOO_HEAVY = "its weight is over `max_weight_ratio` times the median"


class Update(NamedTuple):
    """What one node sent for these users."""

    users: list[str]
    tensors: Tensors


def failures(results: Mapping[str, Result]) -> dict[str, str]:
    return {user: result.error for user, result in results.items() if result.error}


def skipped(results: Mapping[str, Result]) -> dict[str, str]:
    return {user: result.note for user, result in results.items() if result.note}


class RoundValidator:
    """The users of an update that it refuses get an error as their result."""

    def __init__(self, schedule: Schedule, label: str) -> None:
        self._schedule, self._label = schedule, label
        self._missed = 0

    def aggregate(
        self,
        server_round: int,
        updates: list[Update],
        results: dict[str, Result],
        current: Tensors,
        origin: Tensors,
        clipping: Clipping | None,
        conclusive: bool,
    ) -> Tensors:
        """Empty where the round must change nothing.

        It is `conclusive` if so many users were asked that they cannot all have failed by chance.
        """
        updates = self._valid(updates, results, current, clipping)
        for user, reason in failures(results).items():
            logger.warning("Round %s: left out %s: %s", server_round, user, reason)
        if not self._has_quorum(server_round, results, conclusive):
            return {}
        tensors = [update.tensors for update in updates]
        weights = [sum(results[user].weight or 0 for user in each.users) for each in updates]
        if clipping and len(updates) < clipping.users:
            # A missing user counts as one who changed nothing, or the others would weigh too much.
            tensors.append(origin)
            weights.append(clipping.users - len(updates))
        values = list(map(floating, tensors))
        counters = [{n: each[n] for n in each.keys() - values[0].keys()} for each in tensors]
        mean = self._schedule.aggregator.finish(values, weights, floating(origin))
        return Aggregator().finish(counters, weights, origin) | mean

    def check_failures(
        self, server_round: int, results: dict[str, Result], conclusive: bool
    ) -> None:
        """A round with an epsilon has no quorum, since one user could decide it."""
        failed = failures(results)
        for user, reason in failed.items():
            logger.warning("Round %s: left out %s: %s", server_round, user, reason)
        if any(result.weight for result in results.values()):
            self._missed = 0
        elif failed:
            self._nobody_trained(server_round, failed, conclusive)
            self._missed += 1
            if self._missed >= MAX_MISSED_ROUNDS:
                raise all_failed(f"{self._label}, round {server_round}", failed)

    def _nobody_trained(self, server_round: int, failed: dict[str, str], conclusive: bool) -> None:
        """A few users can all fail by chance. Many, the first ever or all there are hardly can."""
        if not _by_chance(failed) and (server_round == 1 or conclusive or diverged(failed)):
            raise all_failed(f"{self._label}, round {server_round}", failed)

    def _valid(
        self,
        updates: list[Update],
        results: dict[str, Result],
        current: Tensors,
        clipping: Clipping | None,
    ) -> list[Update]:
        def refuse(update: Update, reason: str) -> None:
            results.update(dict.fromkeys(update.users, Result(error=reason)))

        measured = []
        for update in updates:
            try:
                check_like(update.tensors, current)
                measured.append((update, _finite_norm(update.tensors)))
            except BadMessageError as error:
                refuse(update, str(error))
        if not measured:
            return []
        own = max(_norm(current), 1)
        usual = min(median_low(length for _, length in measured), MAX_MEDIAN_NORM * own)
        heaviest = self._schedule.heaviest(r.weight for r in results.values() if r.weight)
        sound = []
        for update, length in measured:
            weight = max(results[user].weight or 0 for user in update.users)
            if length > MAX_NORM_RATIO * max(own, usual):
                refuse(
                    update, f"FloatingPointError: its node's update is absurdly long ({length:.3g})"
                )
            elif weight > heaviest:
                refuse(update, f"{TOO_HEAVY}: {weight:g}")
            elif clipping and _is_unclipped(update.tensors, current, clipping.norm):
                refuse(update, "its update is not clipped; its ClientApp needs the wrapper's mod")
            else:
                sound.append(update)
        return sound

    def _has_quorum(self, server_round: int, results: dict[str, Result], conclusive: bool) -> bool:
        trained, failed = sum(bool(r.weight) for r in results.values()), failures(results)
        if not trained and not failed:
            logger.warning(
                "Round %s changes nothing: no sampled user has rows to train", server_round
            )
            return False
        if self._schedule.has_quorum(trained, len(failed)):
            self._missed = 0
            return True
        if not trained:
            self._nobody_trained(server_round, failed, conclusive)
        by_chance = _by_chance(failed)
        example, able = f"{min(failed)}: {failed[min(failed)]}", trained + len(failed)
        self._miss(server_round, f"{trained} of {able} users are no quorum. {example}", by_chance)
        return False

    def _miss(self, server_round: int, cause: str, by_chance: bool) -> None:
        self._missed += 1
        if self._missed >= MAX_MISSED_ROUNDS:
            raise (RunFailedError if by_chance else MethodFailedError)(
                f"{self._label}, round {server_round}: {self._missed} rounds in a row missed the "
                f"quorum. In the last, {cause}"
            )
        logger.warning("Round %s changes nothing: %s", server_round, cause)


def _by_chance(failed: dict[str, str]) -> bool:
    return any(reason in (*ABSENCES, DROPPED) for reason in failed.values())


def _norm(tensors: Tensors) -> float:
    return float(norm(values)) if (values := floating(tensors)) else 0.0


def _finite_norm(tensors: Tensors) -> float:
    # A variance grows with the square of a user's inputs, and one user's may well be larger.
    spreads = {name: t.sqrt() for name, t in tensors.items() if name.endswith("running_var")}
    if not math.isfinite(length := _norm(tensors | spreads)):
        raise BadMessageError("FloatingPointError: its update is not finite")
    return length


def _is_unclipped(tensors: Tensors, current: Tensors, limit: float) -> bool:
    rounding = 1e-6 * _norm(current)
    return _norm(descend(tensors, current, 1)) > limit * CLIPPING_SLACK + rounding
