"""The statistics of a report."""

import math
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace
from statistics import fmean, stdev

from scipy.special import stdtrit

from fedpersonal.records import RoundRecord
from fedpersonal.report.results import Results, Row
from fedpersonal.schema import MetricInfo

CONFIDENCE = 0.95
CONVERGED_WITHIN = 0.02
WORST_SHARE = 0.1
# A gain in accuracy over this counts as large, as in Figure 4 of the AdvPL paper.
LARGE_GAIN = 0.05
_ROUNDING = 1e-9


def margin(values: Collection[float]) -> float | None:
    """Half of Student's interval for their mean."""
    count = len(values)
    if count < 2:
        return None
    return float(stdtrit(count - 1, (1 + CONFIDENCE) / 2)) * stdev(values) / math.sqrt(count)


def worst(values: Collection[float], metric: MetricInfo) -> float:
    """The mean of the worst tenth."""
    return fmean(
        sorted(values, key=metric.as_loss, reverse=True)[: math.ceil(WORST_SHARE * len(values))]
    )


def by_user(row: Row, population: str) -> dict[tuple[int | None, str], float]:
    """Each user's final score, as a mean over the seeds that have this same user."""
    values = defaultdict(list)
    for trial in row.trials:
        draw = trial.record.seed if row.seeds_redraw_users else None
        for user, value in trial.final_scores(population).items():
            values[draw, user].append(value)
    return {user: fmean(own) for user, own in values.items()}


def seeds_note(results: Results) -> str:
    """For a caption: what `by_user` makes of this run's seeds."""
    if results.seeds == 1:
        return ""
    if results.manifest.seeds_redraw_users:
        return " Each seed draws other users, and all of them count."
    return " A user's score is its mean over seeds."


def differences(row: Row, baseline: Row, population: str) -> list[float]:
    """One for each user whom both scored."""
    ours, theirs = by_user(row, population), by_user(baseline, population)
    return [value - theirs[user] for user, value in ours.items() if user in theirs]


def differences_by_seed(row: Row, baseline: Row, population: str) -> list[float]:
    """The mean difference in each seed that both have."""
    theirs = {trial.record.seed: replace(baseline, trials=[trial]) for trial in baseline.trials}
    by_seed = (
        differences(replace(row, trials=[trial]), theirs[trial.record.seed], population)
        for trial in row.trials
        if trial.record.seed in theirs
    )
    return [fmean(gaps) for gaps in by_seed if gaps]


def worse_off(gaps: Sequence[float], metric: MetricInfo) -> int:
    return sum(metric.is_better(0, gap) and abs(gap) > _ROUNDING for gap in gaps)


def large_gains(gaps: Sequence[float]) -> float:
    return fmean(gap > LARGE_GAIN + _ROUNDING for gap in gaps)


def comparisons(results: Results, label: str) -> list[tuple[Row, Row]]:
    """Each row with the baseline's that has its shared settings, and its budget or the like."""
    return [
        (row, baseline)
        for baseline in results.rows
        for row in results.rows
        if baseline.method == label != row.method
        and all(row.swept.get(key, value) == value for key, value in baseline.swept.items())
    ]


def rounds_to_convergence(history: Sequence[RoundRecord], chosen_round: int) -> int | None:
    """The first round whose validation score is within 2% of the chosen round's, the best."""
    scores = {line.round: line.validation for line in history if line.validation is not None}
    if chosen_round not in scores:
        return None
    best = scores[chosen_round]
    return min(
        at for at, score in scores.items() if abs(score - best) <= CONVERGED_WITHIN * abs(best)
    )


def rounds_to_target(
    history: Sequence[RoundRecord], target: float, metric: MetricInfo
) -> int | None:
    validated = ((line.round, line.validation) for line in history if line.validation is not None)
    return next((at for at, score in validated if not metric.is_better(target, score)), None)
