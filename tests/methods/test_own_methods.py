"""Methods written outside the package: the FedProx example, and one with a task of its own."""

import shutil
import sys
from pathlib import Path

import pytest
import torch
from helpers import Federation, assert_same, distance, split_network, unequal_users, user
from methods.references import stepped

from fedpersonal.methods import Call, ClientUpdate, ExchangeMethod, Method, Skip, task

pytestmark = pytest.mark.usefixtures("made_up_flops")

EXAMPLE = Path(__file__).parents[2] / "strategies" / "fedprox.py"


@pytest.fixture
def fedprox(tmp_path, monkeypatch):
    shutil.copy(EXAMPLE, tmp_path / "my_fedprox.py")
    monkeypatch.syspath_prepend(tmp_path)
    yield "my_fedprox:FedProx"
    sys.modules.pop("my_fedprox", None)


def test_fedprox_is_a_plain_torch_loop_with_its_penalty(fedprox):
    federation, rows = Federation({"t0": user(0)}, split_network()), user(0).train.all
    own = federation.initial
    for _ in range(2):
        shared = own
        for _ in range(3):
            own = stepped(own, rows, 0.3, pull=(0.7, shared))
    assert_same(federation.start(fedprox, 2, mu=0.7, local_rate=0.3, local_epochs=3), own, 1e-12)


def test_fedprox_stacks_users_of_unequal_size_and_without_mu_is_fedavg(fedprox):
    def trained(method, stack, **settings):
        federation = Federation(unequal_users(), nodes=1, stack=stack)
        weights = federation.start(method, 2, batch_size=3, evaluate_every=0, **settings)
        metrics = federation.result.train_metrics_clientapp[2]
        assert metrics["stacked"] == (5 if stack else 0)
        return weights | {"loss": torch.tensor(metrics["train_loss"], dtype=torch.float64)}

    pulled = trained(fedprox, None, mu=0.7)
    assert_same(trained(fedprox, "cpu", mu=0.7), pulled, 1e-12)
    for stack in (None, "cpu"):
        plain = trained("fedavg-ft", stack)
        assert_same(trained(fedprox, stack, mu=0), plain)
        assert distance(plain, pulled) > 1e-3


class InPlace(Method):
    stacks = True

    def client_update(self, client):
        loss = client.learner.loss(client.weights, client.rows.all)
        loss.sum().backward()
        with torch.no_grad():
            for tensor in client.weights.values():
                tensor -= 0.3 * tensor.grad
        return ClientUpdate(client.weights, loss.detach())


@pytest.mark.parametrize("stack", [None, "cpu"])
def test_a_step_in_place_leaves_other_users_weights_alone(stack):
    users = {f"t{seed}": user(seed) for seed in range(3)}
    federation = Federation(users, split_network(), nodes=1, stack=stack)
    each = [stepped(federation.initial, own.train.all, 0.3) for own in users.values()]
    expected = {name: sum(own[name] for own in each) / 3 for name in federation.initial}
    assert_same(federation.start(f"{__name__}:InPlace"), expected, 1e-12)


class Priors(ExchangeMethod):
    """The last bias is the logarithm of all users' counts of each class, and the user's own."""

    extra: int = 0

    @task("count")
    def count(self, client, payload):
        if len(client.rows.all) < 5:
            raise Skip("too few to tell")
        return {"counts": client.rows.all.targets.bincount(minlength=3) + payload["extra"]}

    def prepare(self, federation, shared):
        payload = {"extra": torch.tensor(self.extra)}
        calls = [Call(name, payload) for name in federation.training_users]
        results = federation.call("count", calls)
        for call, result in zip(calls, results, strict=True):
            federation.record(call.user).notes += filter(None, [result.note, result.error])
        counts = sum(result.tensors["counts"] for result in results if result.tensors)
        return shared | {"classifier.bias": counts.double().log()}

    def personalize(self, client):
        own = client.rows.all.targets.bincount(minlength=3)
        yield {"classifier.bias": (client.weights["classifier.bias"].exp() + own).log()}


def test_an_exchange_method_calls_a_task_of_its_own():
    users = {"t0": user(0), "t1": user(1), "t2": user(2, rows=4, support=2), "u0": user(3)}
    counts = {name: own.train.all.targets.bincount(minlength=3) for name, own in users.items()}
    federation, pooled = Federation(users, split_network()), counts["t0"] + counts["t1"] + 2 * 4
    shared = federation.start(f"{__name__}:Priors", extra=4)
    assert_same(shared, federation.initial | {"classifier.bias": pooled.double().log()})
    assert len(federation.exchanges("count")) == 2  # one for each node
    scores = federation.strategy.personalize(federation.grid, federation.result.arrays)
    assert list(scores) == list(users)
    assert federation.strategy.federation.record("t2").notes == ["too few to tell"]
    for name in users:
        bias = {"classifier.bias": (pooled + counts[name]).double().log()}
        assert_same(federation.exported(shared, name, epochs=0), shared | bias, 1e-12)


@pytest.mark.parametrize("name", ["prepare", "model_dump", "__init__"])
def test_only_a_marked_function_is_a_task(name):
    federation = Federation(model=split_network())
    federation.start(f"{__name__}:Priors")
    (result,) = federation.strategy.federation.call(name, [Call("t0")])
    assert f"has no task {name!r}" in result.error
