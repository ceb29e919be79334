"""A fit's figures. They are narrow enough for a phone, and have fixed margins to be drawn once."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator

from fedpersonal.report.diagnostics import QUANTITY_STEP, Diagnostics
from fedpersonal.report.fit.results import FitResults, Floor
from fedpersonal.report.layout import Plot
from fedpersonal.report.palette import COLOURS
from fedpersonal.report.table import metric_name, metric_scale

BLUE, ORANGE = COLOURS[0], COLOURS[3]
MAX_GROUPS, MIN_GROUP_ROWS = 10, 20
# More points than this are drawn as pixels. Scores are spread out if they differ by this factor.
MAX_SHAPES, WIDE_RANGE = 500, 50


def users_plot(fit: FitResults, floor: Floor) -> Plot:
    metric, axes = fit.metric, _axes()
    kept, theirs = np.array(list(floor.scores.values())).T * metric_scale(metric)
    helped = kept > theirs + 1e-9 if metric.higher_is_better else kept < theirs - 1e-9
    for own, colour, marker, words in (
        (helped, BLUE, "o", "helped"),
        (~helped, ORANGE, "X", "not helped"),
    ):
        label, pixels = f"A user who was {words} ({own.sum():,})", len(kept) > MAX_SHAPES
        axes.plot(
            theirs[own],
            kept[own],
            marker,
            color=colour,
            markersize=3 if pixels else 6,
            markeredgewidth=0,
            alpha=0.6,
            label=label,
            rasterized=pixels,
        )
    both = np.concatenate([kept, theirs])
    if spread := not metric.percent and 0 < WIDE_RANGE * both.min() < both.max():
        axes.set(xscale="log", yscale="log")
        for axis in axes.xaxis, axes.yaxis:
            axis.set_major_formatter("{x:g}")
            axis.set_minor_locator(NullLocator())
    name = metric_name(metric)
    figure = _finished(axes, both, "No difference", f"{name}, {floor.name}", f"{name}, kept model")
    caption = (
        f"Each user's test score with its kept model, against that with {floor.name}. Users "
        f"{'above' if metric.higher_is_better else 'below'} the line were helped."
    )
    caption += " Each step of an axis multiplies the score." * bool(spread)
    return Plot("helped", "Whom it helped", figure, caption)


def calibration_plot(fit: FitResults, sums: Diagnostics) -> Plot:
    groups = sums.calibration(min(max(sums.rows // MIN_GROUP_ROWS, 2), MAX_GROUPS))
    rows, predicted, observed = np.array(groups).T
    predicted, observed, axes = predicted / rows, observed / rows, _axes()
    group = f"about {sums.rows / len(groups):,.0f} test {fit.rows_noun}"
    if target := fit.book.target:
        cells = [(said, true, n) for true, own in sums.pairs.items() for said, n in own.items()]
        said, true, counts = np.array(cells).T
        said, true, predicted, observed = (
            each * target.scale + target.center
            for each in (said * QUANTITY_STEP, true * QUANTITY_STEP, predicted, observed)
        )
        sizes, pixels = 8 + 50 * (counts - 1) / counts.max(), len(cells) > MAX_SHAPES
        label = "Test rows; a larger dot is more of them"
        axes.scatter(said, true, sizes, BLUE, alpha=0.4, lw=0, label=label, rasterized=pixels)
        axes.plot(predicted, observed, "o-", color=ORANGE, ms=4, label=f"The mean of {group}")
        name = (fit.label or "value") + f" ({fit.book.target_unit})" * bool(fit.book.target_unit)
        figure = _finished(
            axes, np.append(said, true), "Perfect", f"Predicted {name}", f"True {name}"
        )
        caption = (
            "The closer the dots are to the line, the better. Where the means lie above it, the "
            "models predict too little. Dots are rounded to "
            f"{fit.in_unit(QUANTITY_STEP * target.scale)}."
        )
        return Plot("calibration", "Predicted against true", figure, caption)
    low, high = _wilson(observed, rows)
    axes.errorbar(
        100 * predicted,
        100 * observed,
        100 * np.array([observed - low, high - observed]).clip(0),
        fmt="o-",
        color=BLUE,
        ms=4,
        elinewidth=0.8,
        label=f"A group of {group}, with its 95% range",
    )
    if len(fit.book.labels) == 2:
        of, came = (f"{words} “{fit.class_name(1)[:20]}” (%)" for words in ("of", "it was"))
    else:
        of, came = "of the likeliest answer (%)", "that answer was right (%)"
    ends = 100 * np.concatenate([predicted, low, high])
    figure = _finished(axes, ends, "Perfect", f"Predicted probability {of}", f"How often {came}")
    caption = (
        "Of all the times that the kept models say 70%, about 70% should come true. That is called "
        "calibration. Points below the line promise too much, and points above it too little."
    )
    return Plot("calibration", "Can the probabilities be trusted?", figure, caption)


def _wilson(shares: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The 95% interval of a share, which holds near 0 and 1 too."""
    extra = 1.96**2 / rows
    middle, half = shares + extra / 2, np.sqrt(extra * shares * (1 - shares) + extra**2 / 4)
    return (middle - half) / (1 + extra), (middle + half) / (1 + extra)


def _axes() -> Axes:
    return Figure(figsize=(5, 4.6)).add_axes((0.17, 0.11, 0.79, 0.71))


def _finished(axes: Axes, values: np.ndarray, diagonal: str, across: str, up: str) -> Figure:
    ends = [values.min(), values.max()]
    axes.plot(ends, ends, "--", color="#555555", linewidth=1, label=diagonal, zorder=1)
    axes.set(xlabel=across, ylabel=up)
    figure = axes.figure
    assert isinstance(figure, Figure)
    figure.legend(loc="upper left", frameon=False)
    return figure
