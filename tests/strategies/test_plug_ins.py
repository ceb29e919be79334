"""The public API, as someone else's Flower app uses it."""

from collections import OrderedDict

import numpy as np
import pytest
import torch
from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.clientapp.mod import LocalDpMod, adaptiveclipping_mod, fixedclipping_mod
from flwr.serverapp import strategy as flower
from helpers import assert_same, distance, examples
from torch import nn
from torch.utils.data import TensorDataset

import fedpersonal
from fedpersonal import BadInputError
from fedpersonal.clients import UserData, serve
from fedpersonal.core.learner import descend, norm
from fedpersonal.errors import RunFailedError
from fedpersonal.runtime.inline import InlineGrid
from fedpersonal.strategies import AFML, AdvPL, FedAvgFT, FedMAML, FedPerMeta

QUICK = {AdvPL: {"selector_steps": 6, "joint_steps": 4, "warm_steps": 2, "closing_steps": 2}}


def network(outputs=3, normed=False):
    torch.manual_seed(0)
    encoder = nn.Sequential(nn.Linear(4, 5), *[nn.BatchNorm1d(5)] * normed, nn.Tanh())
    return nn.Sequential(OrderedDict(encoder=encoder, classifier=nn.Linear(5, outputs)))


def pair(count, seed, regression=False):
    rows = examples(count, seed, dtype=torch.float32)
    return rows.inputs, rows.inputs.sum(1) if regression else rows.targets


def one_user(context, regression=False):
    seed = context.node_config["partition-id"]
    # 41 rows leave a batch of one, which BatchNorm alone would refuse.
    return UserData(*(pair(n, seed + n, regression) for n in (41 + 20 * seed, 7, 9)))


def grid_of(model=None, data=one_user, nodes=3, app=None, **keywords):
    app = app or ClientApp()
    serve(app, model or network(), data, **keywords)
    return InlineGrid(app, nodes)


def start(strategy, grid, model=None, rounds=1):
    initial = ArrayRecord((model or network()).state_dict())
    return strategy.start(grid=grid, initial_arrays=initial, num_rounds=rounds)


def weights(result):
    return dict(result.arrays.to_torch_state_dict())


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


def ordinary_app(mods=None, count=lambda partition: 10**partition):
    """Partition p adds p + 1 to every value."""
    app = ClientApp()

    @app.train(mods=mods)
    def train(message, context):
        partition = context.node_config["partition-id"]
        assert message.content["config"]["server-round"] >= 1
        state = message.content["arrays"].to_torch_state_dict()
        arrays = ArrayRecord({name: tensor + partition + 1 for name, tensor in state.items()})
        metrics = MetricRecord({"num-examples": count(partition), "loss": partition})
        return Message(RecordDict({"arrays": arrays, "metrics": metrics}), reply_to=message)

    @app.evaluate()
    def evaluate(message, context):
        partition = context.node_config["partition-id"]
        metrics = MetricRecord({"num-examples": 1 + partition, "accuracy": partition / 2})
        return Message(RecordDict({"metrics": metrics}), reply_to=message)

    return app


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
    np.random.seed(0)
    result = start(wrapped(FedAvgFT(), noise=3000.0), grid_of())
    values = torch.cat([tensor.flatten() for tensor in change(result).values()])
    assert values.std() == pytest.approx(3000 * NORM / 3, rel=0.3)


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


@every_wrapper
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
    assert {strategy.roster.about(name).train_rows for name in "012"} == {2}
    for kind in ("evaluate.users", "query.export"):
        report, models = strategy.ask(kind, 1, ["0"], weights(result), 60, epochs=[1])
        assert "privacy mods would not cover" in report.failed["0"] and not models
    for other in (FedMAML(), AdvPL()):
        with pytest.raises(BadInputError, match="not be differentially private"):
            start(other, grid)


def spoilt(context):
    own = one_user(context)
    factor = 1 if context.node_config["partition-id"] else torch.nan
    return UserData((own.train[0] * factor, own.train[1]))


@every_wrapper
def test_one_failing_user_does_not_void_a_private_round(wrapper):
    grid = grid_of(data=spoilt, privacy_mods=WRAPPERS[wrapper])
    result = start(wrapped(FedAvgFT(), wrapper), grid)
    assert result.train_metrics_clientapp[1]["left_out"] == 1
    assert 0 < norm(change(result)) <= 2 / 3 * NORM * 1.001


def test_rounds_that_a_wrapper_drops_are_counted():
    grid = InlineGrid(ordinary_app(count=lambda partition: 1 // partition), 3)
    with pytest.raises(RunFailedError, match=r"10 rounds in a row .* the wrapper dropped it"):
        start(wrapped(FedAvgFT(ordinary_clients=True)), grid, rounds=15)


def test_a_model_that_is_not_finite_is_not_kept(tmp_path):
    grid = grid_of(data=spoilt, state_dir=tmp_path)
    FedAvgFT().personalize(grid, ArrayRecord(network().state_dict()))
    assert fedpersonal.load_model(tmp_path, "1", network=network())
    with pytest.raises(BadInputError, match="no model for the user '0'"):
        fedpersonal.load_model(tmp_path, "0", network=network())


@pytest.mark.parametrize("before", [nn.Tanh(), nn.Linear(4, 9)], ids=["same shape", "another"])
def test_only_methods_that_use_the_parts_need_them_to_be_the_whole(before):
    parts = {
        "encoder": nn.Linear(getattr(before, "out_features", 4), 5),
        "classifier": nn.Linear(5, 3),
    }
    model = nn.Sequential(OrderedDict(before=before, **parts))
    assert start(FedMAML(), grid_of(model), model).arrays
    for strategy in (AFML(), FedMAML(adapt="head"), AdvPL()):
        with pytest.raises(BadInputError, match=r"exactly classifier\(encoder\(x\)\)"):
            start(strategy, grid_of(model), model)


def test_a_strategy_starts_afresh_each_time():
    strategy = FedMAML(learn_rates=True)
    assert_same(*(weights(start(strategy, grid_of(), rounds=2)) for _ in "ab"))
