"""Calendar inputs, lags and the stored history, and splitting by time and by groups."""

import numpy as np
import pandas as pd
import pytest
import torch
from fitting.making import quick_fit

import fedpersonal
from fedpersonal.config.own import IN_MEMORY, OwnSettings
from fedpersonal.datasets.own import load, reading_anew
from fedpersonal.datasets.own.splits import parts_of
from fedpersonal.datasets.own.summary import summary
from fedpersonal.errors import BadInputError
from fedpersonal.records import LABEL_HISTORY

START = pd.Timestamp("2022-01-03")


def read(frame, **keys):
    usual = {"path": IN_MEMORY, "user": "u", "label": "y", "time": "t", "lags": 3, "calendar": True}
    with reading_anew(frame):
        return load(OwnSettings.parse(usual | keys), 0)


def visits(rows=120, days=25, seed=0):
    """In no order, and with many ties."""
    random = np.random.default_rng(seed)
    return pd.DataFrame(
        {
            "u": random.choice(["a", "b", "c"], rows),
            "t": START + pd.to_timedelta(random.integers(0, days, rows), "D"),
            "x": random.normal(size=rows).round(3),
            "y": random.normal(size=rows).round(3),
        }
    )


def inputs_of(dataset, name, encode=None):
    names = np.concatenate([[own.name] * own.width for own in dataset.schema.columns])
    return (encode or dataset.encode)(np.arange(len(dataset.source)))[:, names == name]


def expected_lags(frame, values, sees, gap):
    """`sees[i]` marks the rows whose labels row i may know."""
    for at, row in enumerate(frame.itertuples()):
        known = sees[at] & (frame.u == row.u) & (frame.t < row.t)
        if not known.any():
            yield [0] * 5 * values.shape[1] + [1, 0]
            continue
        steps, mean = values[known].groupby(frame.t).mean()[::-1], values[known].mean().to_numpy()
        last = [*steps.to_numpy(), mean, mean][:3]
        recent = np.average(steps[:16], 0, 0.75 ** np.arange(len(steps[:16])))
        since = (row.t - steps.index[0]).total_seconds()
        yield [*np.concatenate([*last, mean, recent]), 0, np.log((1 + since / gap) / 2)]


@pytest.mark.parametrize("classes", [0, 3])
def test_lags_are_of_strictly_earlier_labels_that_the_rows_part_may_know(classes):
    frame = visits(60).assign(g=np.arange(60) % 10)
    if classes:
        frame["y"] = pd.qcut(frame.y, classes, labels=list("pqr")).astype(str)
    dataset = read(frame, group="g")  # so that the parts take turns in time
    parts, gap = parts_of(dataset.splits, len(frame)), dataset.book.time.gap
    assert set(parts) == {0, 1, 2}
    values = pd.get_dummies(frame.y, dtype=float) if classes else pd.DataFrame(dataset.targets)
    for encode, limit in ((dataset.encode, 2), (dataset.frozen_inputs, 1)):
        expected = [*expected_lags(frame, values, parts <= parts.clip(0, limit)[:, None], gap)]
        np.testing.assert_allclose(inputs_of(dataset, "earlier y", encode), expected, atol=1e-5)


def test_the_last_label_is_the_commonest_of_the_last_time():
    frame = pd.DataFrame({"u": "a", "t": [1, 1, 1, 2, 3, 4, 5, 6, 7, 8], "y": list("qppqpqpqpq")})
    dataset, rows = read(frame), np.arange(10)
    np.testing.assert_equal(dataset.last_labels(rows), [np.nan] * 3 + [0, 1, 0, 1, 0, 1, 0])
    assert dataset.last_labels(rows[-2:], frozen=True).tolist() == [1, 1]
    assert read(frame, lags=0).last_labels(rows) is None


def test_many_classes_keep_the_lags_narrow():
    frame = pd.DataFrame({"u": "a", "t": range(400), "y": [f"c{n % 40:02}" for n in range(400)]})
    dataset = read(frame, sparse=True)
    assert dataset.schema.columns[-2:] == (
        ("earlier y", "lags", 52, 0),
        ("earlier y", "ids", 1, 41),
    )
    assert inputs_of(dataset, "earlier y")[:42, -1].tolist() == [0, *range(1, 41), 1]


def test_rows_of_one_time_stay_in_one_part():
    frame = visits(300, days=12)

    def straddling(**keys):
        parts = pd.Series(parts_of(read(frame, **keys).splits, len(frame)))
        assert (parts.groupby(frame.u).nunique() == 3).all()
        return (parts.groupby([frame.u, frame.t]).nunique() > 1).sum()

    assert straddling() == 0 < straddling(lags=0)
    (own,) = read(frame.assign(u="a", t=START)).splits.values()
    assert list(map(len, own[1:])) == [192, 48, 60]


@pytest.mark.parametrize(
    ("times", "parts"),
    [
        (pd.date_range(START, periods=120, freq="D"), ["trend", "weekday"]),
        (pd.date_range(START, periods=120, freq="D").strftime("%Y%m%d"), ["trend", "weekday"]),
        (pd.date_range(START, periods=120, freq="MS"), ["trend", "season"]),
        (pd.date_range(START, periods=120, freq="YS"), ["trend"]),
        (pd.date_range(START, periods=120, freq="10min"), ["trend", "hour"]),
        (1_700_000_000_000 + np.arange(120) * 10**9, ["trend", "weekday", "season", "hour"]),
        (50_000 + np.arange(120) ** 2, ["trend"]),
        (np.arange(120) // 3, []),
    ],
)
def test_time_gives_what_varies(times, parts):
    dataset = read(visits().assign(t=times))
    assert dataset.book.time.parts == parts and not dataset.book.dropped
    assert any(
        ", ".join(parts) in line and "calendar" in line for line in summary(dataset)
    ) == bool(parts)
    assert dataset.load(0).held_out.inputs.shape[1:] == dataset.schema.input_shape


def test_the_weekday_and_the_hour_are_those_of_the_clock():
    times = pd.date_range(START, periods=120, freq="7h")
    inputs = inputs_of(read(visits().assign(t=times)), "t")
    assert inputs[:, 1:8].argmax(1).tolist() == times.day_of_week.tolist()
    np.testing.assert_allclose(inputs[:, 8], np.sin(times.hour / 24 * 2 * np.pi), atol=1e-6)


def test_without_the_keys_time_only_orders_the_rows():
    dataset = read(visits(), lags=0, calendar=False)
    assert dataset.schema.input_shape == (1,)
    assert not {"lags", "calendar", "group", "sparse", "ngrams"} & dataset.settings.identity.keys()


@pytest.mark.parametrize("groups", [3, 7, 600])
@pytest.mark.parametrize("time", [None, "t"])
def test_a_group_lies_in_one_part_for_all_users(groups, time):
    frame = visits(1200).assign(g=np.arange(1200) % groups)
    dataset = read(frame, group="g", time=time)
    parts = pd.Series(parts_of(dataset.splits, len(frame)))
    assert (parts.groupby(frame.g).nunique() == 1).all() and set(parts) == {0, 1, 2}
    assert np.bincount(parts) / 1200 == pytest.approx([0.64, 0.16, 0.2], abs=max(0.04, 1 / groups))
    assert "g" not in [column.name for column in dataset.schema.columns]
    if time:
        assert (
            frame.t.groupby([parts, frame.g]).mean().groupby(level=0).max().is_monotonic_increasing
        )


def test_each_users_own_sessions_are_split_in_order():
    frame = visits(120).assign(u=np.arange(120) // 20, g=np.arange(120) // 4, t=np.arange(120))
    parts = parts_of(read(frame, group="g").splits, 120)
    assert parts.tolist() == ([0] * 12 + [1] * 4 + [2] * 4) * 6


def test_sites_put_a_group_in_the_same_part_without_talking():
    frame = visits(600).assign(g=np.arange(600) % 50)
    parts = np.empty(600)
    for _, own in frame.groupby("u"):
        parts[own.index] = parts_of(read(own, group="g", site="here").splits, len(own))
    assert (pd.Series(parts).groupby(frame.g).nunique() == 1).all() and set(parts) == {0, 1, 2}


@pytest.mark.parametrize(("group", "message"), [("g", "has 2 value.*needs 3"), ("y", "both")])
def test_groups_that_cannot_split_are_refused(group, message):
    with pytest.raises(BadInputError, match=message):
        read(visits().assign(g=np.arange(120) % 2), group=group)


FRAME = visits(days=40)
DAY_FIRST = FRAME.assign(t=FRAME.t.dt.strftime("%d/%m/%Y"))
KEYS = "dataset.lags=3", "dataset.calendar=true"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return quick_fit(
        DAY_FIRST, tmp_path_factory.mktemp("fit"), *KEYS, user="u", label="y", time="t"
    )


def test_later_rows_get_the_inputs_that_the_fit_gave_its_own(folder):
    expected = torch.from_numpy(read(DAY_FIRST).encode(np.arange(len(FRAME))))
    unclear = FRAME.index[FRAME.t.dt.day <= 12]
    for frame in (DAY_FIRST[::-1], FRAME[::3], FRAME.drop(columns="y"), DAY_FIRST.loc[unclear]):
        assert torch.equal(fedpersonal.encode(folder, frame), expected[frame.index.tolist()])


def test_predicting_the_fitted_rows_gives_the_reported_score(folder):
    errors = (fedpersonal.predict(folder, DAY_FIRST[::-1]).prediction - FRAME.y) ** 2
    tested = pd.read_csv(folder / "splits.csv").split == "test"
    scores = pd.read_csv(folder / "users.csv").query("method == 'selected' and metric == 'mse'")
    reported = scores.set_index("user").value.to_dict()
    assert errors[tested].groupby(FRAME.u).mean().to_dict() == pytest.approx(reported, rel=1e-5)


def test_labels_of_the_input_join_the_stored_ones(folder):
    later = pd.DataFrame({"u": "a", "t": ["2023-01-02", "2023-01-01", "2023-01-03"], "x": 0})
    book, last = read(FRAME).book, FRAME[FRAME.u == "a"].groupby("t").y.mean().iloc[-1]
    lags = fedpersonal.encode(folder, later.assign(y=["to come", "5", ""]))[:, -7]
    assert lags.tolist() == pytest.approx(book.target.standard(np.array([5, last, 5])), abs=1e-5)


def test_rows_without_a_time_follow_the_history(folder, capsys):
    rows = pd.DataFrame({"u": ["a", "stranger"], "x": 0})
    inputs = fedpersonal.encode(folder, rows)
    assert "`t` is missing" in capsys.readouterr().err and inputs.isfinite().all()
    assert torch.equal(
        inputs[:, -7:-1], fedpersonal.encode(folder, rows.assign(t="2030-01-01"))[:, -7:-1]
    )
    notes = fedpersonal.predict(folder, rows.assign(t=["", "2030-01-01"])).note
    assert notes.str.contains("has no time").tolist() == [True, False]
    with pytest.raises(BadInputError, match="is no date, as the fit's were"):
        fedpersonal.predict(folder, rows.assign(t=5))


def test_adapt_stores_a_new_users_labels_in_place_of_earlier_ones(folder):
    for rows in (FRAME[:20], FRAME[20:21]):
        fedpersonal.adapt(folder, rows.assign(u="new"))
    mean = fedpersonal.encode(folder, pd.DataFrame({"u": ["new"], "t": "2030-01-01", "x": 0}))[
        0, -4
    ]
    assert mean == pytest.approx(read(FRAME).book.target.standard(FRAME.y[20]), abs=1e-5)


def test_a_damaged_history_is_named_and_rebuilt(folder):
    before, path = fedpersonal.encode(folder, FRAME.drop(columns="y")), folder / LABEL_HISTORY
    path.write_bytes(path.read_bytes()[:-1] + b"?")
    with pytest.raises(BadInputError, match=f"{LABEL_HISTORY} is damaged"):
        fedpersonal.predict(folder, FRAME)
    quick_fit(DAY_FIRST, folder, *KEYS, user="u", label="y", time="t")
    assert torch.equal(fedpersonal.encode(folder, FRAME.drop(columns="y")), before)


def test_a_user_without_train_rows_gets_a_model(tmp_path):
    frame = visits().assign(u=np.arange(120) % 6)
    folder = quick_fit(frame, tmp_path, user="u", label="y", group="u")
    assert (pd.read_csv(folder / "selection.csv").train == 0).sum() == 2
    answers = fedpersonal.predict(folder, frame)
    assert answers.prediction.notna().all() and (answers.note == "").all()
