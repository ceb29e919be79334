"""A newcomer's mistakes in a method: each is harmless, or fails it with a message of its cause."""

import pytest
import torch
from helpers import Federation, assert_same, split_network, user

from fedpersonal import Metric
from fedpersonal.errors import BadInputError, MethodFailedError
from fedpersonal.methods import ClientUpdate, FedAvgFT, Method
from fedpersonal.metrics import score
from fedpersonal.schema import Schema, Task

pytestmark = pytest.mark.usefixtures("made_up_flops")

HEAD = ["classifier.weight", "classifier.bias"]
VECTOR = Metric(lambda targets, outputs: targets, True)
UNDEFINED = Metric(lambda targets, outputs: outputs[:0].mean(), True)


def federation():
    users = {name: user(seed) for seed, name in enumerate(["t0", "t1", "v0", "v1", "v2", "v3"])}
    return Federation(users, split_network())


@pytest.fixture
def start(monkeypatch):
    """Two rounds of FedAvg-FT with these members in place of its own."""

    def run(users=None, **members):
        kind = type("Mine", (FedAvgFT,), {"__module__": __name__, **members})
        monkeypatch.setitem(globals(), "Mine", kind)
        users = users or federation()
        trained = users.start(f"{__name__}:Mine", 2, evaluate_every=1)
        return trained, users.result

    return run


def changing(change):
    return {
        "client_update": lambda self, client: change(FedAvgFT.client_update(self, client), client)
    }


def without_head(update, client):
    return update._replace(tensors={n: t for n, t in update.tensors.items() if n not in HEAD})


@pytest.mark.parametrize(
    ("members", "message"),
    [
        (changing(lambda update, _: update.tensors), "must return a ClientUpdate, not dict"),
        (changing(lambda update, _: {}["fc"]), r"KeyError: 'fc' \(in <lambda>, test_checks.py:\d"),
        (
            changing(lambda u, _: u._replace(tensors=u.tensors | {"c": torch.ones(1)})),
            "returns `c`; to share it, give it in `init`",
        ),
        ({"personal": lambda *_: ["classifier"]}, "`classifier`, which is not in the `state_dict`"),
        ({"personal": lambda *_: HEAD, **changing(without_head)}, "must return the personal `cl"),
        ({"server_update": lambda *_: None}, "`server_update` failed.*dictionary with `cl"),
        (
            {"server_update": lambda self, w, mean, _: {n: t[None] for n, t in mean.items()}},
            r"`classifier.bias` of shape \[3\]",
        ),
    ],
)
def test_a_mistake_fails_the_method_and_is_named(members, message, start):
    with pytest.raises(MethodFailedError, match=message):
        start(**members)


def test_changing_the_rows_spoils_no_later_method(start):
    def spoil(update, client):
        client.rows.all.inputs.add_(1)
        client.rows.all.targets.zero_()
        return update

    users = federation()
    start(users, **changing(spoil))
    assert_same(users.start("fedavg-ft", 2), federation().start("fedavg-ft", 2))


@pytest.mark.parametrize("names", [lambda: iter(HEAD[:1]), lambda: HEAD[0]])
def test_personal_names_may_be_an_iterator_or_one_string(names, start):
    trained, _ = start(personal=lambda *_: names())
    initial = federation().initial
    assert [name for name in initial if initial[name].equal(trained[name])] == HEAD[:1]


def test_a_loss_and_the_servers_state_may_be_plain_numbers(start):
    counted = []

    def server_update(self, weights, mean, server):
        counted.append(server.state.get("steps"))
        server.state["steps"] = server.state.get("steps", 0) + 1
        return mean

    plain = changing(lambda update, _: ClientUpdate(update.tensors, 0.25))
    _, result = start(server_update=server_update, **plain)
    assert result.train_metrics_clientapp[2]["train_loss"] == 0.25
    assert counted[1].equal(torch.tensor(1))


@pytest.mark.parametrize("form", [lambda weights: weights, lambda weights: iter([weights])])
def test_one_model_stands_for_every_epoch(form, start):
    def personalize(self, client):
        return form(next(FedAvgFT.personalize(self, client)))

    scores, usual = (
        start(**members)[1].evaluate_metrics_clientapp[2]
        for members in ({"personalize": personalize}, {})
    )
    assert scores["accuracy_after_5"] == scores["accuracy_after_1"] == usual["accuracy_after_1"]


def test_gradients_need_a_server_step():
    class Gradients(Method):
        sends_weights = False

    with pytest.raises(BadInputError, match="needs a `server_update`"):
        Gradients.parse({}, "methods")


@pytest.mark.parametrize(
    ("name", "message"), [("VECTOR", "must return one number"), ("UNDEFINED", "return None where")]
)
def test_a_faulty_metric_is_named(name, message):
    schema, targets = Schema(Task.CLASSIFICATION, (4,), 3), torch.arange(3)
    with pytest.raises((TypeError, ValueError), match=f"{name}` .*{message}"):
        score([f"{__name__}:{name}"], schema, targets, torch.eye(3))
