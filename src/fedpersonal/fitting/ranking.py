"""Choosing a method for each user, from validation scores alone."""

import math
from collections.abc import Mapping
from statistics import fmean
from typing import NamedTuple

from fedpersonal.schema import MetricInfo

# A user leaves the overall winner for a lead of so many standard errors: 95%, one-sided.
LEAD = 1.645
OVERALL, OWN = "the overall winner", "clearly its own best"

# By method and user: the number of validation rows, and the score on them.
Scores = Mapping[str, Mapping[str, tuple[int, float]]]


class Choice(NamedTuple):
    method: str
    reason: str


def ranking(scores: Scores, metric: MetricInfo) -> list[str]:
    """Best first, then as listed. Where a method failed, it has the user's worst score."""
    worst: dict[str, float] = {}
    for by_user in scores.values():
        for user, (_, value) in by_user.items():
            worst[user] = max(worst.get(user, -math.inf), metric.as_loss(value))

    def mean(method: str) -> float:
        own = scores[method]
        return fmean([metric.as_loss(own[u][1]) if u in own else worst[u] for u in worst] or [0])

    return sorted(scores, key=mean)


def choose(user: str, ranked: list[str], scores: Scores, metric: MetricInfo) -> Choice:
    """`ranked` are the methods that can serve the user."""
    own = {method: scores[method][user] for method in ranked if user in scores[method]}
    if not own:
        return Choice(ranked[0], OVERALL)
    usual = next(iter(own))
    rows, base = own[usual]
    best = max(own, key=lambda method: _lead(own[method][1], base, rows, metric))
    clear = _lead(own[best][1], base, rows, metric) > LEAD
    return Choice(best, OWN) if clear else Choice(usual, OVERALL)


def _lead(score: float, base: float, rows: int, metric: MetricInfo) -> float:
    """In standard errors, as if the two were scored on different rows, which errs to caution."""
    if not metric.higher_is_better and min(score, base) >= 0:
        # The logarithm of a mean of n squared normal errors has a variance of 2/n.
        return math.log(max(base, 1e-300) / max(score, 1e-300)) / math.sqrt(4 / rows)
    if not (metric.higher_is_better and 0 <= min(score, base) <= max(score, base) <= 1):
        return 0.0  # neither a loss nor a share, so its noise is unknown
    # With one hit and one miss added, so that a perfect score on three rows proves nothing.
    first, second = ((value * rows + 1) / (rows + 2) for value in (score, base))
    return (first - second) / math.sqrt((first * (1 - first) + second * (1 - second)) / (rows + 2))
