"""Nodes that raise, vanish, return or talk nonsense."""

import json
from itertools import product

import pytest
import torch
from flwr.app import Array, ArrayRecord, ConfigRecord, Error, Message, RecordDict
from flwr.common.constant import ErrorCode
from helpers import (
    FEDERATED,
    Federation,
    assert_same,
    history,
    matrix,
    run,
    task_of,
    user,
    user_rows,
)
from methods.advpl.federating import Sharers, people

from fedpersonal import protocol
from fedpersonal.errors import LOST, BadInputError, RunFailedError
from fedpersonal.methods.exchange import Result
from fedpersonal.protocol import Reply
from fedpersonal.report.problems import problems
from fedpersonal.report.results import read_results
from fedpersonal.strategies.validation import MAX_MISSED_ROUNDS

pytestmark = pytest.mark.usefixtures("made_up_flops")

BAD_NODE = 4  # of t2


def three():
    return Federation({f"t{n}": user(n) for n in range(3)}, nodes=3)


def tamper(federation, change, task=protocol.TRAIN, node=BAD_NODE):
    send = federation.grid.send_and_receive

    def tampered(messages, timeout=None):
        replies = []
        for message, reply in zip(messages, send(messages), strict=True):
            if (task_of(message), message.metadata.dst_node_id) == (task, node):
                content = change(reply.content)
                reply = None if content is None else Message(content, reply_to=message)
            replies.append(reply)
        return list(filter(None, replies))

    federation.grid.send_and_receive = tampered
    return federation


def tensors(change):
    def changed(content):
        content["arrays"] = protocol.pack(change(protocol.read_tensors(content)))
        return content

    return changed


def each(change):
    return tensors(lambda own: {name: change(tensor) for name, tensor in own.items()})


def saying(*results):
    return lambda content: protocol.write(Reply(results=results), content["arrays"])


def raw(result):
    def changed(content):
        content["config"] = ConfigRecord({"fedpersonal.Reply": json.dumps({"results": [result]})})
        return content

    return changed


def blob(data, stype):
    def changed(content):
        content["arrays"] = ArrayRecord({"tensors": Array("uint8", (len(data),), stype, data)})
        return content

    return changed


SPOILERS = {
    "KeyError": lambda content: Error(2, "Traceback\x1b[2J\n" * 999 + "KeyError"),
    "did not answer in time": lambda content: None,
    "was lost": lambda content: Error(ErrorCode.CLIENT_APP_CRASHED, ""),
    "not finite": each(lambda tensor: tensor * torch.nan),
    "absurdly long": each(lambda tensor: tensor + 1e6),
    "has the shape and type": each(lambda tensor: tensor[:1]),
    "torch.float16": each(torch.Tensor.half),
    "lacks tensor": tensors(lambda own: dict(list(own.items())[1:])),
    "unknown tensor": tensors(lambda own: own | {"more": torch.ones(1)}),
    "claims a weight of 1e+12": saying(Result(weight=1e12)),
    "not asked for": saying(Result(weight=1, error="so I say")),
    "does not match the users": saying(Result(weight=1), Result(error="so I say of another")),
    "does not match": saying(),
    "leaves out": saying(Result()),
    "greater than 0": raw({"weight": -1}),
    "results.0.loss": raw({"weight": 1, "loss": 1e308}),
    "malformed (KeyError": lambda content: RecordDict(),
    "malformed (Safetensor": blob(b"junk", "safetensors"),
    "malformed (TypeError": blob(b"\x80\x04N.", "pickle"),
    "mend me": lambda content: protocol.write(protocol.Refusal(reason="mend me")),
}


@pytest.mark.parametrize(
    ("method", "reason"),
    matrix(
        product(["fedavg-ft", "afml"], SPOILERS),
        lambda method, reason: method == "fedavg-ft" or reason in ("not finite", "absurdly long"),
    ),
)
def test_a_bad_reply_is_left_out_named_and_counted(method, reason, caplog):
    federation = tamper(three(), SPOILERS[reason])
    without = Federation({"t0": user(0), "t1": user(1)}).start(method, 2)
    assert_same(federation.start(method, 2), without)
    metrics = federation.result.train_metrics_clientapp[2]
    assert (metrics["users"], metrics["left_out"], metrics["applied"]) == (2, 1, 1)
    line = caplog.messages[-1] if "left out" in caplog.messages[-1] else caplog.text
    assert "Round 2: left out t2: " in line and reason in line and "\x1b[2J" not in line


def test_a_reply_over_the_size_limit_is_left_out(monkeypatch, caplog):
    monkeypatch.setattr(protocol, "MAX_BYTES", 10_000)
    federation = tamper(three(), tensors(lambda own: own | {"more": torch.ones(9999)}))
    federation.start("fedavg-ft")
    assert "over the limit of 10,000" in caplog.text


def test_a_node_that_lies_about_its_rows_from_the_start_is_left_out(caplog):
    def boast(content):
        registration = protocol.read_body(content, protocol.Registration).model_dump()
        registration["users"][0]["train_rows"] = 10**12
        return protocol.write(protocol.Registration(**registration))

    federation = tamper(three(), saying(Result(weight=1e12)))
    tamper(federation, boast, protocol.REGISTER).start("fedavg-ft")
    assert "left out t2: its weight is over `max_weight_ratio`" in caplog.text


def test_a_lone_absurd_reply_does_not_vouch_for_itself():
    federation = tamper(Federation({"t0": user(0)}, nodes=1), each(lambda t: t + 1e12), node=2)
    with pytest.raises(RunFailedError, match="absurdly long"):
        federation.start("fedavg-ft")


@pytest.mark.parametrize("method", matrix(FEDERATED, lambda name: name == "fedmaml"))
def test_a_round_without_a_quorum_changes_nothing_and_many_end_the_run(method):
    federation = tamper(three(), lambda content: None)
    assert federation.start(method, 2, quorum=0.9) == {}
    assert federation.result.train_metrics_clientapp[2]["applied"] == 0
    assert not any(name.startswith("optimizer") for name in federation.strategy.state())
    with pytest.raises(
        RunFailedError, match=r"10 rounds in a row missed the quorum\..* t2: its node"
    ):
        federation.start(method, MAX_MISSED_ROUNDS, quorum=0.9)


def test_the_superlinks_answer_for_a_lost_node_is_matched_to_it(caplog):
    federation = tamper(three(), lambda content: Error(ErrorCode.NODE_UNAVAILABLE, "gone"))
    send = federation.grid.send_and_receive

    def from_the_superlink(messages, timeout):
        replies = send(messages)
        for reply in filter(Message.has_error, replies):
            reply.metadata.__dict__["_src_node_id"] = 1
        return replies

    federation.grid.send_and_receive = from_the_superlink
    federation.start("fedavg-ft")
    assert f"left out t2: {LOST}" in caplog.text


def users_by_round(federation, online, **settings):
    """`online` has the nodes of each round."""
    connected = list(online[0])

    def change(server_round, arrays):
        connected[:] = online[min(server_round, len(online) - 1)]

    federation.grid.get_node_ids = lambda: connected
    federation.start("fedavg-ft", len(online), change, **settings)
    return [(m["users"], m["left_out"]) for m in federation.result.train_metrics_clientapp.values()]


def test_a_node_may_join_leave_and_return():
    online = [2, 3], [2, 3, 4], [2, 4], [2, 3, 4]
    assert users_by_round(three(), online, min_nodes=2) == [(2, 0), (3, 0), (2, 1), (3, 0)]


def test_a_node_that_stays_away_is_no_longer_sampled():
    online = [2, 3, 4], [2, 3], [2, 3]
    assert users_by_round(three(), online, wait=0.3, quorum=1)[1:] == [(2, 1), (2, 0)]


def test_a_node_that_returns_under_a_new_id_takes_its_old_place():
    federation = three()
    federation.grid._node_ids = range(2, 6)
    federation.grid._host.context(5).node_config["partition-id"] = 2
    online = [2, 3, 4], [2, 3, 4, 5], [2, 3, 5]  # for a while Flower lists both
    assert users_by_round(federation, online) == [(3, 0)] * 3
    assert_same(dict(federation.result.arrays.to_torch_state_dict()), three().start("fedavg-ft", 3))


def test_a_newcomer_that_does_not_fit_is_turned_away(caplog):
    def other_data(content):
        registration = protocol.read_body(content, protocol.Registration)
        return protocol.write(registration.model_copy(update={"data_hash": "other"}))

    federation = tamper(three(), other_data, protocol.REGISTER)
    assert users_by_round(federation, [[2, 3], [2, 3, 4]], min_nodes=2) == [(2, 0)] * 2
    assert "Node 4 cannot join: partitions 0 and 2 have different copies" in caplog.text
    with pytest.raises(BadInputError, match="different copies"):
        tamper(three(), other_data, protocol.REGISTER).start("fedavg-ft")


def test_a_node_that_is_lost_once_outside_the_rounds_is_asked_again():
    lost = iter([True])
    federation = tamper(three(), lambda c: None if next(lost, False) else c, protocol.EVALUATE)
    federation.start("fedavg-ft")
    assert list(federation.strategy.personalize(federation.grid, federation.result.arrays)) == [
        "t0",
        "t1",
        "t2",
    ]


@pytest.mark.parametrize("task", ["selector", protocol.FETCH, protocol.DELIVER])
def test_so_is_one_that_is_lost_in_a_phase_of_advpl(task):
    lost = iter([True])
    federation = tamper(Sharers(people(3), 3), lambda c: None if next(lost, False) else c, task)
    assert_same(federation.run("advpl").models(), Sharers(people(3), 3).run("advpl").models())


@pytest.mark.parametrize(
    ("task", "change", "note"),
    [
        ("scores", each(lambda scores: scores[1:]), "`scores` has the shape"),
        ("scores", each(lambda scores: scores * torch.nan), "not finite"),
        (protocol.FETCH, each(lambda rows: rows + 99), "samples do not fit"),
        (protocol.FETCH, each(lambda rows: rows.repeat(9, 1)), "samples do not fit"),
        (protocol.FETCH, tensors(lambda own: {"x": torch.ones(1)}), "malformed"),
        (protocol.FETCH, lambda c: protocol.write(Reply(results=[])), "not match"),
    ],
)
def test_a_bad_neighbour_spoils_nobodys_model(task, change, note):
    federation = tamper(Sharers(people(3), 3), change, task).run("advpl")
    assert note in " ".join(federation.records["t0"].notes)
    assert [record.error for record in federation.records.values()] == [""] * 3
    assert "t2" not in {giver for giver, _ in federation.ledger}


def test_random_failures_are_all_reported_and_do_not_depend_on_the_layout(tmp_path, caplog):
    settings = "failure_rate=0.3", "methods=[afml]", "rounds=25"
    folder = run(tmp_path / "one", *settings)
    lines = history(folder)
    failures = [(line["round"], name) for line in lines for name in line["failed"]]
    assert 18 <= len(failures) <= 42  # of 100
    assert all(line["users"] + len(line["failed"]) == 4 for line in lines)
    assert [line["applied"] for line in lines] == [line["users"] >= 2 for line in lines]
    assert all(
        f"Round {at}: left out {name}: it dropped out" in caplog.text for at, name in failures
    )
    assert f"{len(failures)} failed in rounds" in problems(read_results(folder))[0]
    others = history(run(tmp_path / "three", *settings, "runtime.nodes=3"))
    assert [line["failed"] for line in others] == [line["failed"] for line in lines]
    assert len(user_rows(folder)) == 3 * (12 + 5)
