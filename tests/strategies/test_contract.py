"""What users of similar software report as broken, over every method and variant."""

import gc
import logging
from dataclasses import replace

import psutil
import pytest
import torch
from flwr.app import ArrayRecord, ConfigRecord
from flwr.serverapp.strategy import Result, Strategy
from helpers import (
    BUILT_IN,
    FEDERATED,
    OF_THE_PAPER,
    SCHEMAS,
    VARIANTS,
    Federation,
    assert_same,
    distance,
    examples,
    matrix,
    network,
    run,
    saved_tensors,
    split_network,
    user,
    with_other_held_out_rows,
)
from torch import nn

from fedpersonal import protocol, strategies
from fedpersonal.core.examples import Examples, TrainRows
from fedpersonal.datasets.users import User
from fedpersonal.errors import BadInputError, RunFailedError
from fedpersonal.experiments.rounds import Rounds
from fedpersonal.models.factory import build_network
from fedpersonal.report.results import read_results

pytestmark = pytest.mark.usefixtures("made_up_flops")

every_variant = pytest.mark.parametrize(
    ("method", "variant"), matrix(VARIANTS, lambda method, variant: not variant), ids=str
)
some_variants = pytest.mark.parametrize(
    ("method", "variant"),
    matrix(VARIANTS, lambda method, variant: method in ("afml", "ditto")),
    ids=str,
)
every_method = pytest.mark.parametrize(
    "method", matrix(FEDERATED, lambda name: name in ("fedavg-ft", "afml", "fedper", "ditto"))
)


def test_the_public_strategies_are_flowers():
    assert len(strategies.__all__) == len([*OF_THE_PAPER, "advpl", "any method"])
    assert all(issubclass(getattr(strategies, name), Strategy) for name in strategies.__all__)


def test_a_misspelt_argument_is_refused():
    with pytest.raises(BadInputError, match="did you mean `inner_rate`"):
        strategies.FedMAML(iner_rate=0.1)


@pytest.mark.parametrize(("method", "variant"), VARIANTS, ids=str)
def test_flowers_own_loop_returns_the_models_state_dict(method, variant):
    federation = Federation()
    trained = federation.start(method, rounds=2, evaluate_every=2, **variant)
    assert isinstance(federation.result, Result)
    assert list(trained) == list(federation.initial)
    assert distance(trained, federation.initial) > 0
    assert list(federation.result.train_metrics_clientapp) == [1, 2]
    assert list(federation.result.evaluate_metrics_clientapp) == [2]
    assert_same(dict(federation.model.state_dict()), federation.initial)


@some_variants
def test_one_seed_gives_the_same_bits_whatever_the_order_of_replies(method, variant):
    def trained(seed, reverse):
        model = split_network(nn.Dropout(0.3)).float()
        users = {f"t{n}": user(n, dtype=torch.float32) for n in range(6)}
        federation = Federation(users, model, nodes=3)
        torch.manual_seed(reverse)
        if reverse:
            send = federation.grid.send_and_receive
            federation.grid.send_and_receive = lambda messages, timeout: send(messages[::-1])
            federation.grid.get_node_ids = lambda: [4, 3, 2]
        return federation.start(method, 3, seed=seed, users_per_round=4, batch_size=3, **variant)

    assert_same(trained(0, reverse=False), trained(0, reverse=True))
    assert distance(trained(0, reverse=False), trained(1, reverse=False)) > 0


@some_variants
def test_layouts_agree_to_rounding(method, variant):
    users = {f"t{n}": user(n, rows=8 + n) for n in range(6)}
    settings = {"rounds": 3, "users_per_round": 4, "batch_size": 3, **variant}
    one, *others = (Federation(users, nodes=n).start(method, **settings) for n in (1, 2, 6, 9))
    for other in others:
        assert_same(one, other, 1e-9)


def test_all_methods_see_the_same_cohorts():
    def cohorts(method):
        federation = Federation({f"t{n}": user(n) for n in range(9)}, nodes=1)
        federation.start(method, rounds=3, users_per_round=3)
        requests = (message.content for message, _ in federation.exchanges(protocol.TRAIN))
        return tuple(tuple(protocol.read_body(r, protocol.Request).users) for r in requests)

    (shared,) = set(map(cohorts, FEDERATED))
    assert len(set(shared)) == 3


@pytest.mark.parametrize(
    ("method", "variant"),
    matrix([*VARIANTS, ("local", {})], lambda method, variant: not variant),
    ids=str,
)
def test_test_rows_change_no_weight_and_a_new_user_is_served(method, variant):
    users = {"t0": user(0), "t1": user(1), "unseen": user(2)}
    changed = {name: with_other_held_out_rows(someone) for name, someone in users.items()}
    outcomes = []
    for federation in (Federation(users), Federation(changed)):
        shared = federation.start(method, 2 * (method != "local"), **variant) or federation.initial
        federation.strategy.connect(federation.grid, ConfigRecord())
        outcomes.append((shared, federation.exported(shared, "unseen")))
    (shared, personal), (other_shared, other_personal) = outcomes
    assert_same(shared, other_shared)
    assert_same(personal, other_personal)
    assert distance(shared, personal) > 0


@pytest.mark.parametrize(
    ("method", "variant", "encoder_moves"),
    [("fedmaml", {"adapt": "head"}, False), ("afml", {"shift_rate": 0}, False), ("afml", {}, True)],
)
def test_head_only_methods_move_the_encoder_by_gamma_alone(method, variant, encoder_moves):
    federation = Federation()
    shared = federation.start(method, **variant)
    early, late = (federation.exported(shared, "v0", epochs) for epochs in (4, 5))
    encoder = {name: w for name, w in late.items() if name.startswith("encoder.")}
    assert (distance(encoder, shared) > 0) == encoder_moves
    assert distance(encoder, early) == 0
    assert distance(late, early) > 0


@every_method
def test_a_users_work_does_not_reach_the_next_user(method):
    def score_of_second(first):
        users = {"t": user(0), "v0": first, "v1": user(2)}
        federation = Federation(users, split_network(nn.BatchNorm1d(5)), nodes=1)
        shared = federation.start(method)
        federation.exported(shared, "v0")
        return federation.exported(shared, "v1")

    assert_same(score_of_second(user(1)), score_of_second(user(7)))


@every_variant
def test_buffers_are_averaged_and_no_optimizer_touches_them(method, variant):
    model = split_network(nn.BatchNorm1d(5))
    model.register_buffer("flag", torch.tensor([True, False]))
    # Prototypes take the place of the last layer, which therefore cannot be frozen.
    frozen = "encoder.0.bias" if method.startswith("proto") else "classifier.bias"
    model.get_parameter(frozen).requires_grad_(False)
    federation = Federation({"t0": user(0), "t1": user(1)}, model)
    rates = {"server_rate": 5.0} if "server_rate" in type(BUILT_IN[method]).model_fields else {}
    trained = federation.start(method, **rates, **variant)

    first, second = (
        protocol.read_tensors(r.content) for _, r in federation.exchanges(protocol.TRAIN)
    )
    for name in ("encoder.1.running_mean", "encoder.1.running_var"):
        assert not torch.equal(first[name], second[name])
        torch.testing.assert_close(trained[name], (first[name] + second[name]) / 2)
    assert trained["encoder.1.num_batches_tracked"] == first["encoder.1.num_batches_tracked"] > 0
    for name in ("flag", frozen):
        torch.testing.assert_close(trained[name], federation.initial[name], rtol=0, atol=1e-15)
    for name, before in federation.initial.items():
        assert (trained[name].shape, trained[name].dtype) == (before.shape, before.dtype)


@every_variant
def test_bytes_equal_the_payloads_and_only_shared_tensors_travel(method, variant):
    federation = Federation(nodes=5)
    trained = federation.start(method, **variant)
    metrics = federation.result.train_metrics_clientapp[1]
    shared = federation.strategy.shared_tensors(trained)
    for side, messages in zip(
        ("down", "up"), zip(*federation.exchanges(protocol.TRAIN), strict=True), strict=True
    ):
        payloads = [protocol.read_tensors(message.content) for message in messages]
        encoder_alone = method in ("fedper", "fedrep", "fedbabu")
        changing = {name for name in shared if name.startswith("encoder.") or not encoder_alone}
        names = changing if side == "up" else set(shared)
        assert [set(payload) for payload in payloads] == [names] * 4
        assert metrics[f"bytes_{side}"] == sum(p[n].numel() * 8 for p in payloads for n in changing)
        records = [record for message in messages for record in message.content.values()]
        assert metrics[f"message_bytes_{side}"] == sum(r.count_bytes() for r in records)
        assert sum(isinstance(record, ArrayRecord) and len(record) for record in records) == 4


EMPTY = User(TrainRows(examples(0), 0), examples(4))


@every_method
def test_an_empty_user_is_skipped_and_counted(method):
    federation = Federation({"t0": user(0), "t1": EMPTY})
    assert_same(federation.start(method), Federation({"t0": user(0)}).start(method))
    assert federation.result.train_metrics_clientapp[1]["users"] == 1
    reply = protocol.read_body(federation.exchanges(protocol.TRAIN)[1][1].content, protocol.Reply)
    assert [(each.note, each.error) for each in reply.results] == [("too few train rows", "")]


@every_method
def test_an_empty_round_changes_nothing_and_says_why(method, caplog):
    federation = Federation({"t0": EMPTY, "v0": EMPTY})
    assert federation.start(method) == {}
    assert "Round 1 changes nothing: no sampled user has rows" in caplog.text
    rows = EMPTY.held_out
    shared_score = (federation.model(rows.inputs).argmax(1) == rows.targets).double().mean().item()
    assert set(federation.result.evaluate_metrics_clientapp[1].values()) == {shared_score}


def poisoned(someone):
    rows = someone.train.all
    return replace(someone, train=TrainRows(Examples(rows.inputs * torch.nan, rows.targets), 5))


@every_method
def test_a_nan_update_is_refused_with_its_user_and_round(method, caplog):
    with caplog.at_level(logging.WARNING):
        trained = Federation({"t0": user(0), "t1": poisoned(user(1))}, nodes=1).start(method)
    assert_same(trained, Federation({"t0": user(0)}).start(method))
    assert "Round 1: left out t1: FloatingPointError: its update is not finite" in caplog.text


@every_method
def test_a_faulty_user_is_shown_and_the_run_ends_if_all_are(method, caplog):
    faulty = replace(user(1), train=TrainRows(examples(12, kind="vgg"), 5))
    Federation({"t0": user(0), "t1": faulty}, nodes=1).start(method)
    assert "left out t1: RuntimeError: mat1 and mat2 shapes" in caplog.text
    with pytest.raises(
        RunFailedError, match=r"round 1: every user failed\. t0: FloatingPointError"
    ):
        Federation({"t0": poisoned(user(0))}).start(method, rounds=1000)


@every_method
def test_a_silent_node_is_left_out(method, caplog):
    federation = Federation({"t0": user(0), "t1": user(1)})
    send = federation.grid.send_and_receive

    def lossy(messages, timeout):
        replies = send(messages)
        return replies[:1] if messages and messages[0].metadata.group_id else replies

    federation.grid.send_and_receive = lossy
    assert_same(federation.start(method), Federation({"t0": user(0)}).start(method))
    assert "left out t1: its node did not answer in time" in caplog.text


def live(kind):
    gc.collect()
    return sum(issubclass(type(thing), kind) for thing in gc.get_objects())


@pytest.mark.parametrize(
    "method", matrix([*OF_THE_PAPER, "proto-prior"], lambda name: name == "fedavg-ft")
)
def test_memory_does_not_climb_and_models_do_not_follow_users(method):
    model = build_network(SCHEMAS["mlp"], 0, "mlp", latent=32, hidden=2000).double()
    federation = Federation({f"t{n}": user(n) for n in range(100)}, model)
    quick = {"fedavg-ft": {"local_epochs": 1}, "fedper-meta": {"local_steps": 1}}
    quick["proto-prior"] = {"episodes": 1}
    measured = {}

    def measure(server_round, arrays):
        federation.traffic.clear()
        if server_round in (20, 200):
            resident = psutil.Process().memory_info().rss
            measured[server_round] = resident, live(torch.Tensor), live(nn.Module)

    settings = quick.get(method, {"loss_after_epochs": 1})
    federation.start(method, 200, measure, users_per_round=1, **settings)
    assert measured[200][0] < 1.1 * measured[20][0]
    assert measured[200][1:] == measured[20][1:]


@pytest.mark.parametrize(("method", "variant"), VARIANTS, ids=str)
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
def test_an_lstm_trains_on_cuda_as_on_the_cpu(method, variant):
    users = {name: user(n, kind="lstm") for n, name in enumerate(["t0", "t1", "v0"])}
    on_cpu, on_cuda = (
        Federation(users, network("lstm"), schema=SCHEMAS["lstm"], device=device).start(
            method, 2, **variant
        )
        for device in ("cpu", "cuda")
    )
    assert_same(on_cpu, on_cuda, 1e-6)


def test_a_round_leaves_no_tensor_for_the_garbage_collector():
    """It runs seldom, and knows nothing of how much memory a tensor holds."""
    federation = Federation(stack="cpu", nodes=1)
    federation.start("fedavg-ft")
    before = live(torch.Tensor)
    gc.disable()
    try:
        federation.start("fedavg-ft", 3)
        after = sum(issubclass(type(thing), torch.Tensor) for thing in gc.get_objects())
    finally:
        gc.enable()
    assert after == before


@pytest.mark.parametrize("method", matrix(["fedper", "ditto"], lambda name: name == "fedper"))
def test_seen_users_are_scored_with_their_state_of_the_chosen_round(method, tmp_path, monkeypatch):
    # Whether a late round validates worse depends on the processor's rounding, so none may win.
    consider = Rounds._consider
    monkeypatch.setattr(Rounds, "_consider", lambda *given: given[1] <= 6 and consider(*given))
    keys = f"methods=[{{name: {method}, local_rate: 0.7}}]", "evaluation.every=1", "runtime.nodes=2"
    long = run(tmp_path / "long", *keys, "rounds=12", "save_personal_models=[seen]")
    chosen = read_results(long).manifest.cells[0].chosen_round
    short = run(tmp_path / "short", *keys, f"rounds={chosen}", "save_personal_models=[seen]")
    assert chosen < 12
    assert_same(saved_tensors(long), saved_tensors(short))
