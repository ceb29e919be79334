"""The organizer's report of a fit among sites, in which a site stands for all of its users."""

from collections.abc import Iterable, Iterator

from fedpersonal.records import SELECTED
from fedpersonal.report import measures
from fedpersonal.report.diagnostics import Mean
from fedpersonal.report.fit.results import FLOORS, FitResults
from fedpersonal.report.fit.tables import tried
from fedpersonal.report.results import Results
from fedpersonal.report.sites import SiteRecord, Totals
from fedpersonal.report.table import Table, as_score, metric_name
from fedpersonal.schema import MetricInfo


def totals_of(results: Results) -> Totals:
    """Of a site's own fit."""
    scores = {
        row.method: {
            metric.name: Mean(sum(own.values()), len(own))
            for metric in results.metrics
            if (own := row.trials[0].final_scores("seen", metric.name))
        }
        for row in results.rows
    }
    worse_off = {
        floor.label: Mean(measures.worse_off(floor.gaps, results.metric), len(floor.gaps))
        for floor in FitResults(results).floors()
    }
    return Totals(scores=scores, worse_off=worse_off)


def mean_score(sites: Iterable[SiteRecord], method: str, metric: MetricInfo) -> Mean:
    found = (site.totals.scores.get(method, {}) for site in sites if site.totals)
    return _added(own[metric.name] for own in found if metric.name in own)


def worse_off(sites: Iterable[SiteRecord], floor: str) -> Mean:
    found = (site.totals.worse_off for site in sites if site.totals)
    return _added(own[floor] for own in found if floor in own)


def _added(means: Iterable[Mean]) -> Mean:
    return Mean(*map(sum, zip(Mean(0, 0), *means, strict=True)))


def site_tables(fit: FitResults) -> Iterator[Table]:
    results, metric, everyone = fit.results, fit.metric, list(fit.sites.values())

    def score(sites: list[SiteRecord], method: str, metric: MetricInfo) -> str:
        mean = mean_score(sites, method, metric)
        return as_score(mean.value, metric) if mean.size else ""

    def line(name: str, sites: list[SiteRecord]) -> list[str]:
        worse = (worse_off(sites, floor) for floor in FLOORS)
        return [
            name,
            f"{sum(site.users for site in sites):,}",
            f"{rows:,}" if (rows := sum(site.rows for site in sites)) else "",
            *(score(sites, method, metric) for method in (SELECTED, *FLOORS)),
            *(f"{own.total:,.0f} of {own.size:,}" if own.size else "" for own in worse),
        ]

    shared = any(site.totals for site in everyone)
    yield Table(
        name="sites",
        title="The sites",
        columns=[
            *("Site", "Users", "Rows", "Kept models", *FLOORS),
            *(f"Worse off than with {floor}" for floor in FLOORS),
        ],
        rows=[*(line(name, [own]) for name, own in fit.sites.items()), line("All", everyone)],
        caption=(
            "Rows are those that were learned from."
            if any(s.rows for s in everyone)
            else "The sites tell no numbers of rows."
        )
        + f" The scores are {metric_name(metric)} on test rows, as means over users, of the sites "
        "that share them." * shared,
    ).without_empty_columns()
    yield Table(
        name="scores-seen",
        title="The methods that were tried",
        columns=["Method", *map(metric_name, results.metrics)],
        rows=[
            [name, *(score(everyone, method, each) for each in results.metrics)]
            for method, name in [
                *((r.method, r.name) for r in results.rows),
                (SELECTED, "The kept models"),
            ]
        ],
        caption=f"{tried(results)} Each user's kept model is a blend of these methods."
        + " Scores are means over users, on test rows." * shared,
    ).without_empty_columns()
