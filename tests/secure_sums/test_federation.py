"""Rounds, validation and cohorts' sums through the real messages, without noise."""

from dataclasses import replace
from unittest.mock import patch

import pytest
import torch
from flwr.app import ArrayRecord, ConfigRecord
from flwr.clientapp import ClientApp
from helpers import (
    FEDERATED,
    Federation,
    assert_same,
    distance,
    history,
    manifest,
    matrix,
    run,
    saved_tensors,
    split_network,
    strategy_of,
    unequal_users,
    user,
)
from methods.summing import Summing, normal, quantity, users_of
from secure_sums.dropping import SECURE, STEPS, dropping, step_of, steps
from strategies.test_aggregators import Clipped, Median
from torch import nn

from fedpersonal import protocol
from fedpersonal.clients import UserData, serve
from fedpersonal.core.examples import Examples
from fedpersonal.errors import ABANDONED, LOST, BadInputError, MethodFailedError, RunFailedError
from fedpersonal.methods import Call, ExchangeMethod, task
from fedpersonal.methods.exchange import cohort_task
from fedpersonal.runtime.inline import InlineGrid
from fedpersonal.secure_sums import wire
from fedpersonal.secure_sums.ring import NARROW
from fedpersonal.strategies import FedAvgFT, PersonalizedStrategy

pytestmark = pytest.mark.usefixtures("made_up_flops")

# No user weighs less than 1, so a mean is off by half a step at most.
ROUNDING = NARROW.step / 2
USERS = {f"t{at}": user(at, rows=8 + 3 * at) for at in range(9)}
ROUND = {"users_per_round": 9, "evaluate_every": 0, "quorum": 0}


def one_round(federation, **settings):
    """The new weights, if any, and each user's error."""
    strategy, grid = strategy_of("fedavg-ft", **ROUND | settings), federation.grid
    messages = strategy.configure_train(1, ArrayRecord(federation.initial), ConfigRecord(), grid)
    arrays, _ = strategy.aggregate_train(1, grid.send_and_receive(messages))
    errors = {name: result.error for name, result in strategy.results.items()}
    return arrays and dict(arrays.to_torch_state_dict()), errors


@pytest.mark.parametrize("method", matrix(FEDERATED, lambda name: name in ("fedmaml", "fedper")))
def test_a_round_and_its_figures_are_the_plain_ones(method):
    plain, secure = (Federation(unequal_users(), nodes=3) for _ in range(2))
    expected = plain.start(method)
    # Adam's first step is the sign of a gradient, which is nothing but rounding where that is 0.
    assert_same(secure.start(method, privacy=SECURE), expected, 1e-5)
    assert distance(expected, plain.initial) > 1e-4
    for kind in ("train_metrics_clientapp", "evaluate_metrics_clientapp"):
        found, wanted = (dict(getattr(each.result, kind)[1]) for each in (secure, plain))
        for key in (key for key in wanted if not key.startswith("message_bytes")):
            assert found[key] == pytest.approx(wanted[key], abs=1e-6)
    assert steps(secure).count("unmask") == 6


@pytest.mark.parametrize("at", STEPS)
def test_with_a_third_gone_at_any_step_a_round_is_the_plain_one_of_those_who_count(at):
    gone = {1, 4, 8}
    secure = dropping(Federation(USERS, nodes=9), gone, at)
    plain = dropping(Federation(USERS, nodes=9), set() if at == "unmask" else gone, "keys")
    (found, errors), expected = one_round(secure, privacy=SECURE), one_round(plain)
    assert_same(found, expected[0], ROUNDING)
    assert errors == expected[1] and list(errors.values()).count(LOST) == 3 * (at != "unmask")


@pytest.mark.parametrize("at", STEPS)
def test_below_the_threshold_the_round_is_abandoned_and_the_next_goes_on(at):
    federation = dropping(Federation(USERS, nodes=3), {0, 2}, at, times=2)
    found = federation.start("fedavg-ft", 2, privacy=SECURE, **ROUND)
    assert [own["applied"] for own in federation.result.train_metrics_clientapp.values()] == [0, 1]
    assert steps(federation).count("unmask") == 3 + (at == "unmask")
    assert distance(found, federation.initial) > 1e-3


def test_a_threshold_of_ones_own_counts():
    federation = dropping(Federation(USERS, nodes=4), {3}, "mask")
    found, errors = one_round(federation, privacy=SECURE | {"threshold": 4})
    assert found is None and set(errors.values()) == {ABANDONED, LOST}
    assert one_round(federation, privacy=SECURE)[0]


def test_no_reply_has_a_tensor_weight_loss_or_score_of_its_own():
    federation = Federation(unequal_users(), nodes=3)
    federation.start("fedavg-ft", privacy=SECURE)
    replies = [reply.content for message, reply in federation.traffic if step_of(message) == "keys"]
    assert len(replies) == 6
    for content in replies:
        assert not protocol.read_tensors(content)
        for result in protocol.read_body(content, protocol.Reply).results:
            assert result.weight in (1, None) and (result.loss, result.flops) == (None, 0)
            assert not any(result.scores.values())


def test_a_cohort_on_one_node_gains_a_user_of_another():
    found, errors = one_round(Federation(USERS, nodes=3), privacy=SECURE, users_per_round=1)
    assert found and len({int(name[1]) % 3 for name in errors}) == len(errors) == 2


def test_a_value_out_of_range_is_its_nodes_error():
    rows = USERS["t0"].train
    huge = replace(rows, all=Examples(rows.all.inputs * 1e13, rows.all.targets))
    users = USERS | {"t0": replace(USERS["t0"], train=huge)}
    secure = Federation(users, nn.Linear(4, 3).double(), nodes=3)
    plain = dropping(Federation(users, secure.model, nodes=3), {0}, "keys")
    found, errors = one_round(secure, privacy=SECURE)
    assert errors["t0"].startswith("OverflowError: a value is outside ±4.29e+09")
    assert_same(found, one_round(plain)[0], ROUNDING)


def test_buffers_are_averaged_and_so_are_counters():
    plain, secure = (Federation(USERS, split_network(nn.BatchNorm1d(5)), 3) for _ in range(2))
    settings, counter = ROUND | {"batch_size": 100}, "encoder.1.num_batches_tracked"
    expected = plain.start("fedavg-ft", **settings)
    assert_same(secure.start("fedavg-ft", privacy=SECURE, **settings), expected, ROUNDING)
    assert expected[counter] > 0


def test_an_aggregator_may_work_on_the_node_but_not_on_the_server():
    plain, secure = (
        Federation(USERS, nodes=3).start("fedavg-ft", aggregator=Clipped(limit=0.01), **ROUND | own)
        for own in ({}, {"privacy": SECURE})
    )
    assert_same(secure, plain, ROUNDING)
    with pytest.raises(BadInputError, match="`finish` needs each node's update"):
        strategy_of("fedavg-ft", aggregator=Median(), privacy=SECURE)


class Totals(ExchangeMethod):
    count: int = 7

    def prepare(self, federation, shared):
        self.__dict__["found"] = federation.aggregate("totals")
        return shared

    @cohort_task("totals")
    def totals(self, cohort):
        inputs = torch.cat([rows.inputs for rows in cohort.train])
        sums = {"tiny": inputs.sum(0) * 1e-10, "huge": inputs.square().sum(0) * 1e14}
        return sums | {"count": torch.tensor(self.count, dtype=torch.int32)}


class Asking(ExchangeMethod):
    def prepare(self, federation, shared):
        return federation.call("own", [Call(federation.training_users[0])])[0].tensors

    @task("own")
    def own(self, client, payload):
        return {"mean": client.rows.all.inputs.mean(0)}


def prepared(federation, method, **schedule):
    strategy = PersonalizedStrategy(method, **schedule)
    strategy.start(federation.grid, ArrayRecord(federation.initial))
    return method.__dict__["found"]


@pytest.mark.parametrize("at", STEPS)
def test_a_cohorts_sum_has_any_scale_and_every_node(at):
    expected = prepared(Federation(USERS, nodes=3), Totals())
    federation = dropping(Federation(USERS, nodes=3), {1}, at, times=1)
    found = prepared(federation, Totals(), privacy=SECURE)
    torch.testing.assert_close(found, expected, rtol=1e-9, atol=0)
    # Two sums, with that node and without, would tell its part.
    assert steps(federation).count("unmask") == 3 - (at == "unmask")


def test_a_cohorts_sum_fails_without_a_node_or_beyond_its_type():
    federation = dropping(Federation(USERS, nodes=3), {1}, "mask")
    with pytest.raises(RunFailedError, match="abandoned"):
        prepared(federation, Totals(), privacy=SECURE)
    assert "unmask" not in steps(federation)
    with pytest.raises(MethodFailedError, match=r"`count` is out of the range of torch\.int32"):
        prepared(Federation(USERS, nodes=3), Totals(count=2**30), privacy=SECURE)


@pytest.mark.parametrize("method", matrix(["mixed", "boosting", "gp"], lambda m: m == "mixed"))
def test_the_methods_of_a_fit_give_their_plain_models(method):
    inputs = normal(6, 50, 3)
    users = users_of(inputs, inputs[..., 0] + normal(6, 1, seed=1) + normal(6, 50, seed=2) / 2, 5)
    plain, secure = (
        Summing(quantity(3), users, 2).fit(method, steps=8, **own).model_of("t001")(inputs[0])
        for own in ({}, {"privacy": SECURE})
    )
    torch.testing.assert_close(secure, plain, rtol=0, atol=1e-4)


def test_the_later_steps_keep_to_the_timeout_of_start():
    federation, strategy = Federation(USERS, nodes=2), strategy_of("fedavg-ft", privacy=SECURE)
    with patch.object(
        federation.grid, "send_and_receive", wraps=federation.grid.send_and_receive
    ) as sent:
        strategy.start(federation.grid, ArrayRecord(federation.initial), 1, timeout=77)
    assert [call.kwargs["timeout"] for call in sent.call_args_list[1:5]] == [77] * 4


def test_what_is_no_sum_is_refused():
    with pytest.raises(BadInputError, match="task `own` answers for one user"):
        prepared(Federation(USERS, nodes=3), Asking(), privacy=SECURE)
    with pytest.raises(BadInputError, match="samples"):
        strategy_of("advpl", privacy=SECURE)
    with pytest.raises(BadInputError, match="ordinary clients"):
        FedAvgFT(ordinary_clients=True, privacy=SECURE)
    with pytest.raises(BadInputError, match="from 2 to 100 nodes, and this run has 1"):
        Federation(USERS, nodes=1).start("fedavg-ft", privacy=SECURE)


@pytest.mark.parametrize(
    ("setting", "cause"),
    [
        ("privacy={threshold: 3}", "no effect without `secure_sums`"),
        ("privacy.threshold=1", "greater than or equal to 2"),
        ("privacy={secure_sums: true, threshold: 3, colluders: 2}", "at least 4"),
        ("privacy.threshold=101", "from 101 to 100 nodes"),
        ("runtime.nodes=1", "this run has 1"),
        ("runtime.nodes=101", "this run has 101"),
        ("methods=[global]", "samples"),
    ],
)
def test_bad_settings_are_refused_before_a_folder_is_made(setting, cause, tmp_path):
    with pytest.raises(BadInputError, match=cause):
        run(tmp_path / "run", "privacy.secure_sums=true", setting)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    "engine", ["inline", pytest.param("ray", marks=[pytest.mark.slow, pytest.mark.exhaustive])]
)
def test_a_run_gets_three_nodes_and_the_plain_result(engine, tmp_path):
    method = "methods=[{name: fedavg-ft, local_rate: 0.03}]"
    plain = run(tmp_path / "plain", method, "runtime.nodes=3")
    runtime = f"runtime={{engine: {engine}, workers: 1}}"
    secure = run(tmp_path / "secure", method, runtime, "privacy.secure_sums=true")
    assert manifest(secure)["layout"]["nodes"] == 3
    assert_same(saved_tensors(secure), saved_tensors(plain), 1e-6)
    for found, wanted in zip(history(secure), history(plain), strict=True):
        for key in ("train_loss", "validation", "users"):
            assert found.get(key) == pytest.approx(wanted.get(key), abs=1e-5)
        assert found["message_bytes_up"] > wanted["message_bytes_up"]


def test_plug_ins_that_share_a_folder_keep_their_secrets_apart_and_to_themselves(tmp_path):
    def rows(context):
        own = USERS[f"t{context.node_config['partition-id']}"].train.all
        return UserData(train=(own.inputs, own.targets))

    def watch(message, context, call_next):
        reply = call_next(message, context)
        if step_of(message) == "mask":
            files = list((tmp_path / "state").glob("secure-sum-*"))
            assert [path.stat().st_mode & 0o777 for path in files] == [0o600] * 3
            assert not context.state and wire.read_vector(reply.content) is not None
        return reply

    def trained(**settings):
        serve(app := ClientApp(mods=[watch]), model := split_network(), rows, state_dir=tmp_path)
        result = FedAvgFT(**settings).start(InlineGrid(app, 3), ArrayRecord(model.state_dict()), 1)
        return dict(result.arrays.to_torch_state_dict())

    assert_same(trained(privacy=SECURE), trained(), ROUNDING)
    kept = [path.read_text() for path in (tmp_path / "state").glob("secure-sum-*")]
    assert len(kept) == 3 and all('"own_seed":""' in own and own.endswith("}\n") for own in kept)
