"""Proto-MAML and our own recipe, each against its definition."""

import pytest
import torch
from helpers import (
    Federation,
    examples,
    learner_of,
    network,
    split_network,
    user,
)
from methods.references import (
    update,
)
from sklearn.neighbors import NearestCentroid
from torch import nn
from torch.nn.functional import one_hot

from fedpersonal.core.examples import Examples
from fedpersonal.errors import BadInputError
from fedpersonal.methods.proto_maml import LastLayer, ProtoMAML
from fedpersonal.methods.proto_prior import PRIOR, prior_layer
from fedpersonal.schema import Schema, Task


def test_prototypes_classify_as_the_nearest_centroid():
    learner, rows, others = learner_of(split_network()), examples(30), examples(50, 1)
    weights = learner.network.weights()
    start = ProtoMAML(sharpness=0.1).inner_start(learner, weights, rows)
    answers = learner(start, others.inputs).argmax(1)
    own, new = (learner.encoder(weights, each.inputs).numpy() for each in (rows, others))
    assert answers.tolist() == NearestCentroid().fit(own, rows.targets).predict(new).tolist()


@pytest.mark.parametrize(
    ("method", "keys"),
    [("proto-maml", {}), ("proto-maml", {"adapt": "all"}), ("proto-prior", {"shared_weight": 0})],
)
def test_the_gradient_through_the_prototypes_matches_finite_differences(method, keys):
    learner, rows = learner_of(network()), user(0).train
    weights = learner.network.weights()
    if method == "proto-prior":  # zero logits hold the agreement, which has no gradient, fixed
        weights |= {
            PRIOR: torch.zeros(4).double(),
            "classifier.2.weight": torch.zeros(3, 5).double(),
        }

    def at(shift):
        moved = weights | {"encoder.1.weight": weights["encoder.1.weight"] + shift}
        return update(learner, moved, rows, name=method, **keys)

    direction = torch.randn(7, 4, generator=torch.Generator().manual_seed(0)).double()
    numeric = (at(1e-6 * direction).loss - at(-1e-6 * direction).loss) / 2e-6
    along = (at(0).tensors["encoder.1.weight"] * direction).sum()
    assert abs(numeric) > 1e-4 and float(along) == pytest.approx(float(numeric), rel=1e-5)


@pytest.mark.parametrize(("names", "trust"), [([0, 1, 2], 2.0), ([1, 2, 0], 0.5)])
def test_the_shared_layer_is_used_under_the_users_own_names_for_the_classes(names, trust):
    layer, features = nn.Linear(3, 3), torch.eye(3).repeat(4, 1)
    prior = torch.tensor([1e-9, 2.0, 0.5, 8.0]).log()
    weights = {"weight": 20 * torch.eye(3), "bias": torch.zeros(3), PRIOR: prior}
    learner, labels = (
        learner_of(layer, Schema(Task.CLASSIFICATION, (3,), 3)),
        torch.tensor(names).repeat(4),
    )
    last = LastLayer.on(learner, weights, Examples(features, labels))
    matrix, _ = prior_layer(weights, last, last.labels)
    expected = trust * 20 * one_hot(torch.tensor(names)).T.float()
    torch.testing.assert_close(matrix, expected, atol=1e-3, rtol=0)


def test_a_network_must_end_in_a_dense_layer_that_trains():
    softmax, frozen = nn.Sequential(nn.Linear(4, 3), nn.Softmax(1)).double(), split_network()
    frozen.classifier.weight.requires_grad_(False)
    for learner in map(learner_of, (softmax, frozen)):
        with pytest.raises(BadInputError, match="last layer"):
            LastLayer.on(learner, learner.network.weights(), examples(1))


def test_without_a_bias_prototypes_classify_by_their_angle():
    model, rows, others = split_network(), examples(30), examples(50, 1)
    model.classifier.bias = None
    learner = learner_of(model)
    weights = learner.network.weights()
    answers = learner(ProtoMAML().inner_start(learner, weights, rows), others.inputs).argmax(1)
    own, new = (learner.encoder(weights, each.inputs) for each in (rows, others))
    means = torch.stack([own[rows.targets == k].mean(0) for k in range(3)])
    assert answers.tolist() == torch.cosine_similarity(new[:, None], means, 2).argmax(1).tolist()


@pytest.mark.usefixtures("made_up_flops")
@pytest.mark.parametrize("method", ["proto-maml", "proto-prior"])
def test_a_frozen_bias_stays_while_the_rest_trains(method):
    model = split_network()
    model.classifier.bias.requires_grad_(False)
    federation = Federation(model=model)
    trained = federation.start(method)
    moved = {name for name, first in federation.initial.items() if not first.equal(trained[name])}
    assert "encoder.0.weight" in moved and "classifier.bias" not in moved
