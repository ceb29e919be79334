"""A run's tables as plain text, for the terminal and the report alike."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from statistics import fmean, stdev

from fedpersonal.experiments.measures import CONVERGED_WITHIN, rounds_to_convergence
from fedpersonal.experiments.paired import CONFIDENCE, difference
from fedpersonal.experiments.records import Sharing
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


def model_name(epochs: int | None) -> str:
    return "Own model" if epochs is None else f"Pers.{epochs}"


def score_table(results: Results, population: str) -> Table:
    keys = {key for row in results.rows for cell in row.cells for key in cell.scores}
    epochs = [count for scored, count in keys if scored == population]
    epochs.sort(key=lambda count: math.inf if count is None else count)

    def entry(row: Row, count: int | None) -> str:
        by_seed = [cell.scores.get((population, count)) for cell in row.cells]
        return _score([fmean(values.values()) for values in by_seed if values], results.metric)

    chosen = "the round chosen on validation data" if _validated(results) else "the last round"
    by_epochs = f"Pers.k: after k epochs on the user's own train rows, from {chosen}. "
    own = "Own model: the one that the user keeps. "
    return Table(
        title=f"{metric_name(results.metric)} on {population} users' test rows",
        columns=["Method", *map(model_name, epochs)],
        rows=[[row.name, *(entry(row, count) for count in epochs)] for row in results.rows],
        caption=f"{by_epochs * (epochs != [None])}{own * (None in epochs)}"
        f"Each user counts the same.{_seeds_note(results)}",
    )


def paired_tables(results: Results, population: str) -> list[Table]:
    scale, metric = metric_scale(results.metric), results.metric
    style, tables = ".1f" if metric == "accuracy" else ".3g", []
    for label in results.manifest.baselines:
        rows = []
        for baseline in (row for row in results.rows if row.method == label):
            for row in results.rows:
                comparable = row.method != label and row.setting == baseline.setting
                if comparable and (found := difference(row, baseline, population)):
                    mean, margin = found.mean * scale, (found.margin or 0) * scale
                    interval = f"{mean - margin:+{style}} to {mean + margin:+{style}}"
                    worse = found.lower if metric == "accuracy" else found.higher
                    name = (
                        row.name
                        if baseline.variant == label
                        else f"{row.name} against {baseline.variant}"
                    )
                    rows.append(
                        [
                            name,
                            f"{mean:+{style}}",
                            "" if found.margin is None else interval,
                            f"{worse:.0%}",
                        ]
                    )
        if rows:
            tables.append(
                Table(
                    title=f"Against {label}, on {population} users",
                    columns=["Method", "Difference", f"{CONFIDENCE:.0%} interval", "Worse off"],
                    rows=rows,
                    caption="Each user's final score minus the same user's with the baseline. "
                    "The interval is Student's, over users; it leaves out the spread over seeds.",
                )
            )
    return tables


def sharing_tables(results: Results) -> list[Table]:
    def line(row: Row, found: list[Sharing]) -> list[str]:
        aucs = [cell.auc for cell in found if cell.auc is not None]
        samples, noted = fmean(cell.samples for cell in found), sum(cell.noted for cell in found)
        return [row.name, f"{samples:,.0f}", f"{fmean(aucs):.3f}" if aucs else "", str(noted or "")]

    rows = [
        line(row, found)
        for row in results.rows
        if (found := [cell.record.sharing for cell in row.cells if cell.record.sharing])
    ]
    caption = (
        "Samples: raw rows that left their owners. AUC: how well a user's selector tells its "
        "validation rows from others' rows. sharing/ has the ledger, and each user's notes."
    )
    return [Table("Sharing", ["Method", "Samples", "AUC", "Notes"], rows, caption)] if rows else []


def all_tables(results: Results, populations: list[str]) -> list[Table]:
    tables = []
    for population in populations:
        tables += [score_table(results, population), *paired_tables(results, population)]
    return [*tables, training_table(results), *sharing_tables(results)] if results.rows else []


def training_table(results: Results) -> Table:
    def converged(cell: CellResult) -> int | None:
        return rounds_to_convergence(cell.rounds, cell.record.chosen_round)

    def cost(row: Row, field: str, unit: str) -> str:
        totals = [
            sum(
                getattr(line, field)
                for line in cell.history
                if line.personal or line.round <= (converged(cell) or cell.record.chosen_round)
            )
            for cell in row.cells
        ]
        return _with_prefix(fmean(totals), unit)

    def rounds(row: Row, of: Callable[[CellResult], int | None]) -> str:
        found = [at for at in map(of, row.cells) if at]
        return f"{fmean(found):.0f}" if found else ""

    def validation(row: Row) -> str:
        scores = [cell.validation for cell in row.cells if cell.validation is not None]
        return _score(scores, results.metric)

    table = Table(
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
        caption="Validation: the mean score on validation data after personalizing, at the chosen "
        f"round, its best. Converged: the first round within {CONVERGED_WITHIN:.0%} of that. "
        "Bytes and FLOPs: all users' training until then.",
    )
    kept = [at for at in range(len(table.columns)) if any(row[at] for row in table.rows)]
    columns, *rows = ([line[at] for at in kept] for line in (table.columns, *table.rows))
    return replace(table, columns=columns, rows=rows)


def problems(results: Results) -> list[str]:
    """What a reader must know before trusting the tables."""
    manifest, notes = results.manifest, []
    if len(manifest.cells) < manifest.planned_cells:
        notes.append(
            f"This run is not complete: {len(manifest.cells)} of {manifest.planned_cells} cells "
            f"are done. {manifest.error or ''}".strip()
        )
    notes += [
        f"Left out, because it diverged: {cell.error}" for cell in manifest.cells if cell.error
    ]
    for row in results.rows:
        lines = [line for cell in row.cells for line in cell.history]
        counts = {
            "failed in rounds": sum(len(line.failed) for line in lines),
            "skipped in rounds": sum(len(line.skipped) for line in lines),
            "not scored": sum(len(cell.record.unscored) for cell in row.cells),
            "without a saved model": sum(len(cell.record.unsaved) for cell in row.cells),
        }
        if found := [f"{count} {what}" for what, count in counts.items() if count]:
            notes.append(
                f"Users of {row.name}: {', '.join(found)}. history.jsonl and run.json say why."
            )
        if idle := sum(not line.applied for line in lines):
            notes.append(f"Rounds of {row.name} that had no quorum and changed nothing: {idle}.")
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
