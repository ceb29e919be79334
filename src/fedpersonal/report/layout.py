"""Which figures a run gets."""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from matplotlib.figure import Figure

from fedpersonal.config.keys import last_part, method_label
from fedpersonal.records import sweep_text
from fedpersonal.report import figures, measures
from fedpersonal.report.palette import Palette
from fedpersonal.report.results import Results, Row

BOXES = "Boxes show the median and quartiles, and whiskers the 10th and 90th percentiles."
CURVES = (
    "Means over seeds. A level line is a method without rounds. Each method minimizes a "
    "loss of its own, so compare the losses' trends, not their heights."
)


class Plot(NamedTuple):
    """`name` is that of its file."""

    name: str
    title: str
    figure: Figure
    caption: str


def plots(results: Results) -> Iterator[Plot]:
    palette = Palette(results.rows)
    for population in results.populations:
        rows = [row for row in results.rows if measures.by_user(row, population)]
        yield from _across_sweeps(results, rows, population, palette)
    for number, (setting, everyone) in enumerate(_groups(results), 1):
        suffix, where = f"-{number}" * bool(setting), f", {setting}" * bool(setting)
        for population in results.populations:
            rows = [row for row in everyone if measures.by_user(row, population)]
            if not rows:
                continue
            who, metric = f"{population.capitalize()} users{where}", results.metric
            figure = figures.user_distribution(rows, population, metric, palette)
            caption = f"A dot for each user and seed. {BOXES}"
            yield Plot(f"users-{population}{suffix}", who, figure, caption)
            baseline = next(
                (row for row in rows if row.method in results.manifest.baselines[:1]), None
            )
            figure = figures.sorted_users(rows, baseline, population, metric, palette)
            caption = f"Each user's last score.{measures.seeds_note(results)}"
            yield Plot(f"sorted-{population}{suffix}", f"{who}, in order", figure, caption)
        trained = [row for row in everyone if row.trials[0].history]
        if any(line.round for row in trained for line in row.trials[0].history):
            figure = figures.learning_curves(trained, results.metric, palette)
            yield Plot(f"curves{suffix}", f"Learning curves{where}", figure, CURVES)


def _groups(results: Results) -> Iterator[tuple[str, list[Row]]]:
    """The rows to draw together: a setting's, or those of one value of a budget or the like."""
    for setting, rows in results.by_setting.items():
        if (key := _key_in_step(rows)) is None:
            yield setting, rows
            continue
        for value in figures.swept_values(rows, key):
            name = ", ".join(filter(None, [setting, f"{key} {sweep_text(value)}"]))
            yield name, [row for row in rows if row.swept.get(key, value) == value]


def _key_in_step(rows: list[Row]) -> str | None:
    """The one key of their own that several methods sweep, if all over the same values."""
    keys = {last_part(key) for row in rows for key in row.point if method_label(key)}
    if len(keys) != 1:
        return None
    (key,) = keys
    counts = Counter(row.method for row in rows if key in row.swept)
    in_step = len(counts) > 1 and set(counts.values()) == {len(figures.swept_values(rows, key))}
    return key if in_step else None


def _across_sweeps(
    results: Results, rows: list[Row], population: str, palette: Palette
) -> Iterator[Plot]:
    """Only where no method has more than one swept key."""
    keys = {key for row in rows for key in row.swept}
    points = Counter((row.method, sweep_text(row.swept)) for row in rows)
    if len(keys) != 1 or max(points.values()) > 1:
        return
    (key,), who = keys, f"{population.capitalize()} users"
    figure = figures.across_sweep(rows, key, population, results.metric, palette)
    caption = f"A level line is a method without this setting. {BOXES}"
    yield Plot(f"sweep-{population}", f"{who}, by {key}", figure, caption)
    for label in results.manifest.baselines[:1] if results.metric.percent else ():
        pairs = [
            (row, baseline)
            for row, baseline in measures.comparisons(results, label)
            if key in row.swept and measures.differences(row, baseline, population)
        ]
        if pairs:
            figure = figures.large_gains(pairs, key, population, palette)
            yield Plot(f"gains-{population}", f"{who} who gain much, by {key}", figure, "")
