"""What a fit's page holds below the answer, in order."""

from collections.abc import Iterator

from fedpersonal.report.costs import sharing_table
from fedpersonal.report.fit import figures, mistakes, tables
from fedpersonal.report.fit.results import FitResults
from fedpersonal.report.fit.sites import site_tables
from fedpersonal.report.layout import Plot
from fedpersonal.report.results import Results
from fedpersonal.report.table import Table


def fit_parts(results: Results) -> Iterator[Table | Plot]:
    fit = FitResults(results)
    if sums := fit.diagnostics:
        yield from tables.score_tables(fit, sums)
    if fit.sites:
        yield from site_tables(fit)
    else:
        yield tables.floor_table(fit)
        floors = [floor for floor in fit.floors()[:1] if len(floor.gaps) > 1]
        yield from (figures.users_plot(fit, floor) for floor in floors)
    if sums:
        yield figures.calibration_plot(fit, sums)
        if not fit.book.target:
            yield mistakes.confusion_table(fit, sums)
        yield mistakes.importance_table(fit, sums)
    if not fit.sites:
        yield from (tables.method_table(fit), tables.user_table(fit))
    yield sharing_table(results)
