"""The public API, as someone else's Flower app uses it."""

from collections import OrderedDict

import pytest
import torch
from flwr.app import ArrayRecord
from flwr.clientapp import ClientApp
from flwr.serverapp import strategy as flower
from helpers import assert_same
from strategies.apps import grid_of, network, one_user, ordinary_app, pair, spoilt, start, weights
from torch import nn
from torch.utils.data import TensorDataset

import fedpersonal
from fedpersonal import BadInputError
from fedpersonal.clients import UserData
from fedpersonal.errors import RunFailedError
from fedpersonal.runtime.inline import InlineGrid
from fedpersonal.strategies import AFML, AdvPL, FedAvgFT, FedMAML, FedPerMeta, PersonalizedStrategy

pytestmark = pytest.mark.usefixtures("made_up_flops")

QUICK = {AdvPL: {"selector_steps": 6, "joint_steps": 4, "warm_steps": 2, "closing_steps": 2}}


@pytest.mark.parametrize("regression", [False, True])
@pytest.mark.parametrize("kind", [FedAvgFT, FedMAML, FedPerMeta, AFML, AdvPL])
def test_each_strategy_leaves_a_model_on_the_node_that_gives_its_score(kind, regression, tmp_path):
    def new():
        return network(1 if regression else 3, normed=True)

    task = "regression" if regression else "classification"
    grid = grid_of(new(), lambda c: one_user(c, regression), task=task, state_dir=tmp_path)
    strategy = kind(**QUICK.get(kind, {}))
    result = start(strategy, grid, new(), rounds=2)
    assert isinstance(result, flower.Result) and list(weights(result)) == list(new().state_dict())
    assert result.evaluate_metrics_clientapp
    scores = strategy.personalize(grid, result.arrays)
    assert list(scores) == ["0", "1", "2"]
    for name, score in scores.items():
        inputs, targets = pair(9, int(name) + 9, regression)
        outputs = fedpersonal.load_model(tmp_path, name, network=new())(inputs)
        each = (outputs[:, 0] - targets).square() if regression else outputs.argmax(1) == targets
        assert score == pytest.approx(each.double().mean().item())
    with pytest.raises(BadInputError, match="give one as `network`"):
        fedpersonal.load_model(tmp_path, "0")


def test_data_may_be_datasets_or_arrays_and_the_network_a_function():
    def other_forms(context):
        own = one_user(context)
        inputs, targets = own.validation
        return UserData(TensorDataset(*own.train), (inputs.double().numpy(), targets.tolist()))

    plain = start(FedMAML(), grid_of())
    other = start(FedMAML(), grid_of(lambda context: network(), other_forms))
    assert_same(weights(plain), weights(other))
    assert plain.evaluate_metrics_clientapp == other.evaluate_metrics_clientapp


def test_nodes_need_no_partition_and_a_user_may_sit_out_the_rounds(tmp_path):
    names = {2: "../up", 3: "=SUM(A1)", 4: "new"}

    def data(context):
        name = names[context.node_id]
        return {name: UserData(pair(20, 0), test=pair(5, 1), trains=name != "new")}

    def without_partition(message, context, call_next):
        context.node_config.clear()
        return call_next(message, context)

    grid = grid_of(data=data, app=ClientApp(mods=[without_partition]), state_dir=tmp_path / "node")
    strategy = FedAvgFT()
    result = start(strategy, grid)
    assert result.train_metrics_clientapp[1]["users"] == 2
    assert set(strategy.personalize(grid, result.arrays)) == set(names.values())
    assert [len(path.relative_to(tmp_path).parts) for path in tmp_path.rglob("*.*")] == [4] * 5


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (lambda context: pair(5, 0), "must return a UserData"),
        (lambda context: UserData(pair(5, 0, regression=True)), "classes must be integers"),
        (lambda context: UserData((torch.ones(5, 4), [1])), "5 inputs and 1 targets"),
        (lambda context: UserData((torch.ones(1, 9), [1])), "cannot map a batch"),
        (lambda context: UserData(pair(5, 0), support=1), "`support` must be between"),
    ],
)
def test_bad_data_is_named_on_the_server(data, message):
    with pytest.raises(BadInputError, match=message):
        start(FedMAML(), grid_of(data=data))


def test_ordinary_clients_get_flowers_own_result_and_keep_their_types():
    grid, model = InlineGrid(ordinary_app(), 3), network(normed=True)
    ours, theirs = (
        start(s, grid, model, 2) for s in (FedAvgFT(ordinary_clients=True), flower.FedAvg())
    )
    counter = "encoder.1.num_batches_tracked"
    trained, expected = weights(ours), weights(theirs)
    assert trained.pop(counter).dtype == torch.int64 != expected.pop(counter).dtype
    assert_same(trained, expected, 1e-5)
    assert ours.train_metrics_clientapp[2]["loss"] == pytest.approx(210 / 111)
    assert ours.evaluate_metrics_clientapp[2]["accuracy"] == pytest.approx(4 / 6)


@pytest.mark.parametrize("absurd", [1e15, -1, float("nan"), [1]])
def test_an_ordinary_clients_absurd_weight_is_left_out(absurd):
    grid = InlineGrid(ordinary_app(count=lambda partition: absurd if partition == 2 else 5), 3)
    result = start(FedAvgFT(ordinary_clients=True), grid)
    assert_same(weights(result), {n: t + 1.5 for n, t in network().state_dict().items()}, 1e-6)
    assert result.train_metrics_clientapp[1]["left_out"] == 1


def test_ordinary_clients_are_never_guessed_and_take_no_setting_of_ours():
    with pytest.raises(RunFailedError, match=r"serve on its ClientApp.* FedAvgFT\(ordinary"):
        start(FedAvgFT(), InlineGrid(ordinary_app(), 2))
    with pytest.raises(BadInputError, match="`local_epochs` has no effect with ordinary clients"):
        FedAvgFT(ordinary_clients=True, local_epochs=2)


def test_with_our_half_added_ordinary_clients_are_fine_tuned_too():
    grid, strategy = (
        grid_of(app=ordinary_app()),
        FedAvgFT(ordinary_clients=True, finetune_rate=0.01),
    )
    assert len(strategy.personalize(grid, start(strategy, grid).arrays)) == 3


def test_a_model_that_is_not_finite_is_not_kept(tmp_path):
    grid = grid_of(data=spoilt, state_dir=tmp_path)
    FedAvgFT().personalize(grid, ArrayRecord(network().state_dict()))
    assert fedpersonal.load_model(tmp_path, "1", network=network())
    with pytest.raises(BadInputError, match="no model for the user '0'"):
        fedpersonal.load_model(tmp_path, "0", network=network())


@pytest.mark.parametrize("before", [nn.Tanh(), nn.Linear(4, 9)], ids=["same shape", "another"])
def test_the_encoder_is_all_that_runs_before_the_head(before):
    parts = {
        "encoder": nn.Linear(getattr(before, "out_features", 4), 5),
        "classifier": nn.Linear(5, 3),
    }
    model = nn.Sequential(OrderedDict(before=before, **parts))
    encoder = nn.Sequential(before, parts["encoder"])
    whole = nn.Sequential(OrderedDict(encoder=encoder, classifier=parts["classifier"]))
    for kind, settings in [(FedMAML, {}), (FedMAML, {"adapt": "head"}), (AFML, {"noise": False})]:
        ours, theirs = (weights(start(kind(**settings), grid_of(m), m)) for m in (model, whole))
        torch.testing.assert_close(list(ours.values()), list(theirs.values()))


def test_only_methods_that_use_the_parts_need_a_head():
    model = nn.Sequential(network(), nn.Tanh())
    assert start(FedMAML(), grid_of(model), model).arrays
    for strategy in (AFML(), FedMAML(adapt="head"), AdvPL()):
        with pytest.raises(BadInputError, match="needs a network that ends in a head"):
            start(strategy, grid_of(model), model)


def test_a_strategy_starts_afresh_each_time():
    strategy = FedMAML(learn_rates=True)
    assert_same(*(weights(start(strategy, grid_of(), rounds=2)) for _ in "ab"))


@pytest.mark.parametrize("method", [{"name": "fedmaml", "learn_rates": True}, "proto-prior"])
def test_a_new_strategy_cannot_personalize_with_what_only_the_old_one_learned(method):
    arrays = ArrayRecord(network().state_dict())
    with pytest.raises(BadInputError, match="use the strategy that trained"):
        PersonalizedStrategy(method).personalize(grid_of(), arrays)
    assert len(AFML().personalize(grid_of(), arrays)) == 3
