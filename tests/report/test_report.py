"""The report's statistics and files."""

from collections import defaultdict
from statistics import fmean
from types import SimpleNamespace

import pytest
from helpers import history, plays, run, user_rows
from matplotlib.colors import to_hex
from scipy.stats import sem, t

from fedpersonal.metrics import metrics_for
from fedpersonal.records import FIGURE_FILE
from fedpersonal.report import measures, write_report
from fedpersonal.report.costs import target_table, training_table
from fedpersonal.report.layout import plots
from fedpersonal.report.palette import Palette
from fedpersonal.report.results import read_results
from fedpersonal.report.table import Table
from fedpersonal.report.tables import all_tables
from fedpersonal.report.tensorboard import write_events
from fedpersonal.schema import Task
from fedpersonal.storage import read_table


@pytest.fixture(scope="module")
def swept(tmp_path_factory):
    keys = "methods=[fedavg-ft, afml, local]", "seeds=[0, 1, 2]", "sweep.dataset.zeta=[0, 1]"
    folder = tmp_path_factory.mktemp("swept")
    return run(folder, *keys, "evaluation.populations=[unseen]", report=True)


def finals(folder, method, epochs):
    found = defaultdict(dict)
    for row in user_rows(folder):
        if (row["method"], row["epochs"], row["dataset.zeta"]) == (method, epochs, "1"):
            found[row["seed"]][row["user"]] = 100 * float(row["value"])
    return list(found.values())


def line(folder, table):
    rows = read_table(folder / f"tables/{table}.csv")
    return next(row for row in rows if row["Method"] == "afml (zeta 1)")


def test_the_tables_follow_from_users_csv(swept):
    ours, alone = finals(swept, "afml", "2"), finals(swept, "local", "8")
    for column, of in (("Pers.2", fmean), ("Worst 10%", min)):
        values = [of(seed.values()) for seed in ours]
        expected = f"{fmean(values):.1f} ± {t.ppf(0.975, 2) * sem(values):.1f}"
        assert line(swept, "scores-unseen")[column] == expected
    gaps = [a[user] - b[user] for a, b in zip(ours, alone, strict=True) for user in a]
    against = line(swept, "against-1-unseen")
    assert against["Difference"] == f"{fmean(gaps):+.1f}"
    assert against["Worse off"].startswith(f"{sum(gap < -1e-6 for gap in gaps)} of 15")
    means = [fmean(a.values()) - fmean(b.values()) for a, b in zip(ours, alone, strict=True)]
    assert against["Over seeds"] == f"{fmean(means):+.1f} ± {t.ppf(0.975, 2) * sem(means):.1f}"


def test_every_table_marks_a_row_that_lacks_a_seed(swept):
    results = read_results(swept)
    next(row for row in results.rows if row.name == "afml (zeta 1)").trials.pop(0)
    for table in all_tables(results, ["unseen"]):
        marked = [row[0] for row in table.rows if "seeds" in row[0]]
        assert marked == ["afml (zeta 1), 2 of 3 seeds"]


def test_a_method_costs_as_much_after_another_as_with_that_start(tmp_path):
    start = "{name: fedavg-ft, local_rate: 0.03}"
    methods = f"{start}, {{name: knn-per, after: fedavg-ft}}, "
    methods += f"{{name: knn-per, label: with start, start: {start}}}"
    folder = run(tmp_path, f"methods=[{methods}]", "evaluation.populations=[]")
    first, after, with_start = training_table(read_results(folder)).rows
    assert first[-1] == after[-1] == with_start[-1] != ""


def test_the_same_people_count_once_however_many_seeds(tmp_path, data_folder):
    (data_folder / "shakespeare").mkdir(parents=True)
    (data_folder / "shakespeare/pg100.txt").write_text(plays())
    users = "training_users: 3, validation_users: 0, unseen_users: 1"
    dataset = f"dataset={{name: shakespeare, {users}, window: 4, stride: 2}}"
    keys = dataset, "methods=[{name: local, epochs: 1}]", "seeds=[0, 1]", "users_per_round=2"
    (row,) = read_results(run(tmp_path / "run", *keys)).rows
    first, second = (trial.final_scores("seen") for trial in row.trials)
    found = {user: score for (_, user), score in measures.by_user(row, "seen").items()}
    assert found.keys() == first.keys() | second.keys()
    assert (both := first.keys() & second.keys())
    assert all(found[user] == fmean([first[user], second[user]]) for user in both)


def test_every_table_and_figure_is_a_file_too(swept):
    names = "scores-unseen", "against-1-unseen", "training", "target"
    expected = {f"{name}.{ending}" for name in names for ending in ("md", "csv", "tex")}
    assert {path.name for path in (swept / "tables").iterdir()} == expected
    figures = list((swept / "figures").iterdir())
    assert {"sweep-unseen", "gains-unseen", "sorted-unseen-2"} < {path.stem for path in figures}
    assert all(FIGURE_FILE.fullmatch(path.name) for path in figures)
    assert all(path.read_bytes().startswith(b"%PDF") for path in figures)
    assert (swept / "report.html").read_text().count("<img ") == len(figures)


@pytest.fixture(scope="module")
def in_step(tmp_path_factory):
    rates = [f"sweep.methods.{name}.inner_rate=[0.01, 0.1]" for name in ("afml", "fedmaml")]
    keys = "methods=[local, afml, fedmaml]", "evaluation.populations=[unseen]", *rates
    return read_results(run(tmp_path_factory.mktemp("in-step"), *keys))


def legends(results):
    return {
        each.name: dict(zip(legend.get_texts(), legend.legend_handles, strict=True))
        for each in plots(results)
        for legend in each.figure.legends
    }


def test_methods_swept_in_step_are_drawn_together_at_each_value(in_step):
    labels = [text.get_text() for text in legends(in_step)["sorted-unseen-2"]]
    assert labels == ["local", "afml (inner_rate 0.1)", "fedmaml (inner_rate 0.1)"]


def test_a_method_has_one_colour_in_all_figures(in_step):
    colours = defaultdict(set)
    for legend in legends(in_step).values():
        for text, mark in legend.items():
            colour = mark.get_color() if hasattr(mark, "get_color") else mark.get_facecolor()
            colours[text.get_text().split()[0]].add(to_hex(colour))
    assert [len(each) for each in colours.values()] == [1, 1, 1]
    assert len(set.union(*colours.values())) == 3


def test_lone_points_tell_more_methods_apart_than_there_are_colours():
    rows = [SimpleNamespace(method=f"method-{number}") for number in range(20)]
    styles = [look.points for look in Palette(rows).of_rows(rows)]
    assert len({(style["color"], style["marker"]) for style in styles}) == 20


def test_a_new_report_removes_its_outdated_figures_and_no_others(in_step):
    outdated, own = (in_step.folder / "figures" / name for name in ("curves.pdf", "curves-b.pdf"))
    own.parent.mkdir(exist_ok=True)
    outdated.touch()
    own.touch()
    write_report(in_step)
    assert (outdated.exists(), own.exists()) == (False, True)


def test_costs_are_counted_until_the_target(swept):
    results = read_results(swept)
    assert {row[2] for row in target_table(results, 0).rows} == {"2"}
    assert {row[2] for row in target_table(results, 1).rows} == {"never"}
    assert "never" not in {row[2] for row in target_table(results, None).rows}


def test_a_lower_error_is_better():
    both = [*metrics_for(Task.REGRESSION, None), *metrics_for(Task.CLASSIFICATION, None)]
    assert [measures.worst(range(20), metric) for metric in both] == [18.5, 0.5]
    assert [measures.worse_off([1, 2, 0, -1], metric) for metric in both] == [2, 1]


def test_text_stays_text_in_markdown_and_latex():
    table = Table("t", "T", ["a", "b"], [["x|<b>_\\input{y} 5%", "1 ± 2"]], "")
    assert r"| x\|\<b\>\_\\input{y} 5% | 1 ± 2 |" in table.markdown()
    assert r"\_\textbackslash{}input\{y\} 5\% & 1 $\pm$ 2 \\" in table.latex()


def test_tensorboard_reads_the_history(swept):
    reading = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    first = min(write_events(read_results(swept)).iterdir())
    points = reading.EventAccumulator(str(first)).Reload().Scalars("train_loss")
    losses = [each["train_loss"] for each in history(swept)[:4]]
    assert [point.value for point in points] == pytest.approx(losses)
