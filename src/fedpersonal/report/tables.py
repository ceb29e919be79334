"""A run's tables of scores, for the terminal and the report alike."""

import math
from statistics import fmean

from fedpersonal.report import measures
from fedpersonal.report.costs import sharing_table, target_table, training_table
from fedpersonal.report.results import Results, Row
from fedpersonal.report.table import Table, as_score, metric_name, over_seeds
from fedpersonal.schema import MetricInfo


def all_tables(
    results: Results, populations: list[str], target: float | None = None
) -> list[Table]:
    if not results.rows:
        return []
    tables = [
        table
        for population in populations
        for table in (
            score_table(results, population),
            metrics_table(results, population),
            *paired_tables(results, population),
        )
    ]
    tables += [training_table(results), target_table(results, target)]
    return [table for table in (*tables, sharing_table(results)) if table.rows]


def score_table(results: Results, population: str) -> Table:
    keys = {key for row in results.rows for trial in row.trials for key in trial.scores}
    epochs, metric = [count for scored, count in keys if scored == population], results.metric
    epochs.sort(key=lambda count: math.inf if count is None else count)

    def entry(row: Row, count: int | None) -> str:
        by_seed = [trial.scores.get((population, count)) for trial in row.trials]
        return over_seeds([fmean(values.values()) for values in by_seed if values], metric)

    def worst(row: Row) -> str:
        by_seed = [trial.final_scores(population).values() for trial in row.trials]
        return over_seeds([measures.worst(values, metric) for values in by_seed if values], metric)

    validated = any(trial.validation is not None for row in results.rows for trial in row.trials)
    chooses = validated and not results.manifest.privacy
    chosen = "the round chosen on validation data" if chooses else "the last round"
    by_epochs = f"Pers.k: after k epochs on the user's own train rows, from {chosen}. "
    own, seeds = "Own model: the one that the user keeps. ", results.seeds
    spread = f" Means over {seeds} seeds, with Student's {measures.CONFIDENCE:.0%} interval."
    return Table(
        name=f"scores-{population}",
        title=f"{metric_name(metric)} on {population} users' test rows",
        columns=[
            "Method",
            *("Own model" if k is None else f"Pers.{k}" for k in epochs),
            "Worst 10%",
        ],
        rows=[
            [results.heading(row), *(entry(row, k) for k in epochs), worst(row)]
            for row in results.rows
        ],
        caption=f"{by_epochs * (epochs != [None])}{own * (None in epochs)}Each user counts the "
        "same. Worst 10%: the mean of the worst tenth of users, in the method's last column."
        f"{spread * (seeds > 1)}",
    )


def metrics_table(results: Results, population: str) -> Table:
    def entry(row: Row, metric: MetricInfo) -> str:
        by_seed = [trial.final_scores(population, metric.name).values() for trial in row.trials]
        return over_seeds([fmean(values) for values in by_seed if values], metric)

    metrics = results.metrics
    return Table(
        name=f"metrics-{population}",
        title=f"Every metric on {population} users' test rows",
        columns=["Method", *map(metric_name, metrics)],
        rows=[
            [results.heading(row), *(entry(row, metric) for metric in metrics)]
            for row in results.rows
            if len(metrics) > 1
        ],
        caption="Each user's last model, as a mean over the users for whom the metric is defined. "
        "The first metric chose rounds and settings.",
    )


def paired_tables(results: Results, population: str) -> list[Table]:
    metric = results.metric

    def line(row: Row, baseline: Row, gaps: list[float]) -> list[str]:
        mean, margin, worse = fmean(gaps), measures.margin(gaps), measures.worse_off(gaps, metric)
        ends = () if margin is None else (mean - margin, mean + margin)
        told = baseline.swept.keys() <= row.swept.keys()
        by_seed = measures.differences_by_seed(row, baseline, population)
        return [
            results.heading(row) + ("" if told else f" against {baseline.variant}"),
            as_score(mean, metric, "+"),
            " to ".join(as_score(end, metric, "+") for end in ends),
            over_seeds(by_seed, metric, "+") if len(by_seed) > 1 else "",
            f"{worse} of {len(gaps)} ({worse / len(gaps):.0%})",
            f"{measures.large_gains(gaps):.0%}" if metric.percent else "",
        ]

    retrained = " Over seeds: each seed's mean difference, which counts the luck of training too."
    floors = results.manifest.floors
    floor = f" Of the floors {' and '.join(floors)}, this one did best on validation data." * (
        len(floors) > 1
    )
    large = f"Gain over {100 * measures.LARGE_GAIN:.0f}"
    return [
        Table(
            name=f"against-{number}-{population}",
            title=f"Against {label}, on {population} users",
            columns=[
                "Method",
                "Difference",
                f"{measures.CONFIDENCE:.0%} interval",
                "Over seeds",
                "Worse off",
                large,
            ],
            rows=[
                line(row, baseline, gaps)
                for row, baseline in measures.comparisons(results, label)
                if (gaps := measures.differences(row, baseline, population))
            ],
            caption="Each user's last score minus the same user's with the baseline. The interval "
            f"is Student's, over users, for the models as trained.{measures.seeds_note(results)}"
            f"{retrained * (results.seeds > 1)}{floor}",
        ).without_empty_columns()
        for number, label in enumerate(results.manifest.baselines, 1)
    ]
