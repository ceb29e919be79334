"""What the report of a fit says and shows."""

import numpy as np
import pandas as pd
import pytest
from fitting.making import floors_fit

import fedpersonal
from fedpersonal.report import write_report
from fedpersonal.report.fit.answer import answer
from fedpersonal.report.fit.mistakes import MAX_MISTAKES
from fedpersonal.report.fit.page import fit_parts
from fedpersonal.report.layout import Plot
from fedpersonal.report.results import read_results
from fedpersonal.storage import read_table

CHANCE = np.random.default_rng(0)
ROWS = pd.DataFrame({"u": np.tile(list("abc"), 60), "day": np.arange(180) // 3})
ROWS["<b>x"] = CHANCE.normal(size=180)


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    rows = ROWS.assign(y=(70 + CHANCE.normal(size=(60, 3)).cumsum(0).ravel()).round(2))
    given, folder = rows.assign(y=rows.y.astype(str) + " kg"), tmp_path_factory.mktemp("weights")
    floors_fit(given, folder, "dataset.lags=2", user="u", label="y", time="day")
    return rows.assign(said=fedpersonal.predict(folder, given).prediction), read_results(folder)


def test_the_answer_gives_the_errors_that_predict_and_the_last_value_have(weights):
    rows, results = weights
    test, (first, second, *_) = rows.day >= 48, answer(results)
    assert f"miss “y” by {(rows.said - rows.y)[test].abs().mean():#.3g} kg on average" in first
    assert f"last value misses by {rows.y.diff(3)[test].abs().mean():#.3g} kg" in first
    frozen = rows.y - rows.u.map(rows[rows.day == 47].set_index("u").y)
    assert "history frozen" in second and f"against {frozen[test].abs().mean():#.3g} kg" in second


def test_figures_have_legends_and_labels_and_become_files_on_request(weights):
    results = weights[1]
    figures = [part.figure for part in fit_parts(results) if isinstance(part, Plot)]
    assert len(figures) == 2
    assert all(f.legends and f.axes[0].get_xlabel() and f.axes[0].get_ylabel() for f in figures)
    page = write_report(results).read_text()
    assert "`" not in page and "<b>" not in page and "<th>&lt;b&gt;x</th>" in page
    assert not list(results.folder.glob("figures/*"))
    write_report(results, pdfs=True)
    assert len(list(results.folder.glob("figures/*.pdf"))) == 2


def test_of_many_classes_only_the_commonest_mistakes_are_listed(tmp_path):
    rows = ROWS.assign(y=[f"class {number}" for number in CHANCE.integers(25, size=180)])
    write_report(read_results(floors_fit(rows, tmp_path, user="u", label="y")))
    test = [row["split"] == "test" for row in read_table(tmp_path / "splits.csv")]
    rows = rows.assign(said=fedpersonal.predict(tmp_path, rows).prediction)[test]
    mistakes = rows[rows.y != rows.said].value_counts(["y", "said"])
    shown = list(read_table(tmp_path / "tables/confusions.csv"))
    assert [int(row["Times"]) for row in shown] == mistakes.tolist()[:MAX_MISTAKES]
    assert all(mistakes[r["True answer"], r["The models said"]] == int(r["Times"]) for r in shown)
