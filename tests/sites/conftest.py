import pytest


@pytest.fixture(autouse=True)
def without_plots(monkeypatch, made_up_flops):
    """Drawing takes longer than these fits do, and the report has tests of its own."""
    monkeypatch.setattr("fedpersonal.report.writer.fit_parts", lambda results: [])
