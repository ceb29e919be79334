"""The report's figures, as SVG."""

import io
from collections import defaultdict
from collections.abc import Callable
from statistics import fmean

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from fedpersonal.experiments.records import RoundRecord
from fedpersonal.experiments.results import Row
from fedpersonal.experiments.tables import metric_name, metric_scale

# Okabe and Ito's colours, which colour-blind readers can tell apart.
COLOURS = ["#0072B2", "#E69F00", "#009E73", "#D55E00", "#555555", "#CC79A7", "#56B4E9"]
DASHES = ["-", "--", "-.", ":"]
LOSS_POINTS = 50

in_style = matplotlib.rc_context(
    {
        "axes.spines.top": False,
        "axes.spines.right": False,
        "axes.grid": True,
        "axes.axisbelow": True,
        "grid.color": "#e6e6e6",
        "font.size": 10,
        "text.parse_math": False,
        "svg.hashsalt": "fedpersonal",
    }
)


@in_style
def learning_curves(rows: list[Row], metric: str) -> str:
    figure = Figure(figsize=(9, 3.6 + 0.2 * (len(rows) // 3)), layout="constrained")
    validation, loss = figure.subplots(1, 2)
    for position, row in enumerate(rows):
        look = {"color": _colour(position), "linestyle": DASHES[position // len(COLOURS) % 4]}
        rounds, scores = _by_round(row, lambda line: line.validation)
        scores = scores * metric_scale(metric)
        if rounds.tolist() == [0]:  # no rounds: a level to beat
            validation.axhline(scores[0], label=row.variant, color=look["color"], linestyle="--")
        else:
            validation.plot(rounds, scores, marker="o", markersize=3, label=row.variant, **look)
        loss.plot(*map(_thinned, _by_round(row, lambda line: line.train_loss)), **look)
    _label(validation, "Validation users, after personalizing", metric_name(metric))
    _label(loss, "Sampled users, in training", "Loss")
    columns = 5 if max(len(row.variant) for row in rows) < 16 else 2
    figure.legend(loc="outside lower center", ncols=columns, frameon=False)
    return _svg(figure)


@in_style
def user_distribution(rows: list[Row], population: str, metric: str) -> str:
    figure = Figure(figsize=(9, 0.9 + 0.5 * len(rows)), layout="constrained")
    axes, jitter, names = figure.subplots(), np.random.default_rng(0), []
    for position, row in enumerate(rows):
        epochs = row.cells[0].final_epochs
        by_seed = [list(cell.final_scores(population).values()) for cell in row.cells]
        values = np.concatenate(by_seed) * metric_scale(metric)
        heights = position + jitter.uniform(-0.22, 0.22, len(values))
        axes.scatter(
            values, heights, 12, _colour(position), alpha=0.5, lw=0, rasterized=len(values) > 200
        )
        axes.boxplot(
            values,
            positions=[position],
            orientation="horizontal",
            widths=0.62,
            whis=(10, 90),
            showfliers=False,
            medianprops={"color": "black", "linewidth": 2},
        )
        names.append(row.variant if epochs is None else f"{row.variant}, Pers.{epochs}")
    axes.set_yticks(range(len(rows)), names)
    axes.invert_yaxis()
    axes.grid(False, axis="y")
    axes.set_xlabel(f"{metric_name(metric)} of each {population} user")
    return _svg(figure)


def _colour(position: int) -> str:
    return COLOURS[position % len(COLOURS)]


def _by_round(
    row: Row, value_of: Callable[[RoundRecord], float | None]
) -> tuple[np.ndarray, np.ndarray]:
    """The mean over seeds."""
    values = defaultdict(list)
    for cell in row.cells:
        for line in cell.rounds or cell.history:
            if (value := value_of(line)) is not None:
                values[line.round].append(value)
    rounds = sorted(values)
    return np.array(rounds), np.array([fmean(values[at]) for at in rounds])


def _thinned(values: np.ndarray) -> list[float]:
    """Means of neighbouring rounds, because one cohort's loss is mostly noise."""
    parts = np.array_split(values, min(len(values), LOSS_POINTS)) if len(values) else []
    return [part.mean() for part in parts]


def _label(axes: Axes, title: str, quantity: str) -> None:
    axes.set(xlabel="Round", ylabel=quantity)
    axes.set_title(title, loc="left", fontsize=10)
    axes.xaxis.set_major_locator(MaxNLocator("auto", steps=[1, 2, 5, 10], integer=True))


def _svg(figure: Figure) -> str:
    text = io.StringIO()
    figure.savefig(text, format="svg", dpi=200, metadata={"Date": None, "Creator": None})
    return text.getvalue()
