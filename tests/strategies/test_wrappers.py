"""What Flower's privacy wrappers and mods get wrong by themselves."""

import math

import numpy as np
import pytest
import torch
from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.client.mod import secagg_mod, secaggplus_mod
from flwr.clientapp import ClientApp
from flwr.clientapp.mod import LocalDpMod
from helpers import distance
from strategies.apps import grid_of, network, one_user, ordinary_app, start, weights
from strategies.test_privacy import NORM, SERVER_SIDE, WRAPPERS, change, every_wrapper, wrapped
from torch import nn

from fedpersonal import BadInputError, protocol
from fedpersonal.clients import UserData
from fedpersonal.core.tensors import norm
from fedpersonal.errors import RunFailedError
from fedpersonal.runtime.inline import InlineGrid
from fedpersonal.strategies import FedAvgFT, PersonalizedStrategy

pytestmark = pytest.mark.usefixtures("made_up_flops")

adaptive = pytest.mark.parametrize("wrapper", [w for w in WRAPPERS if "Adaptive" in w.__name__])
LOCAL = [LocalDpMod(NORM, sensitivity=1.0, epsilon=10.0, delta=0.1)]


def ordinary(wrapper, reply):
    """`reply` maps a partition and the arrays to what that client sends."""
    app = ClientApp()

    @app.train(mods=WRAPPERS[wrapper])
    def train(message, context):
        state = dict(message.content["arrays"].to_torch_state_dict())
        arrays = ArrayRecord(reply(context.node_config["partition-id"], state))
        metrics = MetricRecord({"num-examples": 5})
        return Message(RecordDict({"arrays": arrays, "metrics": metrics}), reply_to=message)

    return InlineGrid(app, 3)


def moved(state, by):
    return {name: tensor + by for name, tensor in state.items()}


@adaptive
@pytest.mark.parametrize(("first", "target", "clipped"), [(1e-3, 0.5, 1), (1e3, 0.2, 0)])
def test_the_norm_moves_towards_the_updates(wrapper, first, target, clipped):
    private = wrapper(FedAvgFT(), 0.0, 3, first, target_clipped_quantile=target)
    start(private, grid_of(privacy_mods=WRAPPERS[wrapper]), rounds=3)
    assert private.clipping_norm == pytest.approx(first * math.exp(3 * 0.2 * (clipped - target)))


@adaptive
def test_the_noise_is_sized_by_the_norm_that_clipped(wrapper):
    model, strategy = nn.Linear(100, 100), FedAvgFT(ordinary_clients=True)
    private = wrapper(strategy, 10.0, 3, NORM, clip_norm_lr=1.0, clipped_count_stddev=10.0)
    result = start(private, InlineGrid(ordinary_app(WRAPPERS[wrapper]), 3), model)
    multiplier = (10.0**-2 - 20.0**-2) ** -0.5
    noise = weights(result)["weight"] - model.weight.detach()
    assert float(noise.std()) == pytest.approx(multiplier * NORM / 3, rel=0.05)


def tied_and_frozen():
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(4)))
    model[0].requires_grad_(False)
    model[2].weight = model[1].weight
    return model


@pytest.mark.parametrize("wrapper", [*WRAPPERS, None])
def test_frozen_and_personal_weights_get_no_noise_and_tied_ones_stay_tied(wrapper):
    model, strategy = tied_and_frozen(), PersonalizedStrategy("fedper")
    grid = grid_of(tied_and_frozen(), privacy_mods=WRAPPERS.get(wrapper, LOCAL))
    result = start(wrapped(strategy, wrapper, noise=1.0) if wrapper else strategy, grid, model)
    new, old = weights(result), model.state_dict()
    still = {name for name in old if torch.equal(new[name], old[name])}
    assert still == {"0.weight", "0.bias", "3.weight", "3.bias"}
    assert torch.equal(new["1.weight"], new["2.weight"])


class Recording(InlineGrid):
    heard = ""

    def deliver(self, message):
        reply = (future := super().deliver(message)).result()
        self.heard += str(reply.error if reply.has_error() else reply.content[protocol.CONFIG])
        return future


def recorded(data, mods):
    grid_of(app=(app := ClientApp()), data=data, privacy_mods=mods)
    return Recording(app, 3)


@pytest.mark.parametrize("wrapper", [SERVER_SIDE, None])
def test_the_text_of_a_users_error_stays_on_its_node(wrapper, caplog):
    def data(context):
        inputs, labels = one_user(context).train
        return UserData(
            (inputs, labels if context.node_config["partition-id"] else labels * 0 + 77)
        )

    grid, strategy = recorded(data, WRAPPERS.get(wrapper, LOCAL)), FedAvgFT()
    result = start(wrapped(strategy) if wrapper else strategy, grid)
    assert result.train_metrics_clientapp[1]["left_out"] == 1
    assert "Target 77" in caplog.text and "Target 77" not in grid.heard


def test_nor_does_it_leave_when_the_user_personalizes(tmp_path, caplog):
    def data(context):
        inputs, labels = one_user(context).train
        return UserData(
            (inputs, labels if context.node_config["partition-id"] else labels * 0 + 77)
        )

    grid_of(app=(app := ClientApp()), data=data, state_dir=tmp_path)
    private = wrapped(FedAvgFT())
    result = start(private, grid := Recording(app, 3))
    caplog.clear()
    private.strategy.personalize(grid, result.arrays)
    assert "Target 77" in caplog.text and "Target 77" not in grid.heard
    assert len(list(tmp_path.glob("models/*/*"))) == 3  # two users', and the shared one


@pytest.mark.parametrize("wrapper", [SERVER_SIDE, None])
@pytest.mark.parametrize("kind", [KeyError, BadInputError])
def test_nor_does_an_error_in_loading_its_rows(wrapper, kind, caplog):
    def data(context):
        raise kind("diabetes")

    grid, strategy = recorded(data, WRAPPERS.get(wrapper, LOCAL)), FedAvgFT()
    with pytest.raises((BadInputError, RunFailedError), match="only its node's log says why"):
        start(wrapped(strategy) if wrapper else strategy, grid)
    assert "diabetes" in caplog.text and "diabetes" not in grid.heard


@pytest.mark.parametrize("wrapper", [*WRAPPERS, None])
def test_numpys_seed_does_not_give_the_noise_away(wrapper):
    def data(context):
        np.random.seed(0)
        return one_user(context)

    def run():
        np.random.seed(0)
        grid = grid_of(data=data, privacy_mods=WRAPPERS.get(wrapper, LOCAL))
        result = start(wrapped(FedAvgFT(), wrapper, noise=1.0) if wrapper else FedAvgFT(), grid)
        return weights(result), np.random.random()

    (first, drawn), (second, again) = run(), run()
    assert distance(first, second) > NORM / 10 and drawn == again


@every_wrapper
@pytest.mark.parametrize(
    "odd",
    [lambda state: state, lambda state: 1 / 0, lambda state: {"other": torch.zeros(2)}],
    ids=["unchanged", "raises", "other arrays"],
)
def test_an_odd_ordinary_client_counts_as_one_who_changed_nothing(wrapper, odd):
    grid = ordinary(wrapper, lambda partition, state: moved(state, 1) if partition else odd(state))
    result = start(wrapped(FedAvgFT(ordinary_clients=True), wrapper), grid)
    assert norm(change(result)) == pytest.approx(2 / 3 * NORM, rel=1e-3)


def test_arrays_are_clipped_by_name():
    grid = ordinary(SERVER_SIDE, lambda _, state: dict(reversed(moved(state, 1).items())))
    result = start(wrapped(FedAvgFT(ordinary_clients=True)), grid)
    assert norm(change(result)) == pytest.approx(NORM, rel=1e-3)


def test_a_subclass_of_a_wrapper_keeps_its_own_step():
    seen = []

    class Logging(SERVER_SIDE):
        def aggregate_train(self, server_round, replies):
            seen.append(server_round)
            return super().aggregate_train(server_round, replies)

    private = wrapped(FedAvgFT(), Logging)
    before = set(vars(private))
    start(private, grid_of(), network(), rounds=2)
    assert seen == [1, 2] and set(vars(private)) == before


@pytest.mark.parametrize("mod", [secagg_mod, secaggplus_mod])
def test_flowers_secure_aggregation_is_refused_since_it_would_mask_nothing(mod):
    for keywords in ({"privacy_mods": [mod]}, {"app": ClientApp(mods=[mod])}):
        with pytest.raises(BadInputError, match=f"`{mod.__name__}` masks only .* legacy"):
            grid_of(**keywords)
