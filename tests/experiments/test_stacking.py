"""run.json says "stacked" only where users were stacked."""

import logging

import pytest
from experiments.running import methods
from helpers import BUILT_IN, FEDERATED, history, manifest, run

from fedpersonal.clients.groups import Stack
from fedpersonal.experiments import runner

SMALL = [
    "dataset={name: digits, zeta: 1, training_users: 4, validation_users: 0, unseen_users: 0,"
    " examples_per_user: 10, seen_test_examples: 4}",
    "rounds=1",
]


@pytest.fixture
def stacks(monkeypatch):
    """The labels of the methods for which a node ran a stack."""
    found, running, weights, unwatched = set(), [], Stack.weights, runner._run_trial

    def run_trial(evaluation, *others):
        running.append(evaluation.rounds.trial.method.label)
        unwatched(evaluation, *others)

    monkeypatch.setattr(runner, "_run_trial", run_trial)
    monkeypatch.setattr(Stack, "weights", lambda *own: found.add(running[-1]) or weights(*own))
    return found


def said(folder):
    return {trial["method"]: trial["stacking"] for trial in manifest(folder)["cells"]}


def test_it_is_true_of_every_method(tmp_path, stacks):
    names = [name for name, method in BUILT_IN.items() if not method.reads_tokens]
    found = said(run(tmp_path, *SMALL, methods(*names)))
    assert list(found) == names
    assert {name for name, rule in found.items() if rule.startswith("stacked")} == stacks
    assert {*FEDERATED, "knn-per", "local"} <= stacks
    assert {found[name] for name in found.keys() - stacks} == {"one by one: as the method needs"}
    assert {line["method"] for line in history(tmp_path) if line["stacked"]} == stacks - {"local"}


def test_it_is_true_of_the_methods_of_tokens(tmp_path, stacks, text):
    names = [name for name, method in BUILT_IN.items() if method.reads_tokens]
    names.remove("private-counts")  # it needs an epsilon
    found = said(
        run(
            tmp_path / "run", *text, "dataset.labels=last", "rounds=1", methods(*names, "fedavg-ft")
        )
    )
    assert len(found) > 2 and not stacks
    assert all(rule.startswith("one by one: ") for rule in found.values())


def test_nodes_with_too_few_users_are_not_said_to_stack(tmp_path, stacks):
    found = said(run(tmp_path, *SMALL, "methods=[fedavg-ft]", "runtime.nodes=2"))
    assert found == {"fedavg-ft": "one by one: no node had enough users of like size"}
    assert not stacks


def test_a_stack_that_fails_says_why_once(tmp_path, monkeypatch, caplog):
    def fail(*_):
        raise MemoryError("no room")

    monkeypatch.setattr(Stack, "weights", fail)
    with caplog.at_level(logging.WARNING, "fedpersonal"):
        found = said(run(tmp_path, *SMALL, "rounds=3", "methods=[fedavg-ft]"))
    assert found == {"fedavg-ft": "one by one: a stack failed with MemoryError: no room"}
    assert caplog.text.count("no room") == 1
    assert [(line["users"], line["stacked"]) for line in history(tmp_path)] == [(4, 0)] * 3
