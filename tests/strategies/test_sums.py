"""`Federation.aggregate` and the methods on it: what the server sees, layouts and faults."""

from dataclasses import replace

import pytest
import torch
from flwr.app import ArrayRecord
from flwr.clientapp import ClientApp
from helpers import assert_same, manifest, run, task_of, user_rows
from methods.summing import Summing, classes, normal, quantity, users_of
from torch import nn

import fedpersonal
from fedpersonal import protocol
from fedpersonal.clients import UserData, serve
from fedpersonal.errors import RunFailedError
from fedpersonal.methods.exchange import COHORT
from fedpersonal.runtime.inline import InlineGrid
from fedpersonal.strategies import PersonalizedStrategy

METHODS = ["mixed", "boosting", "gp"]
STEP, PROBES = COHORT + "step", normal(20, 3, seed=9)


def federation(outputs=1, nodes=2, users=6, rows=50):
    inputs = normal(users, rows, 3)
    hidden = inputs[..., 0] + normal(users, 1, seed=1) + normal(users, rows, seed=2) / 2
    if outputs == 1:
        return Summing(quantity(3), users_of(inputs, hidden, 5), nodes)
    labels = torch.bucketize(hidden, torch.linspace(-2, 2, outputs + 1)[1:-1])
    return Summing(classes(3, outputs), users_of(inputs, labels, 5), nodes)


def answers(found, method):
    return found.fit(method, steps=10).model_of("t001")(PROBES)


@pytest.mark.parametrize("outputs", [1, 3])
@pytest.mark.parametrize("method", METHODS)
def test_it_does_not_matter_how_users_are_spread_over_nodes(method, outputs):
    one, three = (answers(federation(outputs, nodes), method) for nodes in (1, 3))
    torch.testing.assert_close(one, three, rtol=0, atol=1e-3 if outputs == 1 else 0.02)


@pytest.mark.parametrize("method", METHODS)
def test_a_reply_is_one_sum_whatever_the_numbers_of_users_and_rows(method):
    def shapes(found):
        found.fit(
            method, steps=8, **({"splines": 6, "interactions": 0} if method == "mixed" else {})
        )
        for message, reply in found.traffic:
            sent = protocol.read_tensors(reply.content) if reply.content.array_records else {}
            parts = list(protocol.by_number(sent).values())
            assert len(parts) == task_of(message).startswith(COHORT)
            yield from ({name: own.shape for name, own in part.items()} for part in parts)

    few, many = (list(shapes(federation(2, 1, *size))) for size in ((3, 40), (9, 70)))
    assert len(few) > 8 and few == many


@pytest.mark.parametrize("method", METHODS)
def test_a_message_that_comes_twice_gets_the_same_answer(method):
    found, repeated = federation(3), []
    deliver = found.grid.deliver

    def twice(message):
        first, second = deliver(message), deliver(message)
        if task_of(message) == STEP:
            repeated.append(
                [protocol.read_tensors(own.result().content) for own in (first, second)]
            )
        return second

    found.grid.deliver = twice
    assert torch.equal(answers(found, method), answers(federation(3), method)) and repeated
    for pair in repeated:
        assert_same(*pair)


@pytest.mark.parametrize("method", METHODS)
def test_a_user_who_fails_is_left_out(method, caplog):
    broken, without = federation(nodes=1), federation(nodes=1)
    own = broken.users["t005"]
    rows = replace(own.train.all, targets=own.train.all.targets * torch.nan)
    broken.users["t005"] = replace(own, train=replace(own.train, all=rows))
    without = Summing(without.schema, dict(list(without.users.items())[:5]), 1)
    torch.testing.assert_close(answers(broken, method), answers(without, method), rtol=0, atol=1e-3)
    assert caplog.text.count("left out t005") == 1


@pytest.mark.parametrize("method", METHODS)
def test_an_absent_node_is_asked_again_and_never_left_out(method):
    def losing(count):
        found, lost = federation(), []
        send = found.grid.send_and_receive

        def sending(messages, timeout=None):
            replies = list(send(messages))
            if (
                task_of(messages[-1]) == STEP
                and len(found.exchanges(STEP)) > 4
                and len(lost) < count
            ):
                lost.append(replies.pop())
            return replies

        found.grid.send_and_receive = sending
        return found

    assert torch.equal(answers(losing(1), method), answers(federation(), method))
    with pytest.raises(RunFailedError, match="it needs every user"):
        answers(losing(2), method)


DIGITS = [
    "methods=[{name: mixed, steps: 6, splines: 0, interactions: 0}, {name: boosting, steps: 12},"
    " {name: gp, steps: 2}]",
    "dataset.zeta=1",
    "dataset.examples_per_user=40",
    "save_personal_models=[unseen]",
]


@pytest.fixture(scope="module")
def digits(tmp_path_factory):
    return run(tmp_path_factory.mktemp("digits"), *DIGITS, "runtime.nodes=2", report=True)


@pytest.mark.parametrize("method", METHODS)
def test_a_run_on_a_built_in_data_set(method, digits):
    rows = [r for r in user_rows(digits) if (r["method"], r["population"]) == (method, "unseen")]
    assert len(rows) == 5 and sum(float(row["value"]) for row in rows) / 5 > 0.6
    model = fedpersonal.load_model(digits, rows[0]["user"], method=method)
    assert model(torch.zeros(2, 1, 8, 8)).shape == (2, 10)
    assert (model.keys if method == "gp" else model.effects).any()
    assert not any(trial["error"] or trial["unscored"] for trial in manifest(digits)["cells"])


@pytest.mark.slow
def test_ray_gives_what_one_process_gives(digits, tmp_path):
    assert user_rows(run(tmp_path, *DIGITS, "runtime={engine: ray, nodes: 2}")) == user_rows(digits)


@pytest.mark.parametrize("method", METHODS)
def test_as_a_plug_in(method, tmp_path):
    inputs = normal(4, 80, 3)
    labels = (inputs[..., 0] > torch.linspace(-0.5, 0.5, 4)[:, None]).long()

    def users(context):
        return {
            f"user {at}": UserData(
                train=(inputs[at, :60], labels[at, :60]), test=(inputs[at, 60:], labels[at, 60:])
            )
            for at in range(context.node_config["partition-id"], 4, 2)
        }

    app, network = ClientApp(), nn.Linear(3, 2)
    serve(app, network, users, task="classification", state_dir=tmp_path)
    grid, strategy = InlineGrid(app, 2), PersonalizedStrategy({"name": method, "steps": 16})
    arrays = strategy.start(grid, ArrayRecord(network.state_dict()), 1).arrays
    scores = strategy.personalize(grid, arrays)
    assert len(scores) == 4 and sum(scores.values()) / 4 > 0.85
    said = fedpersonal.load_model(tmp_path, "user 3")(inputs[3, 60:]).argmax(1)
    assert (said == labels[3, 60:]).double().mean() == scores["user 3"]
