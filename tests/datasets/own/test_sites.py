"""Sites agree on a codebook from summaries that hold nothing rare."""

import json

import numpy as np
import pandas as pd
import pytest
from fitting.making import quick_fit, read
from PIL import Image

import fedpersonal
from fedpersonal.config.own import OwnSettings
from fedpersonal.datasets.own.codebook import UNKNOWN_LABEL
from fedpersonal.datasets.own.sites import SiteSummary, agree, revealed, summarize
from fedpersonal.errors import BadInputError

AS_FIT = {"sparse": True, "calendar": True, "lags": 3}


def table(seed, rows=400):
    random = np.random.default_rng(seed)
    return pd.DataFrame(
        {
            "person": [f"patient{seed}-{n % 4}" for n in range(rows)],
            "row id": np.arange(rows) + 400 * seed,
            "weight": random.normal(70 + 5 * seed, 12, rows).round(4),
            "income": random.lognormal(10, 1, rows).round(2),
            "city": random.choice(["Köln", "Paris", "Rome"], rows),
            "item_id": 100 + np.arange(rows) * 3 % 35,
            "note": [f"seen on day {n} at site{seed}" for n in range(rows)],
            "when": pd.Timestamp("2023-01-13") + pd.to_timedelta(np.arange(rows) * 2, "D"),
            "answer": random.choice(["yes", "no", "maybe"], rows),
        }
    )


class Sites:
    def __init__(self, folder, data, **keys):
        self.keys, self.paths, self.file = keys, dict(data), folder / "agreed.json"
        for name, frame in data.items():
            if isinstance(frame, pd.DataFrame):
                self.paths[name] = folder / f"{name}.csv"
                frame.to_csv(self.paths[name], index=False)
        self.sent = {
            name: summarize(OwnSettings(path=str(path), site=name, **keys), 0).model_dump_json()
            for name, path in self.paths.items()
        }
        self.summaries = {name: SiteSummary.parse(text, name) for name, text in self.sent.items()}
        self.book, self.notes = agree(self.summaries, OwnSettings(path="nowhere", **keys))
        self.file.write_text(self.book.model_dump_json())

    def dataset(self, name):
        return read(self.paths[name], site=name, codebook=str(self.file), **self.keys)


@pytest.mark.parametrize(
    "answer",
    [None, lambda f: f.weight * 3 + 1e9, lambda f: f.item_id % 5 + 1],
)
def test_the_codebook_is_close_to_that_of_the_joined_table(answer, tmp_path):
    frames = {f"s{n}": table(n).assign(**{"answer": answer} if answer else {}) for n in range(2)}
    keys = {"user": "person", "label": "answer", "time": "when", **AS_FIT}
    pd.concat(frames.values()).to_csv(tmp_path / "all.csv", index=False)
    sites, joined = Sites(tmp_path, frames, **keys), read(tmp_path / "all.csv", **keys).book
    book = sites.book
    assert book.inputs == joined.inputs and book.types == joined.types
    assert (book.labels, book.ordered, book.lags) == (joined.labels, joined.ordered, joined.lags)
    assert book.dropped == joined.dropped and book.time.gap == pytest.approx(joined.time.gap)
    pairs = [(a.scaling, b.scaling) for a, b in zip(book.columns, joined.columns, strict=True)]
    for ours, theirs in [
        *pairs,
        (book.target, joined.target),
        (book.time.scaling, joined.time.scaling),
    ]:
        if theirs:
            assert ours.scale == pytest.approx(theirs.scale, rel=0.05)
            assert ours.center == pytest.approx(theirs.center, abs=0.05 * theirs.scale)
    assert sites.dataset("s1").schema == book.data_schema
    reversed_sites = dict(reversed(sites.summaries.items()))
    assert agree(reversed_sites, OwnSettings(path="nowhere", **keys))[0] == book


def numbers_in(value):
    if isinstance(value, dict | list):
        return [
            n
            for own in (value.values() if isinstance(value, dict) else value)
            for n in numbers_in(own)
        ]
    return [value] if isinstance(value, int | float) else []


def test_nothing_of_a_few_rows_leaves_a_site(tmp_path):
    frame = table(0).assign(dose=0.0, rare="", visit="v" + (table(0).index // 20).astype(str))
    keys = {"user": "person", "label": "answer", "time": "when", "group": "visit", "drop": "note"}
    train = Sites(tmp_path, {"a": frame}, **keys).dataset("a").splits["patient0-0"].train
    frame.loc[train[:4], ["city", "answer", "rare"]] = "Secretville", "secret class", "secret"
    frame.loc[train[4:9], "city"] = "Fiveville"
    frame.loc[train[0], ["dose", "income", "item_id"]] = 1234.5, 9e11, 987654
    sites = Sites(tmp_path, {"a": frame}, **keys, **AS_FIT)
    sent, told = sites.sent["a"], "\n".join(revealed(sites.summaries["a"]))
    for word in ("ecret", "987654", "patient", "note", "seen", "visit", "2023"):
        assert word not in sent + told
    assert "Fiveville" in sent and "Fiveville" in told and "`rare`: its name alone" in told
    columns = {own["name"]: own for own in json.loads(sent)["table"]["columns"]}
    assert columns["dose"]["numbers"]["mean"] == 0 and columns["income"]["numbers"]["mean"] < 1e5
    assert not np.isin(frame[["weight", "income"]], numbers_in(columns)).any()
    # The class that was left out is not trained on.
    dataset = sites.dataset("a")
    assert (dataset.targets[train[:4]] == UNKNOWN_LABEL).all()
    assert all((dataset.load(n).train.all.targets >= 0).all() for n in range(4))


def test_test_rows_change_nothing_in_a_summary(tmp_path):
    frame, keys = table(0), {"label": "answer", **AS_FIT}
    before = Sites(tmp_path, {"a": frame}, **keys)
    test = before.dataset("a").splits["a"].held_out
    frame.loc[test, ["weight", "city", "answer"]] = 5.0, "Oslo", "never"
    assert Sites(tmp_path, {"a": frame}, **keys).sent == before.sent


def test_sites_may_write_their_files_differently(tmp_path):
    north = table(0).drop(columns=["person", "note", "item_id"])
    south = north[north.answer != "maybe"].drop(columns="income")
    written = south.assign(city=south.city.str.upper()).rename(columns=str.upper).iloc[:, ::-1]
    style = {"sep": ";", "decimal": ",", "encoding": "cp1252", "date_format": "%d/%m/%Y"}
    written.to_csv(path := tmp_path / "south.csv", index=False, **style)
    keys = {"label": "answer", "time": "when", "calendar": True}
    sites = Sites(tmp_path, {"north": north, "south": path}, **keys, exact=["nowhere"])
    assert "`income` counts as missing at south" in sites.notes and "nowhere" in str(sites.notes)
    assert sites.book.labels == ["maybe", "no", "yes"]
    ours = sites.dataset("south")
    assert [user.id for user in ours.users] == ["south"]
    expected = sites.dataset("north").encode(south.index.to_numpy())
    expected[:, 3:5] = 0, 1
    np.testing.assert_array_equal(ours.encode(np.arange(len(south))), expected)
    # Later files of that site are read as its first was, even where they do not show how.
    changes = "dataset.site=south", f"dataset.codebook={sites.file}", "dataset.calendar=true"
    folder = quick_fit(
        path, tmp_path / "out", *changes, "dataset.sparse=false", label="answer", time="when"
    )
    sites.file.unlink()
    unclear = (south.when.dt.day <= 12).to_numpy()
    written[unclear].drop(columns="ANSWER").to_csv(
        new := tmp_path / "new.csv", index=False, **style
    )
    np.testing.assert_array_equal(fedpersonal.encode(folder, new), expected[unclear])
    answers = fedpersonal.predict(folder, new)
    assert set(answers["user"]) == {"south"} and set(answers["note"]) == {""}


def test_a_column_that_one_site_drops_is_missing_there(tmp_path):
    sites = Sites(tmp_path, {"a": table(0)}, label="answer", user="person")
    sites.keys["drop"] = "city"
    assert not sites.dataset("a").encode(np.arange(400))[:, :3].any()


def test_a_small_site_joins_in_what_larger_ones_show(tmp_path):
    frames = {"large": table(0), "small": table(1, 12), "tiny": table(2, 3)}
    frames = {n: f.assign(weight=f.weight.astype(str) + " kg") for n, f in frames.items()}
    sites = Sites(tmp_path, frames, label="answer", time="when", drop="person", **AS_FIT)
    assert [column.unit for column in sites.book.columns if column.name == "weight"] == ["kg"]
    assert not sites.summaries["tiny"].labels and "weight" in sites.sent["tiny"]
    assert all(sites.dataset(name).load(0).train.all.inputs.isfinite().all() for name in frames)


@pytest.mark.parametrize(
    ("column", "north", "south", "message"),
    [
        (
            "weight",
            "{}",
            "heavy{}",
            "`weight` differs: it is numbers at .*`north`, and text at .*`south`",
        ),
        ("weight", "${}", "€{}", r"`weight` differs: it is in \$ at .*`north`, and in € at"),
        ("weight", "0.{}", "{}%", "`weight` differs: it is in % at .*`south`, and in fractions"),
        ("answer", "{}", "heavy{}", "`answer` differs.*dataset.task=classification"),
        ("when", "{}", "2024-01-{}", "`when` differs: it is numbers at .*`north`, and dates"),
        ("answer", "x", "X", "fewer than two"),
    ],
)
def test_a_conflict_names_the_site_and_the_column(column, north, south, message, tmp_path):
    cells = {"north": north, "south": south}
    frames = {
        n: table(0).assign(**{column: [own.format(11 + k % 9) for k in range(400)]})
        for n, own in cells.items()
    }
    with pytest.raises(BadInputError, match=message) as error:
        Sites(tmp_path, frames, label="answer", time="when", **AS_FIT)
    assert "heavy" not in str(error.value) and "11" not in str(error.value)


@pytest.mark.parametrize(("tail", "labels"), [(range(3, 19), []), ([0, 1, 2], ["0", "1", "2"])])
def test_a_count_with_a_long_tail_is_a_quantity(tail, labels, tmp_path):
    frame = pd.DataFrame({"x": np.arange(80) % 7, "y": np.resize([0, 1, 2] * 8 + [*tail], 80)})
    assert Sites(tmp_path, {"a": frame, "b": frame}, label="y").book.labels == labels


def test_a_setting_settles_a_conflict_of_types(tmp_path):
    frames = {"a": table(0).assign(city=[1, 2] * 200), "b": table(1)}
    book = Sites(tmp_path, frames, label="answer", types={"city": "categories"}).book
    assert book.columns[0].categories == ["1", "2", "Köln", "Paris", "Rome"]


def commands(folder, name, lines):
    (path := folder / f"{name}.history").write_text("\n".join(lines))
    return path


def pictures(folder, classes, colour):
    for name, count in classes.items():
        (folder / name).mkdir(parents=True)
        for n in range(count):
            Image.new("RGB", (8, 8), colour).save(folder / name / f"{n}.png")
    return folder


def test_tokens_that_a_site_seldom_has_are_left_out(tmp_path):
    north = commands(tmp_path, "bash", ["ls", "secret", "cd"] * 4 + ["ls", "cd"] * 20)
    sites = Sites(tmp_path, {"north": north, "south": commands(tmp_path, "z", ["ls", "vi"] * 20)})
    assert sites.book.labels[1:] == ["cd", "ls", "vi"] and "secret" not in sites.sent["north"]
    dataset = sites.dataset("north")
    assert dataset.users[0].id == "north" and dataset.load(0).train.all.targets.min() > 0


def test_images_agree_on_classes_and_colour(tmp_path):
    north = pictures(tmp_path / "n", {"cat": 10, "dog": 10, "secret": 4}, "grey")
    south = pictures(tmp_path / "s" / "ann", {"cat": 10, "owl": 10}, "red").parent
    sites = Sites(tmp_path, {"north": north, "south": south}, image_size=8)
    assert sites.book.labels == ["cat", "dog", "owl"] and "secret" not in sites.sent["north"]
    for site, user in {"north": "north", "south": "ann"}.items():
        dataset = sites.dataset(site)
        assert (dataset.users[0].id, dataset.example().shape) == (user, (1, 3, 8, 8))
    mixed = {"north": north, "west": commands(tmp_path, "w", ["ls", "vi"] * 20)}
    with pytest.raises(BadInputError, match=r"images at the site `north`, and tokens at .*`west`"):
        Sites(tmp_path, mixed)


def test_leaf_sites_keep_their_users(tmp_path):
    rows = {"x": [[n / 7, n % 3] for n in range(40)], "y": [n % 2 for n in range(40)]}
    for name in "ab":
        content = {"user_data": {f"{name}1": rows, f"{name}2": rows}}
        (tmp_path / f"{name}.json").write_text(json.dumps(content))
    sites = Sites(tmp_path, {name: tmp_path / f"{name}.json" for name in "ab"})
    assert (sites.book.labels, sites.book.input_shape) == (["0", "1"], (2,))
    assert [user.id for user in sites.dataset("b").users] == ["b1", "b2"]


@pytest.mark.parametrize("text", ["", '{"format": 2}', '{"users": 1, "rows": -1, "labels": {}}'])
def test_a_summary_that_cannot_be_read_names_its_site(text):
    with pytest.raises(BadInputError, match="site `north` cannot be read"):
        SiteSummary.parse(text, "north")


def test_other_words_and_other_units_are_pointed_out(tmp_path):
    frames = {name: table(seed) for seed, name in enumerate(["north", "south", "west"])}
    keys = {"label": "answer", "drop": ["person", "note"]}
    assert not any("alike" in note for note in Sites(tmp_path, frames, **keys).notes)
    west = frames["west"]
    frames["west"] = west.assign(answer=west.answer + "!", city="x" + west.city, weight=80_000)
    notes = [note for note in Sites(tmp_path, frames, **keys).notes if "alike" in note]
    assert [note.split("`")[1] for note in notes] == ["answer", "city", "weight"]
    assert "west has maybe!, no!, yes!" in notes[0] and "at north and 80,000 at west" in notes[2]


@pytest.mark.parametrize("user", [None, "person"])
def test_a_site_with_few_groups_has_every_part_for_every_user(user, tmp_path):
    for seed in range(5):
        frame = table(seed, 48).drop(columns=["when", "note"])
        frame["visit"] = frame.index // 16 if user is None else frame.index % 12
        frame["visit"] += 100 * seed
        frame.to_csv(path := tmp_path / "rows.csv", index=False)
        splits = read(path, label="answer", user=user, group="visit", site="here").splits
        parts = [set(frame.visit[rows]) for own in splits.values() for rows in own[1:]]
        assert all(len(groups) == 1 for groups in parts) and len(parts) == frame.visit.nunique()
