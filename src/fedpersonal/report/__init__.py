"""report.html, which needs no other file and no network, and its tables and figures as files."""

import base64
import io
import warnings
from pathlib import Path

import jinja2
import matplotlib

from fedpersonal import records
from fedpersonal.report.figures import STYLE
from fedpersonal.report.layout import FILE_NAME, Plot, plots
from fedpersonal.report.page import PAGE
from fedpersonal.report.problems import problems
from fedpersonal.report.results import Results
from fedpersonal.report.selection import verdict
from fedpersonal.report.tables import all_tables
from fedpersonal.storage import replace_file


def write_report(results: Results, target: float | None = None) -> Path:
    folder, tables = results.folder, all_tables(results, results.populations, target)
    for table in tables:
        for ending, text in {
            "md": table.markdown(),
            "csv": table.csv(),
            "tex": table.latex(),
        }.items():
            replace_file(folder / records.TABLES / f"{table.name}.{ending}", text)
    # A report of the unfinished run may have grouped its figures otherwise.
    for path in (folder / records.FIGURES).glob("*.pdf"):
        if FILE_NAME.fullmatch(path.name):
            path.unlink()
    with matplotlib.rc_context(STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        shown = [(each.title, _drawn(each, folder), each.caption) for each in plots(results)]
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined)
    page = environment.from_string(PAGE).render(
        name=folder.name,
        manifest=results.manifest,
        verdict=verdict(results),
        problems=problems(results),
        tables=tables,
        figures=shown,
        data=_text(folder / records.UNDERSTOOD),
        settings=_text(folder / records.CONFIG),
    )
    replace_file(folder / records.REPORT, page)
    return folder / records.REPORT


def _drawn(plot: Plot, folder: Path) -> str:
    """Writes the PDF, and returns the SVG as an address."""
    pdf, svg = io.BytesIO(), io.BytesIO()
    plot.figure.savefig(pdf, format="pdf", dpi=200, metadata={"CreationDate": None})
    plot.figure.set_layout_engine("none")  # it is laid out, which takes most of the time
    plot.figure.savefig(svg, format="svg", dpi=200, metadata={"Date": None, "Creator": None})
    replace_file(folder / records.FIGURES / f"{plot.name}.pdf", pdf.getvalue())
    return "data:image/svg+xml;base64," + base64.b64encode(svg.getvalue()).decode()


def _text(path: Path) -> str:
    return path.read_text("utf-8", "replace") if path.exists() else ""
