"""The order of a fit's methods by their validation scores, for fits that have no blend."""

import math
from collections.abc import Mapping
from pathlib import Path
from statistics import fmean

from fedpersonal import records
from fedpersonal.config.experiment import Trial
from fedpersonal.records import Manifest
from fedpersonal.schema import MetricInfo
from fedpersonal.storage import read_table

# By method and user.
Scores = Mapping[str, Mapping[str, float]]


def validation_scores(trials: list[Trial], manifest: Manifest, folder: Path) -> Scores:
    return {
        trial.method.label: {
            row["user"]: float(row["value"])
            for row in read_table(folder / records.VALIDATION / f"{trial.name}.csv")
        }
        for trial in trials
        if manifest.trials[trial.number].error is None
    }


def ranking(scores: Scores, metric: MetricInfo) -> list[str]:
    """Best first, then as listed. Where a method failed, it has the user's worst score."""
    worst: dict[str, float] = {}
    for by_user in scores.values():
        for user, value in by_user.items():
            worst[user] = max(worst.get(user, -math.inf), metric.as_loss(value))

    def mean(method: str) -> float:
        own = scores[method]
        return fmean([metric.as_loss(own[u]) if u in own else worst[u] for u in worst] or [0])

    return sorted(scores, key=mean)
