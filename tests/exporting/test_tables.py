"""From a raw row to `predict`'s answer, by the export alone."""

import json
import subprocess
import sys

import numpy as np
import onnxruntime
import pandas as pd
import pytest
from exporting.exports import assert_predicts_as_the_fit, assert_same, diary, opened
from fitting.making import NETWORKS, quick_fit
from hypothesis import example, given
from hypothesis import strategies as st

import fedpersonal
from fedpersonal.datasets.own import ngrams, values
from fedpersonal.exporting import predict
from fedpersonal.fitting.adaptation import grid_of
from fedpersonal.fitting.additions import stored_dataset
from fedpersonal.fitting.api import train
from fedpersonal.fitting.blending import Blending
from fedpersonal.fitting.fitted import Fitted

COLUMNS = {"user": "person", "time": "when"}
SHARES = {"shared": 0.0, "local": 0.2, "mixed": 0.2, "boosting": 0.2, "gp": 0.2, "forest": 0.2}


def with_every_method(folder, label, drop):
    """A fit in which Ann's blend has a share of each kind of model, whatever validation says."""
    quick_fit(diary(), folder, "methods.forest.trees=3", **COLUMNS, label=label, drop=[drop])
    fitted = Fitted(folder)
    grid = grid_of(fitted, stored_dataset(fitted, ["ann"]))
    blending = Blending(fitted.experiment, 0, folder, fitted.manifest, grid)
    blending.make_candidates(["ann"])
    (model,) = blending.saving(blending.models(["ann"], {"ann": SHARES}))
    assert len(model.shares) == 5
    return folder


@pytest.fixture(scope="module")
def fit(tmp_path_factory):
    return with_every_method(tmp_path_factory.mktemp("fit"), "mood", "score")


@pytest.fixture(scope="module")
def export(fit, tmp_path_factory):
    return fedpersonal.export(fit, "ann", out=tmp_path_factory.mktemp("export"))


def new_rows(user="ann"):
    """More than go through the graph at once. Some are stored already, and some lack a time."""
    rows = pd.concat([diary([user], 70, seed=1), diary()[:40].assign(person=user)[:10]])
    rows = rows.reset_index(drop=True)
    rows.loc[::3, ["mood", "score"]] = None
    rows.loc[1::7, "when"] = None
    rows.loc[2:6, "city"] = ["KÖLN", " paris ", "1.0", "Oslo", "n/a"]
    rows.loc[3:5, "note"] = ["", "ΟΔΟΣ İyi \uff27OOD", "long " + " ".join(map(str, range(900)))]
    rows.loc[4:5, "sleep"] = [np.nan, -1e30]
    return rows


def test_a_blend_of_every_kind_gives_predicts_probabilities(fit, export):
    assert_predicts_as_the_fit(export, fit, new_rows())
    assert_predicts_as_the_fit(export, fit, new_rows()[:1])
    assert_predicts_as_the_fit(export, fit, new_rows().drop(columns=["when", "mood"])[:5])
    assert opened(export).predict([]) == []


@pytest.mark.parametrize(
    "how", [{}, {"sep": ";", "decimal": ",", "encoding": "utf-8-sig", "lineterminator": "\r\n"}]
)
def test_a_file_is_read_as_people_save_it(fit, export, tmp_path, how):
    rows = new_rows()[:20].round({"spent": 2}).rename(columns=str.upper)
    rows.to_csv(file := tmp_path / "rows.csv", index=False, **how)
    model = opened(export)
    assert_same(model.predict(model.read(file)), fedpersonal.predict(fit, file))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"sleep": "1,234"}, "row 1, column 'sleep': '1,234' is no number, or could be read as"),
        ({"sleep": "inf"}, "is no number"),
        ({"sleep": "7%"}, "is no number"),
        ({"when": "01/02/2024"}, "is no date"),
        ({"person": "bo"}, "'bo' is not 'ann', whose model this is"),
    ],
)
def test_a_cell_that_could_be_misread_is_refused(export, change, message):
    with pytest.raises(ValueError, match=message):
        opened(export).predict([{"sleep": 7, "item_id": 3} | change])


def test_a_missing_column_is_refused(export):
    with pytest.raises(ValueError, match="row 1 has no column 'sleep'"):
        opened(export).predict([{"slept": 7, "item_id": 3}])
    with pytest.raises(ValueError, match="the table has no column 'note'"):
        opened(export).predict(new_rows().rename(columns={"note": "notes"}))


@pytest.mark.parametrize(
    ("text", "order", "wanted"),
    [
        ("2024/2/1 9:30", None, "2024-02-01 09:30"),
        ("1.2.2024", None, "2024-02-01"),
        ("01/02/2024", "day-first", "2024-02-01"),
        ("01/02/2024 10:00", "month-first", "2024-01-02 10:00"),
        ("9:30", None, "1970-01-01 09:30"),
    ],
)
def test_dates_are_read_in_the_order_of_the_fits(text, order, wanted):
    assert predict.as_iso(text, order) == wanted


def test_the_script_runs_where_only_ordinary_libraries_can_be_imported(export):
    barred = "sys.modules.update(dict.fromkeys(['fedpersonal', 'onnx', 'flwr']))"
    code = f"import runpy, sys; {barred}; runpy.run_path('predict.py', run_name='__main__')"
    command = [sys.executable, "-c", code, "example.jsonl"]
    lines = subprocess.run(command, cwd=export, capture_output=True, check=True).stdout.splitlines()
    expected = pd.read_json(export / "expected.jsonl", lines=True).probabilities.tolist()
    found = [list(json.loads(line)["probabilities"].values()) for line in lines]
    np.testing.assert_allclose(found, expected, atol=1e-4)


def test_an_export_holds_no_path_and_no_other_users_labels(export):
    assert not any(b"site-packages" in file.read_bytes() for file in export.glob("*.*"))
    about = json.loads((export / "model.json").read_bytes())
    assert about["format"] == 1 and len(about["table"]["lags"]["history"]) == 40


@given(st.text())
@example("ΟΔΟΣ İstanbul ﬁn\x1cde\x85siècle ภาษาไทย हिन्दी")
def test_any_text_has_the_ngrams_that_the_fit_gave_it(text):
    about = {"column": "a", "required": True, "size": ngrams.NGRAMS, "word": ngrams.WORD}
    (found,) = predict.listed_ngrams(
        [predict.Row(1, {"a": text}, {"missing": []})], about | {"shape": [256]}, None
    )
    theirs = ngrams.Ngrams(pd.Series([text], dtype="str")).sparse(np.arange(1), 256)
    assert found.tolist() == theirs[0].tolist()


@given(
    st.text() | st.from_regex(r"[-+\u2212]?\d{0,4}[.,]?\d{0,3}(e\d)?|TRUE|False", fullmatch=True)
)
def test_any_spelling_means_what_it_did_to_the_fit(text):
    assert predict.meaning(text) == values.meaning(text)


@pytest.mark.exhaustive
@pytest.mark.parametrize("user", ["ann", None])
def test_a_quantity_comes_in_its_unit_with_its_interval(tmp_path, user):
    fit = with_every_method(tmp_path / "fit", "score", "mood")
    export = fedpersonal.export(fit, user, out=tmp_path / "export")
    rows = new_rows("ann") if user else pd.concat(map(new_rows, "xy"), ignore_index=True)
    assert_predicts_as_the_fit(export, fit, rows, scale=diary().score.std())


@pytest.mark.exhaustive
def test_a_network_reads_summed_text_and_many_classes_give_the_last_as_an_id(tmp_path):
    rows = diary(days=80).assign(mood=lambda rows: "m" + (rows.item_id % 12).astype(str))
    columns = COLUMNS | {"label": "mood", "drop": ["score"]}
    for name, settings in {"networks": NETWORKS, "sums": []}.items():
        fit = train(rows, columns, tmp_path / name, ["methods=[]", *settings], report=False)
        export = fedpersonal.export(fit, "ann", out=tmp_path / "export")
        assert_predicts_as_the_fit(export, fit, rows[rows.person == "ann"].assign(note="good day"))


@pytest.mark.exhaustive
def test_numbers_and_categories_go_into_the_graph_as_they_are(tmp_path):
    rows = diary()[["person", "sleep", "spent", "city", "mood"]]
    fit = quick_fit(rows, tmp_path / "fit", user="person", label="mood")
    export = fedpersonal.export(fit, "=cy", out=tmp_path / "export")
    own = rows[rows.person == "=cy"]
    inputs = {f"number:{name}": own[[name]].to_numpy() for name in ("sleep", "spent")}
    inputs["category:city"] = own[["city"]].fillna("").to_numpy(object)
    (found,) = onnxruntime.InferenceSession(export / "model.onnx").run(None, inputs)
    wanted = fedpersonal.predict(fit, own).filter(like="probability of")
    np.testing.assert_allclose(found, wanted, atol=1e-4)


@pytest.mark.exhaustive
def test_a_private_fit_with_hashed_ids_is_exported(tmp_path):
    rows = diary([f"u{n}" for n in range(12)], 12)[["person", "sleep", "item_id", "mood"]]
    declared = "dataset.declared={mood: [low, mid, high], sleep: {low: 0, high: 12}, item_id: ids}"
    columns = {"user": "person", "label": "mood"}
    fit = train(rows, columns, tmp_path / "fit", ["privacy.epsilon=8", declared], report=False)
    export = fedpersonal.export(fit, "u3", out=tmp_path / "export")
    assert "hashed-id:item_id" in (export / "model.json").read_text()
    assert_predicts_as_the_fit(export, fit, rows.assign(person="u3", item_id=rows.item_id / 1))
