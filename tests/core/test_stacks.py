"""A stack of users gives what its users give one by one."""

import logging
from dataclasses import replace

import pytest
import torch
from flwr.app import ConfigRecord
from helpers import (
    SCHEMAS,
    VARIANTS,
    Federation,
    assert_same,
    examples,
    network,
    split_network,
    user,
)
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from fedpersonal import protocol
from fedpersonal.clients.groups import Stack
from fedpersonal.clients.work import Work
from fedpersonal.config.registry import METHODS, parse_method
from fedpersonal.core.examples import Examples, TrainRows
from fedpersonal.core.learner import Learner
from fedpersonal.core.stacking import MAX_ROWS, Stacking
from fedpersonal.core.stacks import StackedLearner, StackedRows, stack_weights
from fedpersonal.datasets.users import User
from fedpersonal.schema import Schema, Task

STACKING = [each for each in VARIANTS if METHODS[each[0]].settings.stacks]
DEVICES = [
    "cpu",
    pytest.param(
        "cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
    ),
]


@pytest.fixture
def stacks(monkeypatch):
    """The sizes of the stacks that were worked on whole. One that fails is redone user by user."""
    done, attempt = [], Work._attempt

    def noting(work, action, group):
        def noted(part):
            action(part)
            if isinstance(part, Stack):
                done.append(len(part.users))

        attempt(work, noted, group)

    monkeypatch.setattr(Work, "_attempt", noting)
    return done


def unequal_users(kind="mlp"):
    shapes = [(7, 2), (13, 7), (8, 3), (14, 2), (10, 9)]
    return {
        f"{role}{seed}": replace(
            user(seed + 10 * (role == "v"), rows, support, kind=kind),
            held_out=examples(rows - 3, 50 + seed, kind),
        )
        for role in "tv"
        for seed, (rows, support) in enumerate(shapes)
    }


def outcome(federation, method, rounds, **settings):
    weights = federation.start(method, rounds, batch_size=3, **settings) or federation.initial
    strategy = federation.strategy
    strategy.greet(federation.grid, ConfigRecord())
    exchange = strategy.exchange(protocol.EXPORT, 1, [f"v{seed}" for seed in range(5)], epochs=[2])
    messages = exchange.messages(strategy.shared_tensors(weights), ConfigRecord())
    (reply,) = federation.grid.send_and_receive(messages)
    result = federation.result
    measures = {
        f"{at} {key}": torch.tensor(value, dtype=torch.float64)
        for metrics in (result.train_metrics_clientapp, result.evaluate_metrics_clientapp)
        for at, record in metrics.items()
        for key, value in record.items()
        if not key.startswith(("message", "stacked"))
    }
    return weights | protocol.read_tensors(reply.content) | measures


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("kind", "rule"), [("mlp", "cpu"), ("vgg", "cuda")])
@pytest.mark.parametrize(("method", "variant"), [*STACKING, ("local", {})], ids=str)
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


class OwnDropout(nn.Module):
    def forward(self, features):
        return nn.functional.dropout(features)


@pytest.mark.parametrize(
    ("model", "kind", "rule"),
    [
        (network(), "mlp", "stacked: 3 to"),
        (network("vgg"), "vgg", "one by one: the network has a Conv2d"),
        (network("lstm"), "lstm", "one by one: the network has a"),
        (split_network(nn.Dropout()), "mlp", "one by one: the network has a Dropout"),
        (split_network(nn.BatchNorm1d(5)), "mlp", "one by one: the network has a BatchNorm1d"),
        (split_network(OwnDropout()), "mlp", "one by one: torch.vmap cannot run"),
        (nn.Linear(4, 10**5).double(), "mlp", "one by one: the network has 500,000 weights"),
    ],
)
def test_the_rule_says_why(model, kind, rule):
    learner = Learner(model, SCHEMAS[kind].task)
    assert Stacking.choose(learner, examples(1, kind=kind).inputs, "cpu").rule.startswith(rule)


@given(sizes=st.lists(st.integers(0, 40) | st.integers(3000, 9000), max_size=40))
def test_groups_hold_everyone_once_and_keep_to_their_limits(sizes):
    groups = Stacking(StackedLearner(network(), Task.CLASSIFICATION), 6, "").groups(sizes)
    assert sorted(at for group in groups for at in group) == list(range(len(sizes)))
    for own in ([sizes[at] for at in group] for group in groups if len(group) > 1):
        assert 3 <= len(own) <= 6
        assert 0 < max(own) <= min(2 * min(own), MAX_ROWS / len(own))


@pytest.mark.parametrize(
    ("method", "variant", "stacked"),
    [*((*each, False) for each in VARIANTS), *((*each, True) for each in STACKING)],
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
    learner = (StackedLearner if stacked else Learner)(network(), Task.CLASSIFICATION)
    settings = parse_method({"name": method, "batch_size": 3, **variant})
    client = METHODS[method].load("clients")(settings, learner, 1)
    _, loss = client.update(learner.working_copy(shared), rows.to(torch.device("meta")), generator)
    assert loss.is_meta and loss.shape == ((2,) if stacked else ())
