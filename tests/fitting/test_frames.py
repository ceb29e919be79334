"""DataFrames in and out, and the estimators."""

import pickle
import sys
from functools import partial
from pathlib import Path

import joblib
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from fitting.making import TINY, quick_fit
from sklearn.base import clone, is_classifier, is_regressor
from sklearn.compose import make_column_transformer
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import KFold, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import fedpersonal
from fedpersonal import PersonalizedClassifier, PersonalizedRegressor
from fedpersonal.datasets.own.frames import from_frame, read_parquet
from fedpersonal.datasets.own.labels import label_type, typed_labels

COLUMNS = {"user": "person", "label": "answer"}
RANDOM = np.random.default_rng(0)
FRAME = pd.DataFrame(
    {
        "person": np.repeat([301, 302, 12345678901], 40),
        "x": RANDOM.normal(size=120).round(9),
        "gaps": RANDOM.choice([1, 2.5, np.nan], 120),
        "flag": RANDOM.random(120) < 0.5,
        "city": RANDOM.choice(["Köln", "Rome", None], 120),
        "when": pd.Timestamp("2024-03-01") + pd.to_timedelta(RANDOM.permutation(120), "h"),
    },
    index=RANDOM.permutation(120) // 2,
).assign(answer=lambda rows: 1 * ((rows.x > 0) != (rows.person == 302)))


def test_one_table_gives_the_same_predictions_in_every_format(tmp_path):
    FRAME.to_csv(tmp_path / "a.csv", index=False)
    FRAME.to_excel(tmp_path / "a.xlsx", index=False)
    FRAME.to_parquet(tmp_path / "a.parquet")
    sources, before = [FRAME, *tmp_path.iterdir()], FRAME.copy()
    fits = [quick_fit(s, tmp_path / str(n), time="when", **COLUMNS) for n, s in enumerate(sources)]
    wanted = fedpersonal.predict(fits[0], FRAME)
    assert wanted.index.equals(FRAME.index) and wanted.prediction.dtype == FRAME.answer.dtype
    assert (wanted.prediction == FRAME.answer).mean() > 0.8
    as_text = wanted.astype({"prediction": str}).to_dict("list")
    for folder, path in zip(fits[1:], sources[1:], strict=True):
        pd.testing.assert_frame_equal(fedpersonal.predict(folder, FRAME), wanted)
        assert fedpersonal.predict(folder, path) == as_text
        assert fedpersonal.encode(folder, path).equal(fedpersonal.encode(fits[0], FRAME))
    pd.testing.assert_frame_equal(FRAME, before)
    indexed = FRAME.astype({"person": float}).set_index("person")
    assert set(fedpersonal.predict(fits[0], indexed).note) == {""}
    assert list(fedpersonal.adapt(fits[0], FRAME.assign(person="new"))) == ["new"]
    with pytest.raises(fedpersonal.BadInputError, match="another copy of <DataFrame>"):
        quick_fit(FRAME[1:], fits[0], time="when", **COLUMNS)


@pytest.mark.parametrize(
    "labels",
    [
        pd.Series([False, True]),
        pd.Series([1, 2], dtype="Int8"),
        pd.Series([0.5, 1.0]),
        pd.Series(["1", "2"]),
        pd.Series(["low", "high"], dtype=pd.CategoricalDtype(["low", "mid", "high"], True)),
    ],
    ids=lambda labels: str(labels.dtype),
)
def test_labels_keep_their_type(labels):
    names = labels.astype(str).tolist()
    pd.testing.assert_series_equal(typed_labels(names, label_type(labels.dtype)), labels)


def test_the_classifier_follows_scikit_learns_conventions(capsys):
    rows, labels = FRAME.drop(columns="answer"), FRAME.answer.map({0: "NA", 1: "na"})
    model = PersonalizedClassifier(user="person", settings=TINY)
    assert is_classifier(model) and clone(model).get_params() == model.get_params()
    with pytest.raises(NotFittedError):
        model.predict(rows)
    folds = KFold(2, shuffle=True, random_state=0)
    assert cross_val_score(model, rows, labels, cv=folds, scoring="roc_auc").mean() > 0.75
    restored = pickle.loads(pickle.dumps(model.fit(rows, labels)))
    assert restored.classes_.tolist() == ["NA", "na"] and restored.score(rows, labels) > 0.9
    assert restored.predict_proba(rows).sum(1) == pytest.approx(1)
    assert capsys.readouterr().out == ""


def test_the_regressor_takes_an_array_from_a_pipeline():
    targets = 10 * FRAME.x + 50 * (FRAME.person == 302)
    scale = make_column_transformer((StandardScaler(), ["x"]), ("passthrough", ["person"]))
    model = make_pipeline(scale, PersonalizedRegressor(user=-1, settings=TINY))
    assert is_regressor(model) and model.fit(FRAME, targets).score(FRAME, targets) > 0.95


@pytest.mark.parametrize(
    "dtype", ["category", "Int8", "int64[pyarrow]", "Sparse[int]", ">i4", ">f8", "longdouble", "O"]
)
def test_a_column_of_any_dtype_is_read(dtype):
    numbers = pd.Series([3, 1, 3], index=[7, 7, 2])
    assert from_frame(numbers.astype(dtype).to_frame("a"), Path()).cells.a.tolist() == list("313")


def test_lists_of_arrow_are_columns_and_long_ids_with_gaps_keep_their_digits(tmp_path):
    lists = pd.array([[1, 2], None], pd.ArrowDtype(pa.list_(pa.int8())))
    assert list(from_frame(pd.DataFrame({"a": lists}), Path()).names) == ["a.0", "a.1"]
    pq.write_table(pa.table({"id": [2**60 + 1, None], "y": [0, 1]}), path := tmp_path / "a")
    table = read_parquet(path.read_bytes(), path)
    assert table.cells.id.tolist() == [str(2**60 + 1), ""] and table.dtypes["y"] == "int64"


def test_categories_are_fitted_and_predicted_as_such(tmp_path):
    grades = pd.cut(FRAME.x, 3, labels=["low", "mid", "high"])
    frame = FRAME.astype({"person": "category", "city": "category"}).assign(answer=grades)
    answers = fedpersonal.predict(quick_fit(frame, tmp_path, **COLUMNS), frame)
    assert answers.prediction.dtype == grades.dtype and (answers.prediction == grades).mean() > 0.8


def test_an_estimator_takes_numpys_values_and_no_index_for_a_feature():
    rows = FRAME[["person", "x"]]
    model = PersonalizedRegressor(
        np.int64(0),
        settings=TINY | {"methods.mixed.steps": np.int64(4)},
        random_state=np.random.RandomState(0),
    )
    assert len(model.fit(rows.rename_axis("batch"), FRAME.flag).predict(rows)) == len(rows)
    with pytest.raises(ValueError, match="none at position 9"):
        model.set_params(user=9).fit(rows, FRAME.x)


def test_estimators_in_threads_score_as_they_do_in_turn():
    model, output = PersonalizedClassifier("person", settings=TINY), sys.stdout
    score = partial(cross_val_score, model, FRAME[["person", "x"]], FRAME.answer, cv=2)
    with joblib.parallel_config("threading"):
        assert score(n_jobs=2, error_score="raise").tolist() == score().tolist()
    assert sys.stdout is output
