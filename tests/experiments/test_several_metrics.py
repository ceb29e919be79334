"""`evaluation.metrics`: the first one chooses, and all are reported."""

import shutil
import sys
from statistics import fmean

import pytest
from experiments.running import command, on_data, outside
from helpers import TINY, history, manifest, run, user_rows

from experiments import outside as module
from fedpersonal.config.files import read_experiment
from fedpersonal.errors import BadInputError
from fedpersonal.experiments.tuning import tune
from fedpersonal.report.problems import problems
from fedpersonal.report.results import read_results
from fedpersonal.storage import read_table

UNSTEADY = "methods=[fedavg-ft]", "evaluation.every=1", "methods.fedavg-ft.server_rate=15"


def test_the_first_metric_chooses_the_round(tmp_path):
    chosen = []
    for names, best in (("accuracy, log-loss", max), ("log-loss, accuracy", min)):
        folder = run(
            tmp_path / names,
            *UNSTEADY,
            "evaluation.populations=[]",
            f"evaluation.metrics=[{names}]",
        )
        scores, (trial,) = (
            [line["validation"] for line in history(folder)],
            manifest(folder)["cells"],
        )
        assert trial["chosen_round"] == scores.index(best(scores)) + 1
        assert trial["metric"] == names.partition(",")[0]
        chosen.append(trial["chosen_round"])
    assert chosen[0] != chosen[1]


def test_the_first_metric_chooses_the_settings_also_where_lower_is_better(tmp_path):
    pytest.importorskip("optuna")
    keys = "methods=[{name: local, epochs: 5}]", "evaluation.metrics=[log-loss, accuracy]"
    (tuned,) = read_experiment(tune(read_experiment(None, [*TINY, *keys]), 4, 1, tmp_path)).methods
    trials = sorted(read_table(tmp_path / "trials.csv"), key=lambda row: float(row["validation"]))
    assert trials[0]["settings"] == f"rate {tuned.rate:g}, epochs {tuned.epochs}"
    assert float(trials[-1]["validation"]) > 1  # which no accuracy is


def test_all_are_in_the_files_and_the_report_needs_no_metrics_module(tmp_path, monkeypatch):
    source = shutil.copy(module.__file__, tmp_path / "their_metrics.py")
    monkeypatch.syspath_prepend(tmp_path)
    own = "their_metrics:ERROR_RATE"
    keys = (
        "methods=[fedavg-ft, nearest]",
        f"evaluation.metrics=['{own}', accuracy, Macro F1, top-2]",
    )
    folder = run(tmp_path / "run", *keys, "evaluation.populations=[unseen]")
    source.unlink()
    del sys.modules["their_metrics"]

    result = command("report", folder)
    assert result.exit_code == 0 and "Every metric on unseen users" in result.output
    assert "their_metrics" not in sys.modules
    assert "Error rate" in (folder / "report.html").read_text()
    for line in read_table(folder / "tables/metrics-unseen.csv"):
        method, *shown = line.values()
        rows = [r for r in user_rows(folder) if r["method"] == method and r["epochs"] in ("", "2")]
        means = [
            100 * fmean(float(row["value"]) for row in rows if row["metric"] == name)
            for name in (own, "accuracy", "macro-f1", "top-2")
        ]
        assert len(rows) == 4 * 5 and shown == [f"{mean:.1f}" for mean in means]
        assert means[0] + means[1] == pytest.approx(100)
    assert method == "nearest"


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["evaluation.metrics=[accuracy, mae]"], "`mae` cannot score classification"),
        (["dataset=sinusoid", "evaluation.metrics=auc"], "`auc` cannot score regression; use mse"),
        (["evaluation.metrics=[acuracy]"], "did you mean `accuracy`"),
        (["evaluation.metrics=[macro-f1, Macro F1]"], "'macro-f1' is given twice"),
        (["evaluation.metrics=[]"], "at least 1"),
    ],
)
def test_an_unfit_metric_is_refused_before_anything_is_written(overrides, message, tmp_path):
    with pytest.raises(BadInputError, match=message):
        run(tmp_path / "run", *overrides)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("names", ["auc, accuracy", f"'{outside('ERROR_RATE')}', auc"])
def test_a_user_of_one_class_has_no_auc_and_keeps_its_other_scores(names, tmp_path):
    keys = "methods=[fedavg-ft, nearest]", f"evaluation.metrics=[{names}]"
    folder = run(tmp_path, *on_data("blobs_and_a_user_of_one_class"), *keys)
    scored = {(row["user"], row["metric"]) for row in user_rows(folder)}
    assert len(scored) == 4 * 2 + 1 and ("plain", "auc") not in scored
    results, first = read_results(folder), names.startswith("auc")
    for row in results.rows:
        (trial,) = row.trials
        assert trial.record.unscored == (
            {"plain": "`auc` is undefined on its rows"} if first else {}
        )
        assert 0 <= trial.validation <= 1 and not any(line.failed for line in trial.history)
    assert sum("1 not scored" in note for note in problems(results)) == 2 * first
