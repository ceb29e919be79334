"""Each method against a baseline, user by user."""

from collections import defaultdict
from dataclasses import dataclass
from statistics import fmean, stdev

from scipy.special import stdtrit

from fedpersonal.experiments.results import Row

CONFIDENCE = 0.95


@dataclass(frozen=True)
class Difference:
    """`margin` is half of Student's interval. `lower` and `higher` are shares of the users."""

    mean: float
    margin: float | None
    lower: float
    higher: float


def difference(row: Row, baseline: Row, population: str) -> Difference | None:
    ours, theirs = _by_user(row, population), _by_user(baseline, population)
    gaps = [value - theirs[user] for user, value in ours.items() if user in theirs]
    if not gaps:
        return None
    count, margin = len(gaps), None
    if count > 1:
        margin = float(stdtrit(count - 1, (1 + CONFIDENCE) / 2)) * stdev(gaps) / count**0.5
    shares = (fmean(gap * sign > 0 for gap in gaps) for sign in (-1, 1))
    return Difference(fmean(gaps), margin, *shares)


def _by_user(row: Row, population: str) -> dict[str, float]:
    """Each user's final score, as a mean over seeds."""
    values = defaultdict(list)
    for cell in row.cells:
        for user, value in cell.final_scores(population).items():
            values[user].append(value)
    return {user: fmean(own) for user, own in values.items()}
