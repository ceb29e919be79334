"""Tables of what training took: rounds, bytes, FLOPs and raw samples."""

from collections.abc import Callable
from statistics import fmean

from fedpersonal.experiments.records import RoundRecord, Sharing
from fedpersonal.experiments.report import measures
from fedpersonal.experiments.report.table import Table, as_score, over_seeds, with_unit
from fedpersonal.experiments.results import CellResult, Results, Row

Until = Callable[[CellResult], int | None]


def training_table(results: Results) -> Table:
    def converged(cell: CellResult) -> int | None:
        return measures.rounds_to_convergence(cell.rounds, cell.record.chosen_round)

    def line(row: Row) -> list[str]:
        scores = [cell.validation for cell in row.cells if cell.validation is not None]
        rounds = _rounds(row, lambda cell: cell.record.chosen_round), _rounds(row, converged)
        costs = _costs(row, lambda cell: converged(cell) or cell.record.chosen_round)
        return [results.heading(row), over_seeds(scores, results.metric), *rounds, *costs]

    caption = "Validation: the mean score on validation data after personalizing"
    if any(cell.record.chosen_round for row in results.rows for cell in row.cells):
        caption += (
            ", at the chosen round, its best. Converged: the first round within "
            f"{measures.CONVERGED_WITHIN:.0%} of that. Bytes and FLOPs: all users' training until "
            "then."
        )
    else:
        caption += ". Bytes: all users' training."
    if len({tuple(cell.record.judged_epochs) for row in results.rows for cell in row.cells}) > 1:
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
    weakest = max if metric == "mse" else min
    for everyone in results.by_setting.values():
        rows = [row for row in everyone if all(map(_has_validated_rounds, row.cells))]
        if target is None and len(rows) < 2:
            continue
        reached = [cell.validation or 0 for row in rows for cell in row.cells]
        goal = weakest(reached) if target is None else target

        def until(cell: CellResult, goal: float = goal) -> int | None:
            return measures.rounds_to_target(cell.rounds, goal, metric)

        for row in rows:
            costs = [_rounds(row, until), *_costs(row, until)]
            missed = not all(map(until, row.cells))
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
        aucs = [cell.auc for cell in found if cell.auc is not None]
        samples, noted = fmean(cell.samples for cell in found), sum(cell.noted for cell in found)
        auc = f"{fmean(aucs):.3f}" if aucs else ""
        return [results.heading(row), f"{samples:,.0f}", auc, str(noted or "")]

    found = [
        (row, [c.record.sharing for c in row.cells if c.record.sharing]) for row in results.rows
    ]
    matters = any(cell.samples or cell.noted for _, own in found for cell in own)
    return Table(
        name="sharing",
        title="Sharing",
        columns=["Method", "Samples", "AUC", "Notes"],
        rows=[line(row, own) for row, own in found if own and matters],
        caption="Samples: raw rows sent, counted once for each receiver. AUC: how well a user's "
        "selector tells its validation rows from others' rows. sharing/ has the ledger, and each "
        "user's notes.",
    )


def _has_validated_rounds(cell: CellResult) -> bool:
    only_rounds = len(cell.rounds) == len(cell.history)
    return only_rounds and cell.record.chosen_round > 0 and cell.validation is not None


def _rounds(row: Row, until: Until) -> str:
    found = [at for at in map(until, row.cells) if at]
    return f"{fmean(found):.0f}" if found else ""


def _costs(row: Row, until: Until) -> list[str]:
    lines = [line for cell in row.cells for line in _spent(cell, until)]
    return [
        with_unit(sum(getattr(line, field) for line in lines) / len(row.cells), unit)
        for field, unit in (("bytes_down", "B"), ("bytes_up", "B"), ("flops", ""))
    ]


def _spent(cell: CellResult, until: Until) -> list[RoundRecord]:
    """A method that starts from another's model has the cost of that model too."""
    end = until(cell) or 0
    own = [line for line in cell.history if line.personal or line.round <= end]
    return own + (_spent(cell.predecessor, until) if cell.predecessor else [])
