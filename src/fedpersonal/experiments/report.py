"""report.html: one page that needs no other file and no network."""

import base64
from collections import defaultdict
from pathlib import Path

import jinja2

from fedpersonal.experiments import figures, records
from fedpersonal.experiments.report_page import PAGE
from fedpersonal.experiments.results import Results, Row
from fedpersonal.experiments.tables import all_tables, problems
from fedpersonal.storage import replace_file


def write_report(results: Results) -> Path:
    by_setting: dict[str, list[Row]] = defaultdict(list)
    for row in results.rows:
        by_setting[row.setting].append(row)
    curves = [
        (setting, _data_url(figures.learning_curves(rows, results.metric)))
        for setting, rows in by_setting.items()
        if any(line.round for row in rows for line in row.cells[0].history)
    ]
    distributions = [
        (
            setting,
            population,
            _data_url(figures.user_distribution(rows, population, results.metric)),
        )
        for setting, rows in by_setting.items()
        for population in results.populations
    ]
    settings = results.folder / records.CONFIG
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined)
    page = environment.from_string(PAGE).render(
        name=results.folder.name,
        manifest=results.manifest,
        problems=problems(results),
        tables=all_tables(results, results.populations),
        curves=curves,
        distributions=distributions,
        settings=settings.read_text("utf-8", "replace") if settings.exists() else "",
    )
    replace_file(results.folder / records.REPORT, page)
    return results.folder / records.REPORT


def _data_url(svg: str) -> str:
    return "data:image/svg+xml;base64," + base64.b64encode(svg.encode()).decode()
