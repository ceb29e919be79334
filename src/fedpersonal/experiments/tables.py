"""A run's tables as plain text, for the terminal and the report alike."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import fmean, stdev

from fedpersonal.experiments.measures import CONVERGED_WITHIN, rounds_to_convergence
from fedpersonal.experiments.results import CellResult, Results, Row


@dataclass(frozen=True)
class Table:
    title: str
    columns: list[str]
    rows: list[list[str]]
    caption: str


def metric_name(metric: str) -> str:
    return "Accuracy (%)" if metric == "accuracy" else "Mean squared error"


def metric_scale(metric: str) -> int:
    return 100 if metric == "accuracy" else 1


def score_table(results: Results, population: str) -> Table:
    keys = {key for row in results.rows for cell in row.cells for key in cell.scores}
    epochs = sorted(count for scored, count in keys if scored == population)

    def entry(row: Row, count: int) -> str:
        by_seed = [cell.scores.get((population, count)) for cell in row.cells]
        return _score([fmean(values) for values in by_seed if values], results.metric)

    chosen = "the round chosen on validation users" if _validated(results) else "the last round"
    return Table(
        title=f"{metric_name(results.metric)} on {population} users' test rows",
        columns=["Method", *(f"Pers.{count}" for count in epochs)],
        rows=[[row.name, *(entry(row, count) for count in epochs)] for row in results.rows],
        caption=f"Pers.k: after k epochs on the user's own train rows, from {chosen}. "
        f"Each user counts the same.{_seeds_note(results)}",
    )


def training_table(results: Results) -> Table:
    def converged(cell: CellResult) -> int | None:
        return rounds_to_convergence(cell.history, cell.record.chosen_round)

    def cost(row: Row, field: str, unit: str) -> str:
        totals = [
            sum(
                getattr(line, field)
                for line in cell.history
                if line.round <= (converged(cell) or cell.record.chosen_round)
            )
            for cell in row.cells
        ]
        return _with_prefix(fmean(totals), unit)

    def rounds(row: Row, of: Callable[[CellResult], int | None]) -> str:
        found = [at for at in map(of, row.cells) if at]
        return f"{fmean(found):.0f}" if found else ""

    def validation(row: Row) -> str:
        scores = [
            line.validation
            for cell in row.cells
            for line in cell.history
            if line.round == cell.record.chosen_round and line.validation is not None
        ]
        return _score(scores, results.metric)

    return Table(
        title="Training",
        columns=["Method", "Validation", "Chosen", "Converged", "Down", "Up", "FLOPs"],
        rows=[
            [
                row.name,
                validation(row),
                rounds(row, lambda cell: cell.record.chosen_round),
                rounds(row, converged),
                cost(row, "bytes_down", "B"),
                cost(row, "bytes_up", "B"),
                cost(row, "flops", ""),
            ]
            for row in results.rows
        ],
        caption="Validation: validation users' mean score after personalizing, at the chosen "
        f"round, its best. Converged: the first round within {CONVERGED_WITHIN:.0%} of that. "
        "Bytes and FLOPs: all users' training until then.",
    )


def problems(results: Results) -> list[str]:
    """What a reader must know before trusting the tables."""
    manifest, notes = results.manifest, []
    if len(manifest.cells) < manifest.planned_cells:
        notes.append(
            f"This run is not complete: {len(manifest.cells)} of {manifest.planned_cells} cells "
            f"are done. {manifest.error or ''}".strip()
        )
    for row in results.rows:
        lines = [line for cell in row.cells for line in cell.history]
        counts = {
            "failed in rounds": sum(len(line.failed) for line in lines),
            "skipped in rounds": sum(len(line.skipped) for line in lines),
            "not scored": sum(len(cell.record.unscored) for cell in row.cells),
        }
        if found := [f"{count} {what}" for what, count in counts.items() if count]:
            notes.append(
                f"Users of {row.name}: {', '.join(found)}. history.jsonl and run.json say why."
            )
    return notes


def _validated(results: Results) -> bool:
    cells = (cell for row in results.rows for cell in row.cells)
    return any(line.validation is not None for cell in cells for line in cell.history)


def _seeds_note(results: Results) -> str:
    seeds = max(len(row.cells) for row in results.rows)
    return f" Mean ± standard deviation over {seeds} seeds." if seeds > 1 else ""


def _score(by_seed: Sequence[float], metric: str) -> str:
    values = [value * metric_scale(metric) for value in by_seed]
    style = ".1f" if metric == "accuracy" else ".4g"
    spread = f" ± {stdev(values):{style}}" if len(values) > 1 else ""
    return f"{fmean(values):{style}}{spread}" if values else ""


def _with_prefix(amount: float, unit: str) -> str:
    prefixes = ["", "k", "M", "G", "T", "P", "E"]
    while amount >= 999.5 and prefixes[1:]:
        amount, prefixes = amount / 1000, prefixes[1:]
    return f"{amount:.3g} {prefixes[0]}{unit}" if amount else ""
