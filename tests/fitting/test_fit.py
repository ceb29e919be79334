"""From someone's files to a model for each user, and back to predictions."""

import csv
import json
import random
import subprocess
import sys
from collections import defaultdict
from statistics import fmean
from unittest.mock import patch

import numpy as np
import pytest
import torch
from fitting.making import HEADER, NETWORKS, content, read, table_rows, write
from helpers import assert_same, run, saved_tensors, snapshot
from PIL import Image

import fedpersonal
from fedpersonal import BadInputError, storage
from fedpersonal.config.files import read_experiment
from fedpersonal.datasets.own.codebook import UNKNOWN_LABEL
from fedpersonal.datasets.shards import Shard
from fedpersonal.deployment.shards import SHARD, write_shards
from fedpersonal.fitting import selection
from fedpersonal.fitting.fitted import Fitted
from fedpersonal.fitting.ranking import ranking
from fedpersonal.metrics import metrics_for
from fedpersonal.report.fit.results import FLOORS
from fedpersonal.report.results import read_results
from fedpersonal.schema import Task

ODD = ["=cmd|' /C calc'!A0", "../../<script>x</script>", "007", "7", "NA"]
ROWS = [
    *table_rows(ODD, 50),
    *table_rows(["one row"], 1),
    *([*row[:5], "=1+1"] for row in table_rows(["one class"], 10)),
    ["7", "1.5", "", "", "2024-01-01", "?"],
]
COLUMNS = {"user": "person", "label": "answer"}


def fit(data, out, *settings, **columns):
    with patch.object(selection, "write_report"):
        return fedpersonal.fit(data, out=out, settings=settings, **columns)


def table(path):
    return list(storage.read_table(path))


def assert_reproduces(folder, predictions, truths, seed="0"):
    found, splits = (
        defaultdict(list),
        [s for s in table(folder / "splits.csv") if s["seed"] == seed],
    )
    for split, predicted, truth in zip(splits, predictions, truths, strict=True):
        if split["split"] == "test":
            is_class = isinstance(truth, str)
            found[split["user"]].append(
                predicted == truth if is_class else (predicted - truth) ** 2
            )
    reported = {
        row["user"]: float(row["value"])
        for row in table(folder / "users.csv")
        if (row["method"], row["seed"]) == ("selected", seed) and row["metric"] != "log-loss"
    }
    assert {user: fmean(own) for user, own in found.items()} == pytest.approx(reported, rel=1e-4)
    return fmean(reported.values())


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write(tmp_path_factory.mktemp("data") / "people.csv", ROWS)


@pytest.fixture(scope="module")
def fitted(data, tmp_path_factory):
    return fedpersonal.fit(data, **COLUMNS, out=tmp_path_factory.mktemp("fit"))


@pytest.mark.slow
def test_predict_in_a_fresh_process_reproduces_each_users_score(fitted, data, tmp_path):
    command = [
        sys.executable,
        "-m",
        "fedpersonal",
        "predict",
        fitted,
        data,
        "--out",
        tmp_path / "p.csv",
    ]
    subprocess.run(command, check=True)
    rows = table(tmp_path / "p.csv")
    assert assert_reproduces(fitted, [r["prediction"] for r in rows], [r[5] for r in ROWS]) > 0.8
    for row in rows:
        chances = {k[15:]: float(v) for k, v in row.items() if k.startswith("probability of")}
        assert sum(chances.values()) == pytest.approx(1, abs=1e-4)
        assert chances[row["prediction"]] == float(row["probability"]) == max(chances.values())
    assert "'=1+1" in (tmp_path / "p.csv").read_text()


def test_ids_and_labels_stay_text(fitted):
    page = (fitted / "report.html").read_text()
    assert "<script" not in page and "../../&lt;script&gt;" in page
    for path in fitted.rglob("*.csv"):
        with path.open(newline="") as file:
            assert [cell for row in csv.reader(file) for cell in row if cell.startswith("=")] == []
    assert len(list(fitted.glob("models/selected/*.safetensors"))) == len(ODD) + 4


def test_odd_users_are_served_and_reported(fitted):
    users = {row["user"]: row for row in table(fitted / "selection.csv")}
    assert users["one row"]["test"] == "0"
    assert "local" not in users["one row"]["weights"] and "gp" not in users["one row"]["weights"]
    assert users["one class"]["note"] == "one class to learn from"
    assert "1 row(s) have no label" in (fitted / "data.txt").read_text()
    assert table(fitted / "splits.csv")[-1]["split"] == "unused"


def test_the_report_counts_who_is_worse_off_than_each_floor(fitted):
    final, metric = defaultdict(dict), read_results(fitted).metric
    for row in table(fitted / "users.csv"):
        if row["metric"] == metric.name:
            final[row["method"]][row["user"]] = float(row["value"])
    shown = {row["Against"].lower(): row for row in table(fitted / "tables/floors.csv")}
    for floor, name in FLOORS.items():
        pairs = [(final["selected"][user], value) for user, value in final[floor].items()]
        worse = sum(metric.is_better(theirs, ours) for ours, theirs in pairs)
        assert shown[name]["Users worse off"] == f"{worse} of 6"
    strongest = min(FLOORS, key=lambda floor: metric.as_loss(fmean(final[floor].values())))
    page = (fitted / "report.html").read_text()
    assert f"simpler choices is {FLOORS[strongest]}." in page
    assert "`" not in page and "Pers." not in page


def assert_gives_the_predictions(model, folder, data, user):
    own, found = [row[0] == user for row in ROWS], fedpersonal.predict(folder, data)
    labels = json.loads((folder / "codebook.json").read_text())["labels"]
    wanted = torch.tensor([found[f"probability of {label}"] for label in labels]).T[own]
    outputs = model(fedpersonal.encode(folder, data)[own])
    torch.testing.assert_close(outputs.softmax(1), wanted, rtol=0, atol=1e-5)


def test_a_users_blend_is_a_plain_module(fitted, data):
    blended = [row["user"] for row in table(fitted / "selection.csv") if ";" in row["weights"]]
    user = next(user for user in ("007", "7", "NA") if user in blended)
    assert_gives_the_predictions(fedpersonal.load_model(fitted, user), fitted, data, user)


def test_test_rows_choose_nothing(fitted, tmp_path):
    splits = table(fitted / "splits.csv")
    rows = [
        [r[0], "9", *r[2:5], "tall"] if s["split"] == "test" else r
        for r, s in zip(ROWS, splits, strict=True)
    ]
    other = fit(write(tmp_path / "a.csv", rows), tmp_path / "fit", **COLUMNS)
    assert_same(saved_tensors(other), saved_tensors(fitted))


def test_a_fit_resumes_and_notices_changed_data(data, fitted, tmp_path):
    copy = write(tmp_path / "a.csv", ROWS)
    with (
        patch.object(selection.Selection, "_record", side_effect=KeyboardInterrupt),
        pytest.raises(KeyboardInterrupt),
    ):
        fit(copy, tmp_path / "fit", **COLUMNS)
    with pytest.raises(BadInputError, match="not a finished fit"):
        fedpersonal.predict(tmp_path / "fit", copy)
    folder = fit(copy, tmp_path / "fit", **COLUMNS)
    assert table(folder / "users.csv") == table(fitted / "users.csv")
    with pytest.raises(BadInputError, match="another copy"):
        fit(write(copy, ROWS[1:]), folder, **COLUMNS)


@pytest.mark.parametrize("settings", [[], [*NETWORKS[:2], "methods=[fine-tuned]"]])
def test_a_new_user_gets_the_shared_model_until_it_is_adapted(settings, data, tmp_path):
    folder = fit(data, tmp_path / "fit", *settings, **COLUMNS)
    flipped = [
        [*r[:5], "tall" if r[5] == "short" else "short"] for r in table_rows(["new"], 120, 1)
    ]
    later = write(tmp_path / "later.csv", [row[3::-1] for row in flipped[60:]], HEADER[3::-1])

    def accuracy_and_notes():
        found = fedpersonal.predict(folder, later)
        pairs = zip(found["prediction"], flipped[60:], strict=True)
        return fmean(label == row[5] for label, row in pairs), set(found["note"])

    (before, notes), files = accuracy_and_notes(), snapshot(folder)
    assert before < 0.4 and notes == {"unknown user: the shared model answered"}
    first = [*flipped[:60], ROWS[0], [*flipped[0][:5], "never seen"], *table_rows(["brief"], 2)]
    methods = fedpersonal.adapt(folder, write(tmp_path / "first.csv", first))
    assert set(methods) == {"new", "brief"} and methods["brief"] != "local"
    after, notes = accuracy_and_notes()
    assert after > 0.8 and notes == {""}
    assert snapshot(folder).items() > files.items()
    with pytest.raises(BadInputError, match="no row has a label"):
        fedpersonal.adapt(folder, later)


def test_regression_is_scored_in_the_labels_own_units(tmp_path):
    noise = random.Random(0).random
    rows = [
        [*r[:5], f"{1000 * (float(r[1]) + int(r[0])) + 30 * noise():.1f}"]
        for r in table_rows("123", 60)
    ]
    path = write(tmp_path / "a.csv", rows)
    folder = fit(path, tmp_path / "fit", "seeds=[0, 1]", **COLUMNS)
    predicted = fedpersonal.predict(folder, path)["prediction"]
    assert 1 < assert_reproduces(folder, predicted, [float(row[5]) for row in rows]) < 30**2
    scores = {
        (r["method"], r["user"]): float(r["value"])
        for r in table(folder / "users.csv")
        if r["seed"] == "0"
    }
    # Squared error is convex, so a blend's is at most the blend of its parts'.
    for user in "123":
        parts = Fitted(folder).shares(user).items()
        assert sum(share for _, share in parts) == pytest.approx(1)
        bound = sum(share * scores[method, user] for method, share in parts)
        assert scores["selected", user] <= 1.001 * bound


@pytest.mark.parametrize("settings", [[], [*NETWORKS[:2], "methods.ngram.order=3"]])
def test_histories_need_no_flags(settings, tmp_path):
    commands, histories = ["ls -l", "cd ..", "git status", "make", "vi"], {}
    for seed, name in enumerate(["ann.lee", "bo"]):
        histories[name] = random.Random(seed).sample(commands, 5) * 30 + ["exit"]
        (tmp_path / "in").mkdir(exist_ok=True)
        (tmp_path / "in" / name).write_text("\r\n".join(histories[name]))
    folder = fit(tmp_path / "in", tmp_path / "fit", *settings)
    found = fedpersonal.predict(folder, tmp_path / "in")
    following = [token for own in histories.values() for token in [*own[1:], ""]]
    assert assert_reproduces(folder, found["prediction"], following) == pytest.approx(29 / 30)
    assert found["after"] == [*histories["ann.lee"], *histories["bo"]] and "prediction 5" in found
    splits = [row["split"] for row in table(folder / "splits.csv")[:151]]
    assert splits == ["train"] * 96 + ["validation"] * 24 + ["test"] * 30 + ["unused"]


def test_prose_is_read_as_characters_or_words(tmp_path):
    (tmp_path / "a.txt").write_text(
        "Each line is new.\nAnd it has words.\n" + "No two are the same."
    )
    assert read(tmp_path).book.tokens == "characters"
    population = read(tmp_path, tokens="words", window=2, vocabulary=3)
    assert population.source.last_tokens()[:3] == ["Each", "line", "is"]
    assert (population.schema.input_shape, population.schema.outputs) == ((2,), 4)


def test_images_lie_in_folders_for_users_and_classes(tmp_path):
    chance = np.random.default_rng(0)
    for user, (label, channel), number in (
        (u, c, n) for u in "ab" for c in (("red", 0), ("blue", 2)) for n in range(12)
    ):
        pixels = chance.integers(0, 99, (9 + number, 12, 3), np.uint8)
        pixels[..., channel] += 150
        (tmp_path / "in" / user / label).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(
            tmp_path / "in" / user / label / f"{number}.{'png' if number % 2 else 'JPG'}"
        )
    settings = *NETWORKS[:2], "dataset.image_size=8", "methods.local.epochs=5"
    folder = fit(tmp_path / "in", tmp_path / "fit", *settings)
    found = fedpersonal.predict(folder, tmp_path / "in")
    assert (
        assert_reproduces(folder, found["prediction"], [f.split("/")[-2] for f in found["file"]])
        == 1
    )
    (tmp_path / "in/a/red/broken.png").write_text("no image")
    with pytest.raises(BadInputError, match=r"broken\.png cannot be read as an image"):
        read(tmp_path / "in")


@pytest.mark.parametrize(
    ("inputs", "kind", "shape"),
    [
        ([[n * n % 7, -1.5 * n] for n in range(9)], "table", (2,)),
        ([[n / 9] * 784 for n in range(9)], "images", (1, 28, 28)),
        (["to be or"] * 9, "tokens", (8,)),
    ],
)
def test_leafs_json_and_its_own_split(inputs, kind, shape, tmp_path):
    for part, rows in (("train", slice(6)), ("test", slice(6, 9)), ("all_data", slice(9))):
        users = {user: {"x": inputs[rows], "y": list("ababababa")[rows]} for user in ("a", "b")}
        (tmp_path / part).mkdir()
        (tmp_path / part / "all.json").write_text(
            json.dumps({"users": list(users), "user_data": users})
        )
    population = read(tmp_path)
    assert (population.book.kind, population.schema.input_shape) == (kind, shape)
    assert [list(map(len, own[1:])) for own in population.splits.values()] == [[5, 1, 3]] * 2


def test_new_rows_are_read_on_their_own_terms_and_doubts_are_noted(tmp_path):
    rows = [[r[0], r[1].replace(".", ","), *r[3::2]] for r in table_rows("ab", 60)]
    path = write(tmp_path / "a.csv", rows, ["person", "height", "city", "answer"], delimiter=";")
    folder = fit(path, tmp_path / "fit", *NETWORKS[:2], "methods=[afml]", **COLUMNS)
    own = [
        float(r["value"])
        for r in table(folder / "users.csv")
        if (r["method"], r["epochs"], r["metric"]) == ("afml", "5", "accuracy")
    ]
    assert fmean(own) > 0.7
    found = fedpersonal.predict(
        folder, write(tmp_path / "a", [["1.425", "PARIS"], ["1.425", "Oslo"]], ["height", "city"])
    )
    assert found["prediction"] == ["short"] * 2
    assert [note.count("unknown user") + note.count("`city`") for note in found["note"]] == [1, 2]


def test_a_token_too_rare_to_be_kept_is_tested_on_and_never_learned(tmp_path):
    (tmp_path / "ann").mkdir()
    (tmp_path / "ann/.zsh_history").write_text(
        "".join(f": 1700000000:0;{t}\n" for n in range(60) for t in ("ls", f"f{n}", "cd"))
    )
    population = read(tmp_path, vocabulary=2)
    someone = population.load(0)
    assert (population.source.users, population.book.labels[1:]) == (["ann"], ["cd", "ls"])
    assert set(someone.with_validation_rows_to_train().train.all.targets.tolist()) == {1, 2}
    assert set(someone.held_out.targets.tolist()) == {1, 2, UNKNOWN_LABEL}


def test_a_network_of_ones_own(data, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "my_nets.py").write_text(
        "import torch\ndef one(shape, outputs): return torch.nn.Linear(*shape, outputs)"
    )
    settings = *NETWORKS[:2], "model=my_nets:one", "methods=[local]"
    folder = fit(data, tmp_path / "fit", *settings, **COLUMNS)
    shared = fedpersonal.load_model(folder)
    assert type(shared) is torch.nn.Linear
    for network in (None, torch.nn.Linear(shared.in_features, shared.out_features)):
        model = fedpersonal.load_model(folder, "7", network=network)
        assert_gives_the_predictions(model, folder, data, "7")
    with pytest.raises(BadInputError, match="my_nets:two"):
        fit(data, tmp_path / "other", "model=my_nets:two", **COLUMNS)
    assert not (tmp_path / "other").exists()


def test_samples_move_only_when_asked_for(fitted, data, tmp_path):
    assert list(fitted.glob("sharing/*/ledger.csv")) == []
    methods = "methods=[{name: pl-rand, joint_steps: 5, budget: 9}]"
    folder = fit(data, tmp_path, *NETWORKS, methods, **COLUMNS)
    assert {r["method"] for r in table(folder / "users.csv")} == {
        "shared",
        "local",
        "pl-rand",
        "selected",
    }
    assert table(next(folder.glob("sharing/*/ledger.csv")))


def test_own_data_serves_an_experiment_and_shards(data, tmp_path):
    file = data.with_name("experiment.yaml")
    file.write_text(
        "dataset: {name: own, path: people.csv, user: person, label: answer, unseen_users: 2}\n"
        "methods: afml"
    )
    experiment = read_experiment(file)
    folder = run(tmp_path / "run", f"dataset={experiment.dataset.model_dump_json()}", "model=auto")
    assert {row["population"] for row in table(folder / "users.csv")} == {"seen", "unseen"}
    (node,) = write_shards(experiment, 1, tmp_path / "federation")
    shard, population = Shard(node / SHARD), read(data, **COLUMNS, unseen_users=2)
    shard.book = population.book
    assert content(shard) == content(population)


def test_the_methods_of_an_earlier_fit_are_ranked_with_a_failure_as_the_worst_score():
    scores = {"a": {"x": 0.6, "y": 1}, "b": {"x": 0.8, "y": 0}}
    accuracy, mse = (metrics_for(task, None)[0] for task in (Task.CLASSIFICATION, Task.REGRESSION))
    assert ranking(scores, accuracy) == ["a", "b"] and ranking(scores, mse) == ["b", "a"]
    assert ranking(scores | {"c": {"x": 0.9}}, accuracy) == ["a", "c", "b"]
