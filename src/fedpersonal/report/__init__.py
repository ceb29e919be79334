"""report.html, which needs no other file and no network, and its tables and figures as files."""

from pathlib import Path

from fedpersonal.report.results import Results


def write_report(results: Results, target: float | None = None, pdfs: bool = False) -> Path:
    """A fit, which must be quick, gets its figures as PDF files too only with `pdfs`."""
    # Here, because Matplotlib is slow to import and `predict` has no use for it.
    from fedpersonal.report.writer import write_files

    return write_files(results, target, pdfs)
