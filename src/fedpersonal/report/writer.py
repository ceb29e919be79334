"""Writing a report's page, tables and figures."""

import base64
import io
import warnings
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import jinja2
import matplotlib

from fedpersonal import records
from fedpersonal.report.figures import STYLE
from fedpersonal.report.fit.answer import answer
from fedpersonal.report.fit.page import fit_parts
from fedpersonal.report.fit.results import is_fit, is_hosted
from fedpersonal.report.layout import Plot, plots
from fedpersonal.report.page import PAGE
from fedpersonal.report.privacy import privacy_notes
from fedpersonal.report.problems import problems
from fedpersonal.report.results import Results
from fedpersonal.report.table import Table
from fedpersonal.report.tables import all_tables
from fedpersonal.storage import replace_file
from fedpersonal.terminal_text import with_quotes


class Image(NamedTuple):
    title: str
    address: str
    caption: str


def write_files(results: Results, target: float | None, pdfs: bool) -> Path:
    folder, fit = results.folder, is_fit(results)
    # A report of the unfinished run may have grouped its figures otherwise.
    for path in (folder / records.FIGURES).glob("*.pdf"):
        if records.FIGURE_FILE.fullmatch(path.name):
            path.unlink()
    with matplotlib.rc_context(STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        if fit:  # the browser has letters for users' names of any script, and Matplotlib has not
            matplotlib.rcParams["svg.fonttype"] = "none"
        tables = [] if fit else all_tables(results, results.populations, target)
        shown = [
            _drawn(part, folder, pdfs or not fit)
            if isinstance(part, Plot)
            else _saved(part, folder)
            for part in chain(tables, fit_parts(results) if fit else plots(results))
            if isinstance(part, Plot) or part.rows
        ]
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined)
    page = environment.from_string(PAGE).render(
        name=folder.name,
        manifest=results.manifest,
        answer=answer(results) if fit else [],
        hosted=is_hosted(results),
        problems=list(map(with_quotes, problems(results))),
        privacy=list(map(with_quotes, privacy_notes(results))),
        parts=shown,
        data=with_quotes(_text(folder / records.UNDERSTOOD)),
        settings=_text(folder / records.CONFIG),
    )
    replace_file(folder / records.REPORT, page)
    return folder / records.REPORT


def _saved(table: Table, folder: Path) -> Table:
    for ending, text in {"md": table.markdown(), "csv": table.csv(), "tex": table.latex()}.items():
        replace_file(folder / records.TABLES / f"{table.name}.{ending}", text)
    return table


def _drawn(plot: Plot, folder: Path, as_pdf: bool) -> Image:
    pdf, svg = io.BytesIO(), io.BytesIO()
    if as_pdf:
        plot.figure.savefig(pdf, format="pdf", dpi=200, metadata={"CreationDate": None})
        replace_file(folder / records.FIGURES / f"{plot.name}.pdf", pdf.getvalue())
        plot.figure.set_layout_engine("none")  # it is laid out, which takes most of the time
    plot.figure.savefig(svg, format="svg", dpi=200, metadata={"Date": None, "Creator": None})
    address = "data:image/svg+xml;base64," + base64.b64encode(svg.getvalue()).decode()
    return Image(plot.title, address, plot.caption)


def _text(path: Path) -> str:
    return path.read_text("utf-8", "replace") if path.exists() else ""
