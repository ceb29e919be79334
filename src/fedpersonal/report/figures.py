"""The report's figures, drawn with Matplotlib."""

import math
from collections import defaultdict
from collections.abc import Callable
from statistics import fmean
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from fedpersonal.records import RoundRecord, sweep_text
from fedpersonal.report import measures
from fedpersonal.report.palette import Palette
from fedpersonal.report.results import Row
from fedpersonal.report.table import metric_name, metric_scale
from fedpersonal.schema import MetricInfo

LOSS_POINTS = 50
LEGEND_CHARACTERS = 110  # in a line across a figure
_BOX: Any = {"whis": (10, 90), "showfliers": False, "medianprops": {"color": "black"}}

STYLE: Any = {
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#e6e6e6",
    "font.size": 10,
    "text.parse_math": False,
    "pdf.fonttype": 42,  # publishers refuse Type 3
    "svg.hashsalt": "fedpersonal",
}


def learning_curves(rows: list[Row], metric: MetricInfo, palette: Palette) -> Figure:
    figure = Figure(figsize=(9, 3.4), layout="constrained")
    validation, loss = figure.subplots(1, 2)
    for row, look in zip(rows, palette.of_rows(rows), strict=True):
        rounds, scores = _by_round(row, lambda line: line.validation)
        scores = scores * metric_scale(metric)
        if rounds.tolist() == [0]:  # no rounds: a level to beat
            validation.axhline(scores[0], label=row.variant, **look.line)
        else:
            validation.plot(rounds, scores, markersize=3, label=row.variant, **look.points)
        loss.plot(*map(_thinned, _by_round(row, lambda line: line.train_loss)), **look.line)
    _label(validation, "Validation users, after personalizing", metric_name(metric))
    _label(loss, "Sampled users, in training", "Loss")
    return _with_legend(figure, [row.variant for row in rows])


def user_distribution(
    rows: list[Row], population: str, metric: MetricInfo, palette: Palette
) -> Figure:
    figure = Figure(figsize=(9, 0.9 + 0.5 * len(rows)), layout="constrained")
    axes, jitter, names = figure.subplots(), np.random.default_rng(0), []
    for position, (row, look) in enumerate(zip(rows, palette.of_rows(rows), strict=True)):
        epochs = row.trials[0].final_epochs
        by_seed = [list(trial.final_scores(population).values()) for trial in row.trials]
        values = np.concatenate(by_seed) * metric_scale(metric)
        heights = position + jitter.uniform(-0.22, 0.22, len(values))
        axes.scatter(
            values, heights, 12, look.colour, alpha=0.5, lw=0, rasterized=len(values) > 200
        )
        axes.boxplot(
            values,
            positions=[position],
            orientation="horizontal",
            widths=0.62,
            **_BOX,
        )
        names.append(row.variant if epochs is None else f"{row.variant}, Pers.{epochs}")
    axes.set_yticks(range(len(rows)), names)
    axes.invert_yaxis()
    axes.grid(False, axis="y")
    axes.set_xlabel(f"{metric_name(metric)} of each {population} user")
    return figure


def sorted_users(
    rows: list[Row], baseline: Row | None, population: str, metric: MetricInfo, palette: Palette
) -> Figure:
    figure = Figure(figsize=(9, 3.4), layout="constrained")
    panels, scale = figure.subplots(1, 1 + bool(baseline), squeeze=False)[0], metric_scale(metric)
    for row, look in zip(rows, palette.of_rows(rows), strict=True):
        scores = sorted(measures.by_user(row, population).values())
        _sorted_curve(panels[0], scores, scale, label=row.variant, **look.line)
        if baseline and row is not baseline:
            gaps = sorted(measures.differences(row, baseline, population))
            _sorted_curve(panels[1], gaps, scale, **look.line)
    _label(panels[0], "Each user's score", metric_name(metric), "Users, sorted for each method")
    if baseline:
        panels[1].axhline(0, color="black", linewidth=0.8)
        title = f"Each user's difference from {baseline.variant}"
        _label(panels[1], title, "Difference", "Users, sorted for each method")
    return _with_legend(figure, [row.variant for row in rows])


def across_sweep(
    rows: list[Row], key: str, population: str, metric: MetricInfo, palette: Palette
) -> Figure:
    """Each method has one row for each value of `key`, or one for all."""
    values = swept_values(rows, key)
    boxed = list(dict.fromkeys(row.method for row in rows if key in row.swept))
    methods, scale = list(dict.fromkeys(row.method for row in rows)), metric_scale(metric)
    figure = Figure(figsize=(9, 3.6), layout="constrained")
    means, spreads = figure.subplots(1, 2, width_ratios=(2, 3))
    for method in methods:
        own, look = [row for row in rows if row.method == method], palette.of_method(method)
        scores = [np.array(list(measures.by_user(row, population).values())) * scale for row in own]
        if key not in own[0].swept:
            means.axhline(scores[0].mean(), label=method, **look.line)
            continue
        places = np.array([values.index(row.swept[key]) for row in own])
        means.plot(places, [each.mean() for each in scores], label=method, **look.points)
        spreads.boxplot(
            scores,
            positions=places + 0.8 * ((boxed.index(method) + 0.5) / len(boxed) - 0.5),
            widths=0.65 / len(boxed),
            patch_artist=True,
            boxprops=look.area | {"linewidth": 0.5},
            **_BOX,
        )
    for axes, title in ((means, "The mean over users"), (spreads, "Their distribution")):
        _label(axes, title, metric_name(metric), key)
        axes.set_xticks(range(len(values)), list(map(sweep_text, values)), fontsize=8)
    return _with_legend(figure, methods)


def large_gains(
    pairs: list[tuple[Row, Row]], key: str, population: str, palette: Palette
) -> Figure:
    values = swept_values([row for row, _ in pairs], key)
    methods = list(dict.fromkeys(row.method for row, _ in pairs))
    figure = Figure(figsize=(9, 3), layout="constrained")
    axes, width = figure.subplots(), 0.8 / len(methods)
    for position, method in enumerate(methods):
        own = [pair for pair in pairs if pair[0].method == method]
        places = [values.index(row.swept[key]) + (position + 0.5) * width - 0.4 for row, _ in own]
        shares = [
            100 * measures.large_gains(measures.differences(*pair, population)) for pair in own
        ]
        axes.bar(places, shares, width, label=method, **palette.of_method(method).area)
    title = f"Users who gain over {100 * measures.LARGE_GAIN:.0f} points on {pairs[0][1].method}"
    _label(axes, title, "Users (%)", key)
    axes.set_xticks(range(len(values)), list(map(sweep_text, values)))
    return _with_legend(figure, methods)


def swept_values(rows: list[Row], key: str) -> list[Any]:
    found = [row.swept[key] for row in rows if key in row.swept]
    return [value for at, value in enumerate(found) if value not in found[:at]]


def _sorted_curve(axes: Axes, values: list[float], scale: int, **look: Any) -> None:
    axes.plot(np.arange(len(values)) + 1, np.array(values) * scale, **look)


def _with_legend(figure: Figure, labels: list[str]) -> Figure:
    """The figure grows by the legend's height, so that its plots keep theirs."""
    widest = max(map(len, labels)) + 9  # with its sample of the line
    lines = math.ceil(len(labels) / max(LEGEND_CHARACTERS // widest, 1))
    figure.set_figheight(figure.get_figheight() + 0.22 * lines)
    columns = math.ceil(len(labels) / lines)
    figure.legend(loc="outside lower center", ncols=columns, frameon=False)
    return figure


def _by_round(
    row: Row, value_of: Callable[[RoundRecord], float | None]
) -> tuple[np.ndarray, np.ndarray]:
    """The mean over seeds."""
    values = defaultdict(list)
    for trial in row.trials:
        for line in trial.rounds or trial.history:
            if (value := value_of(line)) is not None:
                values[line.round].append(value)
    rounds = sorted(values)
    return np.array(rounds), np.array([fmean(values[at]) for at in rounds])


def _thinned(values: np.ndarray) -> list[float]:
    """Means of neighbouring rounds, because one cohort's loss is mostly noise."""
    parts = np.array_split(values, min(len(values), LOSS_POINTS)) if len(values) else []
    return [part.mean() for part in parts]


def _label(axes: Axes, title: str, quantity: str, across: str = "Round") -> None:
    axes.set(xlabel=across, ylabel=quantity)
    axes.set_title(title, loc="left", fontsize=10)
    axes.xaxis.set_major_locator(MaxNLocator("auto", steps=[1, 2, 5, 10], integer=True))
