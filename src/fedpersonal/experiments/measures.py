"""The measures that are taken from a cell's history."""

from collections.abc import Sequence

from fedpersonal.experiments.records import RoundRecord

CONVERGED_WITHIN = 0.02


def is_better(metric: str, score: float, other: float) -> bool:
    return score < other if metric == "mse" else score > other


def rounds_to_convergence(history: Sequence[RoundRecord], chosen_round: int) -> int | None:
    """The first round whose validation score is within 2% of the chosen round's, the best."""
    scores = {line.round: line.validation for line in history if line.validation is not None}
    if chosen_round not in scores:
        return None
    best = scores[chosen_round]
    return min(at for at, score in scores.items() if abs(score - best) <= CONVERGED_WITHIN * best)
