"""What a fit's page holds below the answer, in order."""

from collections.abc import Iterator

from fedpersonal.report.costs import sharing_table
from fedpersonal.report.fit import figures, mistakes, tables
from fedpersonal.report.fit.results import FitResults
from fedpersonal.report.layout import Plot
from fedpersonal.report.results import Results
from fedpersonal.report.table import Table


def fit_parts(results: Results) -> Iterator[Table | Plot]:
    fit = FitResults(results)
    if sums := fit.diagnostics:
        yield from tables.score_tables(fit, sums)
    yield tables.floor_table(fit)
    for floor in fit.floors()[:1]:
        yield figures.users_plot(fit, floor)
    if sums:
        yield figures.calibration_plot(fit, sums)
        if not fit.book.target:
            yield mistakes.confusion_table(fit, sums)
        yield mistakes.importance_table(fit, sums)
    yield from (tables.method_table(fit), tables.user_table(fit), sharing_table(results))
