"""A stack of users gives what its users give one by one."""

import logging
from dataclasses import replace

import pytest
import torch
from flwr.app import ConfigRecord
from helpers import (
    DEVICES,
    SCHEMAS,
    VARIANTS,
    Federation,
    assert_same,
    client_of,
    examples,
    learner_of,
    matrix,
    network,
    split_network,
    unequal_users,
    user,
)
from torch import nn

from fedpersonal import Aggregator, protocol
from fedpersonal.clients import tasks
from fedpersonal.core.examples import Examples, TrainRows
from fedpersonal.core.stacks import StackedLearner, StackedRows, stack_weights
from fedpersonal.core.tensors import with_prefix
from fedpersonal.datasets.users import User
from fedpersonal.methods import Call, FedAvgFT, Method
from fedpersonal.schema import Schema, Task

pytestmark = pytest.mark.usefixtures("made_up_flops")


@pytest.fixture
def stacks(monkeypatch):
    """The sizes of the stacks that were worked on whole. One that fails is redone user by user."""
    done, for_each_user = [], tasks.for_each_user

    def noting(users, step, *rest):
        def noted(group):
            step(group)
            if len(group.users) > 1:
                done.append(len(group.users))

        for_each_user(users, noted, *rest)

    monkeypatch.setattr(tasks, "for_each_user", noting)
    return done


def token_network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Embedding(6, 5), nn.Tanh(), nn.Linear(5, 6)).double()


class LogSoftmax(nn.Module):
    def forward(self, logits):
        return logits.log_softmax(-1)


def without_last_bias():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 5), nn.Linear(5, 3, bias=False), LogSoftmax()).double()


def outcome(federation, method, rounds, **settings):
    weights = federation.start(method, rounds, batch_size=3, **settings) or federation.initial
    strategy, result = federation.strategy, federation.result
    calls, server = (
        [Call(f"v{seed}") for seed in range(5)],
        strategy.connect(federation.grid, ConfigRecord()),
    )
    models = server.call(protocol.EXPORT, calls, strategy.shared_tensors(weights), epochs=[2])
    for call, model in zip(calls, models, strict=True):
        weights = weights | with_prefix(f"{call.user} ", model.tensors)
    measures = {
        f"{at} {key}": torch.tensor(value, dtype=torch.float64)
        for metrics in (result.train_metrics_clientapp, result.evaluate_metrics_clientapp)
        for at, record in metrics.items()
        for key, value in record.items()
        if not key.startswith(("message", "stacked"))
    }
    return weights | measures


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("method", "variant", "kind", "rule"),
    matrix(
        [
            (*each, *layers)
            for each in [*VARIANTS, ("local", {})]
            for layers in [("mlp", "cpu"), ("vgg", "cuda")]
        ],
        lambda method, variant, kind, rule: (
            (kind == "mlp" and not variant) or method == "fedavg-ft"
        ),
    ),
    ids=str,
)
def test_weights_losses_scores_and_flops_agree(method, variant, kind, rule, device, stacks):
    rounds = 2 * (method != "local")
    variant = variant | ({"loss_after_epochs": [1, 2]} if method in ("afml", "fedmaml") else {})
    plain, stacked = (
        outcome(
            Federation(unequal_users(kind), network(kind), 1, SCHEMAS[kind], on, stack),
            method,
            rounds,
            evaluate_every=2,
            evaluate_epochs=[0, 2],
            **variant,
        )
        for on, stack in (("cpu", None), (device, rule))
    )
    assert stacks == [5] * (4 if rounds else 1)
    assert_same(plain, stacked, 1e-7)


@pytest.mark.parametrize(
    ("method", "variant"),
    matrix(
        [*VARIANTS, ("local", {})],
        lambda method, variant: not variant and method in ("afml", "ditto", "proto-prior"),
    ),
    ids=str,
)
def test_dropout_draws_the_same_in_a_stack(method, variant, stacks):
    def with_dropout():
        model = split_network(nn.Dropout(0.3))
        model.classifier = nn.Sequential(nn.Dropout(0.2), model.classifier)
        return model

    rounds = int(method != "local")
    plain, stacked = (
        outcome(
            Federation(unequal_users(), with_dropout(), 1, stack=stack),
            method,
            rounds,
            evaluate_every=0,
            **variant,
        )
        for stack in (None, "cpu")
    )
    assert stacks == [5] * (1 + rounds)
    assert_same(plain, stacked, 1e-9)


@pytest.mark.parametrize("method", ["fedper", "fedrep", "ditto"])
def test_users_with_and_without_state_agree_in_one_stack(method, stacks):
    plain, stacked = (
        outcome(Federation(unequal_users(), nodes=1, stack=stack), method, 3, users_per_round=3)
        for stack in (None, "cpu")
    )
    assert stacks.count(3) == 3
    assert_same(plain, stacked, 1e-9)


@pytest.mark.parametrize(
    ("method", "kind", "build", "settings"),
    [
        ("proto-prior", "vgg", lambda: network("vgg"), {"jitter": 1, "mirror": True}),
        *(
            (method, *own, {})
            for method in ("proto-prior", "proto-maml")
            for own in [("lstm", token_network), ("mlp", without_last_bias)]
        ),
    ],
)
def test_prototypes_agree(method, kind, build, settings, stacks):
    plain, stacked = (
        outcome(
            Federation(unequal_users(kind), build(), 1, SCHEMAS[kind], stack=stack),
            method,
            1,
            **settings,
        )
        for stack in (None, "cuda")
    )
    assert stacks == [5] * 3
    assert_same(plain, stacked, 1e-7)


def test_regression_agrees(stacks):
    def as_numbers(rows):
        return Examples(rows.inputs, rows.targets.double()[:, None].expand(-1, 3))

    users = {
        name: User(replace(own.train, all=as_numbers(own.train.all)), as_numbers(own.held_out))
        for name, own in unequal_users().items()
    }
    schema = Schema(Task.REGRESSION, (4,), 3)
    plain, stacked = (
        outcome(Federation(users, split_network(), 1, schema, stack=stack), "fedmaml", 1)
        for stack in (None, "cpu")
    )
    assert stacks == [5] * 3
    assert_same(plain, stacked, 1e-9)


def test_one_users_fault_costs_its_stack_nothing(caplog):
    good = {f"t{seed}": user(seed) for seed in range(4)}
    rows = good["t0"].train
    bad = replace(good["t0"], train=rows.with_inputs(rows.all.inputs * torch.nan))
    with caplog.at_level(logging.WARNING):
        trained = Federation(good | {"t9": bad}, nodes=1, stack="cpu").start("fedavg-ft")
    assert_same(trained, Federation(good).start("fedavg-ft"), 1e-12)
    assert caplog.text.count("left out") == caplog.text.count("left out t9: FloatingPoint") == 1


@pytest.mark.parametrize(
    ("method", "variant", "stacked"),
    matrix(
        [(*each, stacked) for each in VARIANTS for stacked in (False, True)],
        lambda method, variant, stacked: method in ("afml", "ditto"),
    ),
    ids=str,
)
def test_no_update_waits_for_its_device(method, variant, stacked):
    """The `meta` device has shapes and no values, so reading one back from it raises."""
    federation = Federation()
    shared = federation.start(method, **variant)
    shared = {k: w.to("meta") for k, w in federation.strategy.shared_tensors(shared).items()}
    rows, generator = user(0).train, torch.Generator()
    if stacked:
        rows = StackedRows.of([rows, TrainRows(examples(9), 2)])
        shared, generator = stack_weights(shared, 2), [generator, torch.Generator()]
    learner = learner_of(network())
    if stacked:
        learner = StackedLearner(learner.network, learner.task)
    client = client_of(learner, shared, rows.to(torch.device("meta")), generator=generator)
    loss = Method.resolve({"name": method, "batch_size": 3, **variant}).client_update(client).loss
    assert loss.is_meta and loss.shape == ((2,) if stacked else ())


class Replaced(FedAvgFT):
    """Its step is right for one user alone."""

    def client_update(self, client):
        if client.rows.all.inputs.dim() != 2:
            raise ValueError("one user at a time")
        return super().client_update(client)


class Mistaken(Replaced):
    stacks = True


def test_a_stack_that_fails_says_why_once_and_is_not_reported_as_stacked(caplog):
    federation = Federation(unequal_users(), nodes=1, stack="cpu")
    trained = federation.start(f"{__name__}:Mistaken", 3, evaluate_every=0)
    assert_same(trained, Federation(unequal_users(), nodes=1).start("fedavg-ft", 3), 1e-12)
    assert [line for line in caplog.messages if "a stack" in line] == [
        f"{federation.strategy.method.label}: a stack of users failed, so they went one by one: "
        "ValueError: one user at a time"
    ]
    metrics = federation.result.train_metrics_clientapp[3]
    assert (metrics["users"], metrics["left_out"], metrics["stacked"]) == (5, 0, 0)
    assert not federation.strategy.federation.stacked


def test_a_subclass_that_replaces_a_step_does_not_inherit_stacks(stacks):
    federation = Federation(unequal_users(), nodes=1, stack="cpu")
    federation.start(f"{__name__}:Replaced")
    assert not stacks and not federation.strategy.federation.stack_error


class Viewing(FedAvgFT):
    stacks = True

    def client_update(self, client):
        assert all(weight.view(-1).is_contiguous() for weight in client.weights.values())
        return super().client_update(client)


class ViewingAggregator(Aggregator):
    def per_user(self, update, origin):
        return {name: tensor.view(-1).view_as(tensor) for name, tensor in update.items()}


@pytest.mark.parametrize(
    ("method", "aggregator"), [(f"{__name__}:Viewing", "mean"), ("fedavg-ft", ViewingAggregator())]
)
def test_others_code_gets_a_stack_in_the_usual_layout(method, aggregator, stacks):
    Federation(nodes=1, stack="cpu").start(method, evaluate_every=0, aggregator=aggregator)
    assert stacks == [4]


def pass_on(name):
    return lambda self, *arguments: getattr(FedAvgFT, name)(self, *arguments)


@pytest.mark.parametrize(
    ("step", "stays"),
    [
        *((step, False) for step in ("client_update", "personalize", "personal_model")),
        *((step, False) for step in ("train", "batches")),
        *((step, True) for step in ("server_update", "init", "regularizer", "personal")),
    ],
)
@pytest.mark.parametrize("mixin", [False, True])
def test_only_steps_that_see_no_stack_leave_it_allowed(step, stays, mixin):
    members = {step: pass_on(step), "__module__": __name__}
    bases = (type("Mixin", (), members), FedAvgFT) if mixin else (FedAvgFT,)
    kind = type("Own", bases, {"__module__": __name__} if mixin else members)
    assert kind().can_stack == stays


@pytest.mark.parametrize(("method", "variant"), VARIANTS, ids=str)
def test_a_round_counts_as_stacked_only_where_it_was(method, variant, stacks):
    federation = Federation(nodes=1, stack="cpu")
    federation.start(method, evaluate_every=0, **variant)
    assert federation.result.train_metrics_clientapp[1]["stacked"] == sum(stacks)
    assert sum(stacks) == 4
