"""The rivals and our own recipe, each against its definition."""

import pytest
import torch
from helpers import (
    SCHEMAS,
    Federation,
    assert_same,
    distance,
    examples,
    network,
    run,
    saved_tensors,
    split_network,
    user,
    user_rows,
)
from sklearn.ensemble import ExtraTreesRegressor
from sklearn.neighbors import KNeighborsClassifier, NearestCentroid
from torch import nn
from torch.nn.functional import cross_entropy, one_hot

from fedpersonal import load_model, protocol
from fedpersonal.clients.forest import Planting
from fedpersonal.config.personal import ForestSettings
from fedpersonal.config.registry import METHODS, parse_method
from fedpersonal.core.examples import Examples
from fedpersonal.core.jitter import jittered
from fedpersonal.core.last_layer import features_and_outputs
from fedpersonal.core.learner import Learner
from fedpersonal.core.memory import Remembering
from fedpersonal.core.prototypes import PRIOR, PriorHead, Seen, prototype_head
from fedpersonal.errors import BadInputError
from fedpersonal.report.results import read_results
from fedpersonal.schema import Schema, Task

ONE_STEP = {"local_epochs": 1, "local_rate": 0.3}


def model_of(federation, weights, name, epochs=0, server_round=99):
    shared = federation.strategy.shared_tensors(weights)
    ask = federation.strategy.ask
    return ask(protocol.EXPORT, server_round, [name], shared, 60, epochs=[epochs])[1][name]


def stepped(weights, rows, rate, part="", pull=None):
    """One step of plain torch on the tensors whose names start with `part`."""
    model = split_network()
    model.load_state_dict(weights)
    loss = cross_entropy(model(rows.inputs), rows.targets)
    for name, tensor in model.named_parameters() if pull else ():
        loss = loss + pull[0] / 2 * (tensor - pull[1][name]).square().sum()
    loss.backward()
    return {
        name: (tensor - rate * tensor.grad * name.startswith(part)).detach()
        for name, tensor in model.named_parameters()
    }


@pytest.mark.parametrize(
    ("method", "keys", "parts"),
    [("fedper", {}, [""]), ("fedrep", {"head_epochs": 2}, ["classifier"] * 2 + ["encoder"])],
)
def test_each_user_keeps_its_own_classifier_and_the_encoders_are_averaged(method, keys, parts):
    users = {"t0": user(0), "t1": user(1), "unseen": user(2)}
    federation = Federation(users, split_network(), nodes=1)
    trained = federation.start(method, 3, **ONE_STEP, **keys)
    own = dict.fromkeys(["t0", "t1"], federation.initial)
    for _ in range(3):
        for name in own:
            for part in parts:
                own[name] = stepped(own[name], users[name].train.all, 0.3, part)
        mean = {k: (own["t0"][k] + own["t1"][k]) / 2 for k in trained if k.startswith("encoder")}
        own = {name: weights | mean for name, weights in own.items()}
    for name, expected in (own | {"unseen": federation.initial | mean}).items():
        assert_same(model_of(federation, trained, name), expected, 1e-12)


def test_fedbabu_trains_the_encoder_under_one_fixed_classifier():
    federation = Federation({"t0": user(0)}, split_network())
    expected = stepped(federation.initial, user(0).train.all, 0.3, "encoder")
    assert_same(federation.start("fedbabu", **ONE_STEP), expected, 1e-12)

    model = split_network()
    nn.init.zeros_(model.classifier.weight)
    first, later = (Federation({"t0": user(0)}, model).start("fedbabu", n) for n in (1, 3))
    head = first["classifier.weight"]
    assert torch.allclose(head @ head.T, torch.eye(3).double())
    assert torch.equal(head, later["classifier.weight"]) and distance(first, later) > 0


def test_ditto_is_fedavg_and_a_personal_model_that_is_pulled_to_it():
    federation, rows = Federation({"t0": user(0)}, split_network()), user(0).train.all
    trained = federation.start("ditto", 3, **ONE_STEP, finetune_rate=0.2, pull=0.7)
    shared = own = federation.initial
    for _ in range(3):
        shared, own = stepped(shared, rows, 0.3), stepped(own, rows, 0.2, pull=(0.7, shared))
    assert_same(trained, shared, 1e-12)
    assert_same(model_of(federation, trained, "t0"), own, 1e-12)
    further = stepped(own, rows, 0.2, pull=(0.7, shared))
    assert_same(model_of(federation, trained, "t0", epochs=1), further, 1e-12)


@pytest.mark.parametrize("method", ["fedper", "ditto"])
def test_seen_users_are_scored_with_their_state_of_the_chosen_round(method, tmp_path):
    keys = f"methods=[{{name: {method}, local_rate: 0.7}}]", "evaluation.every=1", "runtime.nodes=2"
    long = run(tmp_path / "long", *keys, "rounds=12", "save_personal_models=[seen]")
    chosen = read_results(long).manifest.cells[0].chosen_round
    short = run(tmp_path / "short", *keys, f"rounds={chosen}", "save_personal_models=[seen]")
    assert chosen < 12
    assert_same(saved_tensors(long), saved_tensors(short))


def test_prototypes_classify_as_the_nearest_centroid():
    learner, rows, others = (
        Learner(split_network(), Task.CLASSIFICATION),
        examples(30),
        examples(50, 1),
    )
    weights = dict(learner.module.state_dict())
    answers = learner(weights | prototype_head(learner, weights, rows, 0.1), others.inputs).argmax(
        1
    )
    own, new = (learner.encoder(weights, each.inputs).numpy() for each in (rows, others))
    assert answers.tolist() == NearestCentroid().fit(own, rows.targets).predict(new).tolist()


@pytest.mark.parametrize(
    ("method", "keys"),
    [("proto-maml", {}), ("proto-maml", {"adapt": "all"}), ("proto-prior", {"shared_weight": 0})],
)
def test_the_gradient_through_the_prototypes_matches_finite_differences(method, keys):
    learner, rows = Learner(network(), Task.CLASSIFICATION), user(0).train
    settings = parse_method({"name": method, "clip_norm": None, **keys})
    client, weights = (
        METHODS[method].load("clients")(settings, learner, 1),
        learner.module.state_dict(),
    )
    if method == "proto-prior":  # zero logits hold the agreement, which has no gradient, fixed
        weights |= {
            PRIOR: torch.zeros(4).double(),
            "classifier.2.weight": torch.zeros(3, 5).double(),
        }

    def update(shift):
        moved = weights | {"encoder.1.weight": weights["encoder.1.weight"] + shift}
        return client.update(learner.working_copy(moved), rows, torch.Generator())

    direction = torch.randn(7, 4, generator=torch.Generator().manual_seed(0)).double()
    slope = (update(1e-6 * direction).loss - update(-1e-6 * direction).loss) / 2e-6
    along = (update(0).tensors["encoder.1.weight"] * direction).sum()
    assert abs(slope) > 1e-4 and float(along) == pytest.approx(float(slope), rel=1e-5)


@pytest.mark.parametrize(("names", "trust"), [([0, 1, 2], 2.0), ([1, 2, 0], 0.5)])
def test_the_shared_layer_is_used_under_the_users_own_names_for_the_classes(names, trust):
    layer, features = nn.Linear(3, 3), torch.eye(3).repeat(4, 1)
    prior = torch.tensor([1e-9, 2.0, 0.5, 8.0]).log()
    weights = {"weight": 20 * torch.eye(3), "bias": torch.zeros(3), PRIOR: prior}
    learner, labels = Learner(layer, Task.CLASSIFICATION), torch.tensor(names).repeat(4)
    seen = Seen.by(learner, weights, Examples(features, labels))
    matrix, _ = PriorHead(learner, weights)(seen, seen.labels)
    expected = trust * 20 * one_hot(torch.tensor(names)).T.float()
    torch.testing.assert_close(matrix, expected, atol=1e-3, rtol=0)


def test_a_network_must_end_in_a_dense_layer():
    model = nn.Sequential(nn.Linear(4, 3), nn.Softmax(1))
    with pytest.raises(BadInputError, match="last layer"):
        features_and_outputs(model, lambda: model(torch.ones(1, 4)))


def test_knn_per_mixes_the_network_with_the_neighbours_vote():
    base, rows, new = split_network(), examples(30), examples(9, 1).inputs
    model = Remembering(base, nearest=4, bandwidth=0.5)
    model.remember(rows, rows[:0])
    model.share.fill_(0.25)
    with torch.no_grad():
        knn = KNeighborsClassifier(4, weights=lambda d: torch.tensor(-d / 0.5).exp().numpy())
        votes = knn.fit(base.encoder(rows.inputs), rows.targets).predict_proba(base.encoder(new))
        expected = 0.75 * base(new).softmax(1) + 0.25 * torch.tensor(votes)
        torch.testing.assert_close(model(new).exp(), expected)


def test_knn_per_after_fedavg_equals_its_own_start_and_its_models_load(tmp_path):
    methods = (
        "methods=[{name: fedavg-ft}, {name: knn-per, label: after, after: fedavg-ft}, knn-per]"
    )
    folder = run(tmp_path, methods, "save_personal_models=[unseen]")
    after, own = (
        [row["value"] for row in user_rows(folder) if row["method"] == label]
        for label in ("after", "knn-per")
    )
    assert after == own and len(own) == 17
    assert len(load_model(folder, "unseen-000", method="knn-per").keys) >= 4


def test_a_forest_predicts_as_scikit_learns_trees_do():
    rows, new = examples(60, dtype=torch.float32), examples(40, 1, dtype=torch.float32).inputs
    targets = rows.inputs.sum(1)
    theirs = ExtraTreesRegressor(7, random_state=0).fit(rows.inputs, targets)
    method = Planting(ForestSettings(), network(), Schema(Task.REGRESSION, (4,), 1))
    ours = method.model({}, method._as_tensors([each.tree_ for each in theirs.estimators_], None))
    assert ours(new)[:, 0].tolist() == pytest.approx(theirs.predict(new).tolist(), abs=1e-5)

    method = Planting(ForestSettings(trees=5), network(), SCHEMAS["mlp"])
    rows = rows[(rows.targets != 1).nonzero()[:, 0]]
    grown = method.model({}, method.train({}, rows, rows[:0], None))
    assert torch.equal(grown(rows.inputs).argmax(1), rows.targets)


def test_jitter_gives_every_shift_and_its_mirror_and_nothing_else():
    image = torch.arange(25.0).view(1, 1, 5, 5)
    moved = jittered(image.expand(400, -1, -1, -1), 1, True, torch.Generator().manual_seed(0))
    crops = [image[0, 0, y : y + 3, x : x + 3] for y in range(3) for x in range(3)]
    expected = {str(each.tolist()) for crop in crops for each in (crop, crop.flip(1))}
    assert {str(each[0, 1:4, 1:4].tolist()) for each in moved} == expected


@pytest.mark.parametrize("method", ["fedmaml", "proto-maml"])
@pytest.mark.parametrize("adapt", ["all", "head"])
def test_training_takes_the_same_inner_steps_as_personalizing(method, adapt):
    learner, rows = Learner(network(), Task.CLASSIFICATION), user(0).train
    settings = parse_method({"name": method, "adapt": adapt, "loss_after_epochs": 1})
    client = METHODS[method].load("clients")(settings, learner, 1)
    weights = learner.working_copy(learner.module.state_dict())
    adapted = next(client.personalize(weights, rows.support, torch.Generator()))
    loss = client.update(weights, rows, torch.Generator()).loss
    torch.testing.assert_close(loss, learner.loss(adapted, rows.query))


def test_ngram_mix_is_the_stated_share_of_the_network_and_of_the_users_counts():
    base, rows = network("lstm", torch.float32), examples(9, kind="lstm")
    settings = parse_method({"name": "ngram-mix", "order": 1, "network_share": 0.25})
    method = METHODS["ngram-mix"].load("clients")(settings, base, SCHEMAS["lstm"])
    model = method.model(base.state_dict(), method.train(base.state_dict(), rows, rows[:0], None))
    counted = rows.targets.flatten().bincount() + 1  # each of the six tokens has occurred
    expected = 0.25 * base(rows.inputs).softmax(-1) + 0.75 * counted / counted.sum()
    torch.testing.assert_close(model(rows.inputs).exp(), expected)
