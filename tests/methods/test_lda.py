from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers import assert_same, history, manifest, run, user_rows
from methods.summing import Summing, classes, normal, quantity, users_of
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.neighbors import KNeighborsClassifier

from fedpersonal import protocol
from fedpersonal.core.examples import Examples, TrainRows
from fedpersonal.errors import BadInputError
from fedpersonal.methods import Call
from fedpersonal.models.factory import build_network

WIDTH, CLASSES = 12, 6
SCHEMA = classes(WIDTH, CLASSES)
CENTERS = normal(CLASSES, WIDTH, seed=1)
# Rows vary far more in three directions than classes do, which hides the classes from a distance.
MIXING = (
    torch.diag(torch.tensor([5.0] * 3 + [0.4] * (WIDTH - 3)))
    @ torch.linalg.qr(normal(WIDTH, WIDTH, seed=2)).Q
)


def rows(labels, seed):
    return Examples(CENTERS[labels] + normal(*labels.shape, WIDTH, seed=seed) @ MIXING, labels)


def population(users=12, count=60, relabelled=0):
    labels = torch.randint(CLASSES, (users, count), generator=torch.Generator().manual_seed(0))
    inputs = rows(labels, 3).inputs
    for user in range(relabelled):
        labels[user] = (labels[user] + 1 + user) % CLASSES
    return users_of(inputs, labels)


def with_newcomer(users, train):
    return users | {"u": replace(users["t000"], train=TrainRows(train, len(train)))}


def head_of(federation, user, epochs=1):
    strategy = federation.strategy
    call = protocol.EXPORT, [Call(user)], strategy.shared_tensors(federation.shared)
    tensors = strategy.federation.call(*call, epochs=[epochs])[0].tensors
    return build_network(SCHEMA, 0, "linear-head").holding(tensors)


def accuracy(head, wanted, names=None):
    test = rows(torch.tensor(wanted).repeat(200), 9)
    targets = test.targets if names is None else torch.tensor(names).repeat(200)
    return float((head(test.inputs).argmax(1) == targets).float().mean())


def test_the_shared_head_is_discriminant_analysis_of_the_pooled_rows():
    users = population(4, 3000)
    head = head_of(Summing(SCHEMA, users).fit("lda", shrinkage=0.0, sharpness=1.0), "t000", 0)
    pooled, test = Examples.joined([u.train.all for u in users.values()]), normal(200, WIDTH)
    stock = LinearDiscriminantAnalysis().fit(pooled.inputs.numpy(), pooled.targets.numpy())
    chances = head(test).softmax(1).numpy()
    assert np.abs(chances - stock.predict_proba(test.numpy())).mean() < 0.005


def test_it_takes_one_round_of_everyone_however_users_are_spread():
    users = population(relabelled=5)
    users["t003"] = replace(users["t003"], train=TrainRows(users["t003"].train.all[:7], 1))
    heads = []
    for nodes in (1, 5):
        federation = Summing(SCHEMA, users, nodes).fit("lda", rounds=3, users_per_round=2)
        (counts,) = federation.result.train_metrics_clientapp.values()
        assert counts["users"] == len(users)
        heads.append(dict(head_of(federation, "t003").state_dict()))
    assert_same(*heads, 1e-3)


def test_others_covariance_helps_even_if_all_have_relabelled():
    users = with_newcomer(population(relabelled=12), rows(torch.tensor([0, 1, 2]), 5))
    ours = head_of(Summing(SCHEMA, users).fit("lda"), "u")
    alone = Summing(SCHEMA, users).fit("class-means")
    alone.strategy.make_models(["u"], {})
    assert accuracy(ours, [0, 1, 2]) > 0.95 > 0.75 > accuracy(alone.model_of("u"), [0, 1, 2])


def test_a_user_gets_unseen_classes_only_if_its_labels_are_the_shared_ones():
    own = rows(torch.tensor([0, 1, 2] * 2), 5)
    agrees, differs = (
        head_of(
            Summing(SCHEMA, with_newcomer(population(), train)).fit(
                "lda", sharpness=1.0, new_classes=3.0
            ),
            "u",
        )
        for train in (own, Examples(own.inputs, (own.targets + 3) % CLASSES))
    )
    assert accuracy(agrees, [3, 4, 5]) > 0.9
    assert accuracy(differs, [0, 1, 2], names=[3, 4, 5]) > 0.95


def test_many_rows_of_a_users_own_outweigh_the_shared_class():
    own, test = (rows(torch.tensor([0, 1] * 50), seed) for seed in (5, 6))
    moved = [each.inputs + (CENTERS[1] - CENTERS[0]) * 0.7 for each in (own, test)]
    federation = Summing(SCHEMA, with_newcomer(population(), own.with_inputs(moved[0]))).fit("lda")
    shared, personal = (head_of(federation, "u", epochs)(moved[1]).argmax(1) for epochs in (0, 1))
    assert (personal == test.targets).float().mean() > 0.95
    assert (shared == test.targets).float().mean() < 0.7


@pytest.mark.parametrize("count", [1, 2])
def test_users_with_next_to_no_rows_give_a_finite_head(count):
    head = head_of(Summing(SCHEMA, population(2, count)).fit("lda"), "t000")
    assert head(normal(5, WIDTH)).isfinite().all()


def test_class_means_are_nearest_by_cosine():
    users, test = population(1), normal(100, WIDTH)
    own = users["t000"].train.all
    means = torch.stack([own.inputs[own.targets == label].mean(0) for label in range(CLASSES)])
    stock = KNeighborsClassifier(1, metric="cosine").fit(means.numpy(), range(CLASSES))
    head = Summing(SCHEMA, users, 1).fit("class-means").model_of("t000")
    assert head(test).argmax(1).tolist() == stock.predict(test.numpy()).tolist()


def test_a_quantity_is_refused():
    with pytest.raises(BadInputError, match="need classes"):
        build_network(quantity(3), 0, "linear-head")


def test_an_experiment_runs_one_round_which_a_later_method_can_use(tmp_path):
    methods = "methods=[lda, {name: lda, label: again, after: lda}]"
    lines = history(run(tmp_path, methods, "users_per_round=100"))
    assert [(line["round"], line["users"]) for line in lines] == [(1, 12), (0, 0)]
    assert lines[0]["validation"] == lines[1]["validation"] > 0.7


@pytest.mark.parametrize("epsilon", [8, 1, 0.01])
def test_with_an_epsilon_it_is_one_release_and_never_far_below_a_user_alone(tmp_path, epsilon):
    users = "dataset={training_users: 60, validation_users: 0, unseen_users: 12, name: digits}"
    out = run(tmp_path, users, "methods=[lda, class-means]", f"privacy.epsilon={epsilon}")
    (release,) = manifest(out)["privacy"]["releases"]
    assert (release["steps"], release["sampling_rate"]) == (1, 1)
    unseen = [row for row in user_rows(out) if row["population"] == "unseen"]
    ours, alone = (
        np.mean([float(row["value"]) for row in unseen if (row["method"], row["epochs"]) == key])
        for key in [("lda", "1"), ("class-means", "")]
    )
    assert ours > alone - 0.03
