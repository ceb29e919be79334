"""A run folder holds a network's frozen weights once."""

import shutil

import pytest
import torch
from experiments.running import accuracy, assert_same_run, on_data, stopped_in_round
from helpers import history, run, saved_tensors, user_rows

from experiments import outside as module
from fedpersonal import load_model
from fedpersonal.errors import BadInputError

SETTINGS = [
    *on_data("blobs", "partly_frozen"),
    "methods=[fedavg-ft, ditto, {name: knn-per, after: fedavg-ft}, {name: local, epochs: 2}]",
    "save_personal_models=[seen]",
]


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    return run(tmp_path_factory.mktemp("run"), *SETTINGS)


def test_they_are_saved_once_and_never_sent(finished):
    (file,) = finished.glob("models/frozen-*")
    frozen = load_model(finished, method="ditto")[0].weight
    copies = [key for key, t in saved_tensors(finished, ".").items() if torch.equal(t, frozen)]
    assert copies == [f"models/{file.name}:0.weight"]
    trainable = 4 * (6 * 2 + 2)
    assert {line["bytes_up"] for line in history(finished)[:8]} == {4 * trainable}


def test_every_model_gives_its_score_from_a_folder_that_was_moved(finished, tmp_path):
    moved, dataset = shutil.copytree(finished, tmp_path / "moved"), module.blobs()
    logged = {(row["method"], row["user"]): float(row["value"]) for row in user_rows(moved)}
    assert len(logged) == 4 * 5
    for (method, user), value in logged.items():
        model = load_model(moved, user, method=method)
        assert accuracy(model, dataset.schema, dataset.by_id[user].held_out) == value


def test_a_resumed_run_uses_the_saved_ones_although_the_network_now_has_others(
    tmp_path, monkeypatch
):
    settings, build = [*SETTINGS, "methods=[fedavg-ft, knn-per]"], module.partly_frozen

    def another(shape, outputs):
        network = build(shape, outputs)
        network[0].weight.neg_()
        return network

    unbroken = run(tmp_path / "unbroken", *settings)
    with stopped_in_round(3):
        run(tmp_path / "run", *settings)
    monkeypatch.setattr(module, "partly_frozen", another)
    run(tmp_path / "run", *settings)
    assert user_rows(tmp_path / "run") == user_rows(unbroken)
    assert saved_tensors(tmp_path / "run").keys() == saved_tensors(unbroken).keys()


def test_a_missing_file_is_named_and_the_run_goes_on_once_it_is_back(finished, tmp_path):
    with stopped_in_round(3):
        run(tmp_path, *SETTINGS)
    (file,) = tmp_path.glob("models/frozen-*")
    content = file.read_bytes()
    file.unlink()
    message = f"{file.name} is missing.*holds the network's frozen weights"
    with pytest.raises(BadInputError, match=message):
        run(tmp_path, *SETTINGS)
    file.write_bytes(content)
    assert_same_run(run(tmp_path, *SETTINGS), finished)
    file.unlink()
    with pytest.raises(BadInputError, match=message):
        load_model(tmp_path, "user 0", method="ditto")
