"""Methods, metrics, data sets, networks and aggregators from outside the package."""

import json
from collections import defaultdict

import pytest
from experiments.running import assert_same_run, on_data, outside, stopped_in_round
from helpers import TINY, assert_same, history, manifest, run, saved_tensors, user_rows

import fedpersonal
from experiments import outside as module
from fedpersonal.config.files import read_experiment
from fedpersonal.errors import BadInputError

PARTS = {
    "methods": "Halved",
    "metrics": "ERROR_RATE",
    "datasets": "blobs",
    "networks": "linear",
    "aggregators": "Halving",
}


def naming(methods, metrics, datasets, networks, aggregators):
    return [
        f"methods=[{{name: '{methods}', label: ours}}]",
        f"evaluation.metrics=['{metrics}']",
        f"dataset={{name: '{datasets}', users: 6}}",
        f"model={{name: '{networks}'}}",
        f"aggregator={{name: '{aggregators}', share: 0.25}}",
    ]


BY_PATH = {kind: outside(name) for kind, name in PARTS.items()}


def values(folder):
    return [float(row["value"]) for row in user_rows(folder)]


def weights(folder):
    return [tensor.flatten().tolist() for tensor in saved_tensors(folder, "checkpoints").values()]


@pytest.fixture(scope="module")
def by_path(tmp_path_factory):
    return run(tmp_path_factory.mktemp("by path"), *naming(**BY_PATH))


@pytest.fixture
def installed(tmp_path, monkeypatch):
    folder = tmp_path / "site/theirs-1.0.dist-info"
    folder.mkdir(parents=True)
    (folder / "METADATA").write_text("Metadata-Version: 2.1\nName: theirs\nVersion: 1.0\n")
    (folder / "entry_points.txt").write_text(
        "".join(
            f"[fedpersonal.{kind}]\ntheirs = {path}\nstale = gone:thing\n"
            for kind, path in BY_PATH.items()
        )
    )
    monkeypatch.syspath_prepend(folder.parent)


def test_all_five_kinds_are_named_by_path(by_path):
    rows = user_rows(by_path)
    assert {(row["method"], row["metric"]) for row in rows} == {("ours", outside("ERROR_RATE"))}
    assert {row["user"] for row in rows} == {f"user {at}" for at in range(6)}
    assert fedpersonal.load_model(by_path).weight.shape == (2, 3)
    imports = read_experiment(by_path / "config.yaml").imports
    assert set(imports) == set(BY_PATH.values()) - {outside("blobs")}  # a node has its shard


def test_the_method_and_the_aggregator_both_take_effect(by_path, tmp_path):
    same = "methods=[{name: fedavg-ft, label: ours, server_rate: 0.125}]", "aggregator=mean"
    built_in = run(tmp_path, *naming(**BY_PATH), *same)
    assert_same(saved_tensors(by_path), saved_tensors(built_in), 1e-6)


def test_all_five_kinds_come_from_entry_points(by_path, installed, tmp_path):
    folder = run(tmp_path / "run", *naming(**dict.fromkeys(PARTS, "theirs")))
    assert {row["metric"] for row in user_rows(folder)} == {"theirs"}
    assert (values(folder), weights(folder)) == (values(by_path), weights(by_path))
    assert fedpersonal.load_model(folder).weight.shape == (2, 3)


@pytest.mark.parametrize("kind", PARTS)
@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("thiers", "unknown name `thiers`; did you mean `theirs`.* or package.module:name"),
        ("stale", "cannot import `stale` .*No module named 'gone'"),
        ("nowhere:thing", "cannot import `nowhere:thing` .*installed, or lie in the working dir"),
        (outside("nothing"), "cannot import .*has no attribute 'nothing'"),
    ],
    ids=["misspelt", "stale", "no module", "no attribute"],
)
def test_a_wrong_name_is_refused_before_anything_is_written(
    kind, name, message, installed, tmp_path
):
    with pytest.raises(BadInputError, match=message) as raised:
        run(tmp_path / "run", *naming(**BY_PATH | {kind: name}))
    assert "\n" not in str(raised.value) and not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("override", "message"),
    [
        (f"methods=['{outside('Halving')}']", "is not a subclass of Method"),
        (f"methods=['{outside('linear')}']", "is not a subclass of Method"),
        (f"methods=[{{name: '{outside('Halved')}', mu: 1}}]", "unknown key `mu`"),
        (f"aggregator={outside('Halved')}", "is not a subclass of Aggregator"),
        (f"evaluation.metrics={outside('linear')}", "is not a Metric; define it as"),
        (f"dataset={outside('Halving')}", "must return a .*FederatedDataset.* gave a Halving"),
        (f"dataset={outside('ERROR_RATE')}", "failed .*not a callable"),
        ("dataset.user=3", "failed .*unexpected keyword argument 'user'"),
        (f"model={outside('blobs')}", r"must take \(input_shape, outputs\)"),
        (f"dataset={outside('blobs_in_parts')}", "several inputs need a network of your own"),
    ],
)
def test_a_wrong_kind_is_refused_before_anything_is_written(override, message, tmp_path):
    with pytest.raises(BadInputError, match=message):
        run(tmp_path / "run", *on_data("blobs"), override)
    assert not (tmp_path / "run").exists()


def test_a_loaders_option_can_be_swept(tmp_path):
    folder = run(tmp_path, *on_data("blobs"), "sweep.dataset.users=[4, 6]")
    users = defaultdict(set)
    for row in user_rows(folder):
        users[row["dataset.users"]].add(row["user"])
    assert {count: len(own) for count, own in users.items()} == {"4": 4, "6": 6}


def test_a_loader_that_takes_a_seed_gets_each_one_and_its_run_resumes(tmp_path):
    def of_seed(folder, seed):
        return [row["value"] for row in user_rows(folder) if row["seed"] == seed]

    settings = *on_data("seeded_blobs"), "seeds=[0, 1]"
    seeded = run(tmp_path / "seeded", *settings)
    fixed = run(tmp_path / "fixed", *on_data("blobs"), "seeds=[0, 1]")
    assert of_seed(seeded, "0") == of_seed(fixed, "0") != []
    assert of_seed(seeded, "1") != of_seed(fixed, "1")
    with stopped_in_round(3):
        run(tmp_path / "resumed", *settings)
    assert_same_run(run(tmp_path / "resumed", *settings), seeded)


@pytest.mark.parametrize("status", ["finished", "interrupted"])
def test_a_folder_of_other_rows_is_refused(status, tmp_path, monkeypatch):
    about = manifest(run(tmp_path, *on_data("blobs"), "rounds=1")) | {"status": status}
    (tmp_path / "run.json").write_text(json.dumps(about))
    monkeypatch.setattr(module, "blobs", lambda: module.seeded_blobs(1))
    with pytest.raises(BadInputError, match="begun on another copy"):
        run(tmp_path, *on_data("blobs"), "rounds=1")


def test_inputs_in_a_dictionary_train_as_one_tensor_does(tmp_path):
    both = "methods=[fedavg-ft, fedmaml, local, nearest]"
    parts = run(tmp_path / "parts", *on_data("blobs_in_parts", "InParts"), both)
    whole = run(tmp_path / "whole", *on_data("blobs", "linear"), both)
    assert values(parts) == values(whole) != []
    assert all(not line["failed"] for line in history(parts))
    assert fedpersonal.load_model(parts, method="fedmaml").layer.weight.shape == (2, 3)


def test_the_settings_name_what_a_node_must_allow():
    start = f"methods=[{{name: knn-per, start: '{outside('Halved')}'}}]"
    assert read_experiment(None, [*TINY, start]).imports == [outside("Halved")]
    assert read_experiment(None, [*TINY, "evaluation.metrics=[top-3, Macro F1]"]).imports == []
