"""The results as Markdown, from a row for each table, seed and contender."""

from collections.abc import Iterator
from statistics import geometric_mean

import pandas as pd

from comparison.catalog import EXTRA, FURTHER, MAIN, TABLES
from comparison.ours import STEPS
from comparison.rivals import RIVALS

FIT = "fit"
SETS = {"Tables": MAIN, "Further tables": FURTHER, "With a setting": EXTRA}


def comparison(results: pd.DataFrame) -> Iterator[str]:
    for title, tables in SETS.items():
        if len(own := results[results["table"].isin(tables)]):
            yield f"## {title}"
            yield from _losses(own)
    plain = results[~results["table"].isin(EXTRA)]
    if "intervals" in plain and (rows := plain["intervals"].sum()):
        share = plain["covered"].sum() / rows
        yield f"Without settings, the 90% intervals cover {share:.1%} of {rows:,.0f} test rows."
    asked = [
        results[results["table"] == name].assign(measure=measure, value=lambda r, m=measure: r[m])
        for name in results["table"].unique()
        for measure in TABLES[name].measures
    ]
    if asked:
        yield "## Other measures"
        yield _table(_means(pd.concat(asked), ["table", "measure"], "value"))


def each_split(results: pd.DataFrame) -> Iterator[str]:
    yield "## Each split"
    yield _table(_means(results, ["table", "seed"], "loss"))


def newcomers(results: pd.DataFrame) -> Iterator[str]:
    """Losses differ in their units, so the last row sets each beside the shared model's."""
    means = results.groupby("table", sort=False)[list(STEPS)].mean()
    shares = means.drop(index=list(EXTRA), errors="ignore").div(means[0], axis=0).dropna()
    if len(shares):
        means.loc["As a share of 0 rows, geometric mean"] = shares.apply(geometric_mean)
    falls = (means.diff(axis=1).iloc[:, 1:] < 0).all(axis=1).map({True: "yes", False: "no"})
    yield "## New users"
    means.columns = [f"{count} row{'s' * (count != 1)}" for count in STEPS]
    yield _table(means.assign(**{"falls at each step": falls}))


def _losses(results: pd.DataFrame) -> Iterator[str]:
    means, ours = _means(results, ["table"], "loss"), results[results["contender"] == FIT]
    rivals = means.drop(columns=FIT, errors="ignore")
    if FIT in means and rivals.shape[1]:
        means["fit / best rival"] = means[FIT] / rivals.min(axis=1)
    if FIT in means:
        means["fit's seconds"] = ours.groupby("table")["seconds"].mean().map("{:.1f}".format)
    if "intervals" in ours:
        sums = ours.dropna(subset="intervals").groupby("table")[["covered", "intervals"]].sum()
        means["covered"] = (sums["covered"] / sums["intervals"]).map("{:.1%}".format)
    yield _table(means)
    if (ratios := means.get("fit / best rival")) is not None:
        yield (
            f"The ratio's geometric mean is {geometric_mean(ratios):.3f}. "
            f"The highest is {ratios.max():.3f}, on {ratios.idxmax()}."
        )


def _means(results: pd.DataFrame, by: list[str], value: str) -> pd.DataFrame:
    means = results.pivot_table(value, by, "contender", sort=False)
    return means[[name for name in (*RIVALS, FIT) if name in means]].copy()


def _table(frame: pd.DataFrame) -> str:
    def cell(value: object) -> str:
        if isinstance(value, float):
            return "" if pd.isna(value) else f"{value:#.4g}".rstrip(".")
        return str(value)

    frame = frame.reset_index()
    rows = [frame.columns, ["---"] * frame.shape[1], *frame.itertuples(index=False)]
    return "\n".join(f"| {' | '.join(map(cell, row))} |" for row in rows)
