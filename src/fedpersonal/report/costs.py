"""Tables of what training took: rounds, bytes, FLOPs and raw samples."""

from collections.abc import Callable
from statistics import fmean

from fedpersonal.records import RoundRecord, Sharing
from fedpersonal.report import measures
from fedpersonal.report.results import Results, Row, TrialResult
from fedpersonal.report.table import Table, as_score, over_seeds, with_unit

Until = Callable[[TrialResult], int | None]


def training_table(results: Results) -> Table:
    private = results.manifest.privacy is not None  # and so only the last round is validated

    def converged(trial: TrialResult) -> int | None:
        chosen = trial.record.chosen_round
        return None if private else measures.rounds_to_convergence(trial.rounds, chosen)

    def line(row: Row) -> list[str]:
        scores = [trial.validation for trial in row.trials if trial.validation is not None]
        rounds = _rounds(row, lambda trial: trial.record.chosen_round), _rounds(row, converged)
        costs = _costs(row, lambda trial: converged(trial) or trial.record.chosen_round)
        return [results.heading(row), over_seeds(scores, results.metric), *rounds, *costs]

    caption = "Validation: the mean score on validation data after personalizing"
    has_rounds = any(trial.record.chosen_round for row in results.rows for trial in row.trials)
    if has_rounds and private:
        caption += ", at the last round, since no score may choose one. Bytes: as expected."
    elif has_rounds:
        caption += (
            ", at the chosen round, its best. Converged: the first round within "
            f"{measures.CONVERGED_WITHIN:.0%} of that. Bytes and FLOPs: all users' training until "
            "then."
        )
    else:
        caption += ". Bytes: all users' training."
    if len({tuple(trial.record.judged_epochs) for row in results.rows for trial in row.trials}) > 1:
        caption += " Methods are validated after different epochs, so compare their test scores."
    return Table(
        name="training",
        title="Training",
        columns=["Method", "Validation", "Chosen", "Converged", "Down", "Up", "FLOPs"],
        rows=list(map(line, results.rows)),
        caption=caption,
    ).without_empty_columns()


def target_table(results: Results, target: float | None) -> Table:
    """Without a `target`, each setting's is the best score that all of its methods reach."""
    metric, lines = results.metric, []
    weakest = min if metric.higher_is_better else max
    for everyone in () if results.manifest.privacy else results.by_setting.values():
        rows = [row for row in everyone if all(map(_has_validated_rounds, row.trials))]
        if target is None and len(rows) < 2:
            continue
        reached = [trial.validation or 0 for row in rows for trial in row.trials]
        goal = weakest(reached) if target is None else target

        def until(trial: TrialResult, goal: float = goal) -> int | None:
            return measures.rounds_to_target(trial.rounds, goal, metric)

        for row in rows:
            costs = [_rounds(row, until), *_costs(row, until)]
            missed = not all(map(until, row.trials))
            shown = ["never", "", "", ""] if missed else costs
            lines.append([results.heading(row), as_score(goal, metric), *shown])
    return Table(
        name="target",
        title="To a target",
        columns=["Method", "Target", "Rounds", "Down", "Up", "FLOPs"],
        rows=lines,
        caption="Until the first validated round that reaches the target, as a mean over seeds. "
        "Only methods whose rounds are all of their training are listed.",
    )


def sharing_table(results: Results) -> Table:
    def line(row: Row, found: list[Sharing]) -> list[str]:
        aucs = [trial.auc for trial in found if trial.auc is not None]
        samples, noted = (
            fmean(trial.samples for trial in found),
            sum(trial.noted for trial in found),
        )
        auc = f"{fmean(aucs):.3f}" if aucs else ""
        return [results.heading(row), f"{samples:,.0f}", auc, str(noted or "")]

    found = [
        (row, [c.record.sharing for c in row.trials if c.record.sharing]) for row in results.rows
    ]
    matters = any(trial.samples or trial.noted for _, own in found for trial in own)
    sent = "noised copies of rows" if results.manifest.privacy else "raw rows"
    return Table(
        name="sharing",
        title="Sharing",
        columns=["Method", "Samples", "AUC", "Notes"],
        rows=[line(row, own) for row, own in found if own and matters],
        caption=f"Samples: {sent} sent, counted once for each receiver. AUC: how well a user's "
        "selector tells its validation rows from others' rows. sharing/ has the ledger, and each "
        "user's notes.",
    )


def _has_validated_rounds(trial: TrialResult) -> bool:
    only_rounds = len(trial.rounds) == len(trial.history)
    return only_rounds and trial.record.chosen_round > 0 and trial.validation is not None


def _rounds(row: Row, until: Until) -> str:
    found = [at for at in map(until, row.trials) if at]
    return f"{fmean(found):.0f}" if found else ""


def _costs(row: Row, until: Until) -> list[str]:
    lines = [line for trial in row.trials for line in _spent(trial, until)]
    return [
        with_unit(sum(getattr(line, field) for line in lines) / len(row.trials), unit)
        for field, unit in (("bytes_down", "B"), ("bytes_up", "B"), ("flops", ""))
    ]


def _spent(trial: TrialResult, until: Until) -> list[RoundRecord]:
    """A method that starts from another's model has the cost of that model too."""
    end = until(trial) or 0
    own = [line for line in trial.history if line.personal or line.round <= end]
    return own + (_spent(trial.predecessor, until) if trial.predecessor else [])
