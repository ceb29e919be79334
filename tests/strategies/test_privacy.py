"""Inside Flower's differential-privacy wrappers and mods."""

from itertools import product

import pytest
import torch
from flwr.clientapp import ClientApp
from flwr.clientapp.mod import LocalDpMod, adaptiveclipping_mod, fixedclipping_mod
from flwr.serverapp import strategy as flower
from helpers import assert_same, distance, matrix
from strategies.apps import grid_of, network, one_user, ordinary_app, spoilt, start, weights

import fedpersonal
from fedpersonal import BadInputError, protocol
from fedpersonal.clients import UserData
from fedpersonal.core.tensors import descend, norm
from fedpersonal.errors import RunFailedError
from fedpersonal.methods import Call
from fedpersonal.runtime.inline import InlineGrid
from fedpersonal.strategies import AFML, AdvPL, FedAvgFT, FedMAML, FedPerMeta, PersonalizedStrategy

pytestmark = pytest.mark.usefixtures("made_up_flops")

NORM = 0.01
WRAPPERS = {
    flower.DifferentialPrivacyServerSideFixedClipping: [],
    flower.DifferentialPrivacyServerSideAdaptiveClipping: [],
    flower.DifferentialPrivacyClientSideFixedClipping: [fixedclipping_mod],
    flower.DifferentialPrivacyClientSideAdaptiveClipping: [adaptiveclipping_mod],
}
SERVER_SIDE, _, CLIENT_SIDE, _ = WRAPPERS
every_wrapper = pytest.mark.parametrize("wrapper", WRAPPERS)


def wrapped(strategy, wrapper=SERVER_SIDE, noise=0.0, users=3):
    clipping = {"clipping_norm": NORM}
    if "Adaptive" in wrapper.__name__:
        clipping = {"initial_clipping_norm": NORM, "clipped_count_stddev": 1.0}
    return wrapper(strategy, noise_multiplier=noise, num_sampled_clients=users, **clipping)


def change(result):
    return descend(weights(result), network().state_dict(), 1)


@every_wrapper
@pytest.mark.parametrize("kind", [FedAvgFT, FedPerMeta])
def test_inside_a_wrapper_each_user_is_clipped_and_counts_the_same(wrapper, kind):
    def alone(partition):
        def data(context):
            own = one_user(context)
            return UserData(own.train, trains=context.node_config["partition-id"] == partition)

        own = change(start(kind(), grid_of(data=data)))
        return {name: tensor * NORM / norm(own) for name, tensor in own.items()}

    grid, strategy = grid_of(privacy_mods=WRAPPERS[wrapper]), kind()
    result = start(wrapped(strategy, wrapper), grid)
    each = [alone(partition) for partition in range(3)]
    assert_same(change(result), {n: sum(own[n] for own in each) / 3 for n in each[0]}, 1e-6)
    assert "train_loss" not in result.train_metrics_clientapp[1]
    assert result.evaluate_metrics_clientapp == {} == strategy.personalize(grid, result.arrays)


@every_wrapper
def test_so_is_each_ordinary_client(wrapper):
    grid = InlineGrid(ordinary_app(WRAPPERS[wrapper]), 3)
    result = start(wrapped(FedAvgFT(ordinary_clients=True), wrapper), grid)
    assert norm(change(result)) == pytest.approx(NORM, rel=1e-3)
    assert "loss" not in result.train_metrics_clientapp[1]


def test_the_noise_arrives_whole():
    result = start(wrapped(FedAvgFT(), noise=3000.0), grid_of())
    values = torch.cat([tensor.flatten() for tensor in change(result).values()])
    assert values.std() == pytest.approx(3000 * NORM / 3, rel=0.6)


def test_a_missing_user_gives_the_others_no_more_weight():
    grid = InlineGrid(ordinary_app(count=lambda partition: -1 if partition else 5), 3)
    result = start(wrapped(FedAvgFT(ordinary_clients=True, quorum=0)), grid)
    assert norm(change(result)) == pytest.approx(NORM / 3, rel=1e-3)


def test_private_cohorts_cannot_be_foreseen():
    results = [
        weights(start(wrapped(FedAvgFT(), users=1), grid_of(nodes=9), rounds=8)) for _ in "ab"
    ]
    assert distance(*results) > 0


def two_users(context):
    return {f"{context.node_id}{letter}": one_user(context) for letter in "ab"}


@pytest.mark.parametrize("wrapper", matrix(WRAPPERS, lambda wrapper: wrapper is SERVER_SIDE))
@pytest.mark.parametrize(
    ("kind", "settings", "keywords", "message"),
    [
        (FedMAML, {}, {}, "gradients, not weights"),
        (AFML, {}, {}, "gradients, not weights"),
        (AdvPL, {}, {}, "moves raw samples"),
        (AdvPL, {"start": "fedavg-ft"}, {}, "moves raw samples"),
        (FedAvgFT, {}, {"data": two_users}, "a node has several users"),
        (FedAvgFT, {}, {"nodes": 2}, "only 2 users can train"),
        (FedAvgFT, {}, {"model": network(normed=True)}, "in place of BatchNorm"),
        (FedAvgFT, {"users_per_round": 2}, {}, "the noise is for 3"),
        (FedAvgFT, {"server_rate": 2.0}, {}, "outgrows the noise"),
        (FedAvgFT, {"reptile_after": 1}, {}, "Adam would remember"),
        (FedAvgFT, {"evaluate_every": 1}, {}, "scores get no noise"),
    ],
)
def test_what_would_not_be_private_is_refused(wrapper, kind, settings, keywords, message):
    with pytest.raises(BadInputError, match=f"not be differentially private: .*{message}"):
        start(wrapped(kind(**settings), wrapper), grid_of(**keywords), keywords.get("model"))


def test_a_client_side_wrapper_without_its_mod_releases_nothing():
    with pytest.raises(RunFailedError, match="not clipped; its ClientApp needs the wrapper's mod"):
        start(wrapped(FedAvgFT(), CLIENT_SIDE), grid_of())
    with pytest.raises(RunFailedError, match="as `privacy_mods`, not to the whole ClientApp"):
        start(wrapped(FedAvgFT(), CLIENT_SIDE), grid_of(app=ClientApp(mods=[fixedclipping_mod])))


def test_a_node_with_local_privacy_sends_nothing_but_its_noised_weights():
    grid = grid_of(privacy_mods=[LocalDpMod(NORM, sensitivity=10.0, epsilon=10.0, delta=0.1)])
    strategy = FedAvgFT()
    result = start(strategy, grid)
    assert norm(change(result)) > 100 * NORM and not result.evaluate_metrics_clientapp
    assert {strategy.directory.info(name).train_rows for name in "012"} == {2}
    for task, private in product([protocol.EVALUATE, protocol.EXPORT], [False, True]):
        (answer,) = strategy.federation.call(
            task, [Call("0")], weights(result), epochs=[1], private=private
        )
        assert "privacy mods would not cover" in answer.error and not answer.tensors
    for other in (FedMAML(), AdvPL()):
        with pytest.raises(BadInputError, match="not be differentially private"):
            start(other, grid)


@every_wrapper
def test_one_failing_user_does_not_void_a_private_round(wrapper):
    grid = grid_of(data=spoilt, privacy_mods=WRAPPERS[wrapper])
    result = start(wrapped(FedAvgFT(), wrapper), grid)
    assert result.train_metrics_clientapp[1]["left_out"] == 1
    assert 0 < norm(change(result)) <= 2 / 3 * NORM * 1.001


@pytest.mark.parametrize("wrapper", [SERVER_SIDE, CLIENT_SIDE])
@pytest.mark.parametrize("method", ["fedper", "fedrep", "ditto"])
def test_personal_state_stays_home_and_the_shared_part_is_clipped(method, wrapper, tmp_path):
    def alone(partition):
        def data(context):
            own = one_user(context)
            return UserData(own.train, trains=context.node_config["partition-id"] == partition)

        strategy = PersonalizedStrategy(method, evaluate_epochs=0)
        grid = grid_of(data=data, state_dir=tmp_path / "alone")
        result = start(strategy, grid)
        strategy.personalize(grid, result.arrays)
        model = fedpersonal.load_model(tmp_path / "alone", str(partition), network=network())
        own = change(result)
        return {name: tensor * NORM / norm(own) for name, tensor in own.items()}, model

    grid = grid_of(privacy_mods=WRAPPERS[wrapper], state_dir=tmp_path / "private")
    strategy = PersonalizedStrategy(method, evaluate_epochs=0)
    result = start(wrapped(strategy, wrapper), grid)
    assert strategy.personalize(grid, result.arrays) == {}
    mean = dict.fromkeys(change(result), 0)
    for partition in range(3):
        own, expected = alone(partition)
        mean = {name: mean[name] + own[name] / 3 for name in mean}
        model = fedpersonal.load_model(tmp_path / "private", str(partition), network=network())
        torch.testing.assert_close(model.classifier.weight, expected.classifier.weight)
        assert not torch.allclose(model.classifier.weight, network().classifier.weight)
    assert_same(change(result), mean, 1e-6)
    assert (change(result)["classifier.weight"].abs().max() > 1e-6) == (method == "ditto")


@pytest.mark.parametrize(
    ("method", "schedule", "message"),
    [
        ("fedavg-ft", {"aggregator": "strategies.test_aggregators:Median"}, "remove `aggregator`"),
        ("knn-per", {}, "this method does more"),
    ],
)
def test_nor_is_another_aggregator_or_more_than_rounds(method, schedule, message):
    with pytest.raises(BadInputError, match=f"not be differentially private: .*{message}"):
        start(wrapped(PersonalizedStrategy(method, **schedule)), grid_of())
