"""AdvPL and its baselines as messages: what moves, and what a user is left with."""

from collections import Counter
from dataclasses import replace

import pytest
import torch
from flwr.app import ArrayRecord
from helpers import Federation, assert_same, distance, examples, matrix, split_network, task_of
from methods.advpl.federating import BORROWING, PERSONAL, SHARING, Sharers, people, quick, someone

from fedpersonal import protocol
from fedpersonal.core.examples import Examples, TrainRows
from fedpersonal.datasets.users import User
from fedpersonal.errors import BadInputError
from fedpersonal.schema import Schema, Task
from fedpersonal.strategies import AdvPL

pytestmark = pytest.mark.usefixtures("made_up_flops")

ONE_OF_A_KIND = "advpl", "global-ft", "ngram"


@pytest.mark.parametrize("method", matrix(PERSONAL, lambda name: name in ONE_OF_A_KIND))
def test_no_test_row_is_scored_sent_or_trained_on(method):
    """Reading one raises, and so would fail that user."""

    class Unreadable(Examples):
        def __getattribute__(self, name):
            if name in ("inputs", "targets"):
                raise AssertionError("a test row was read")
            return super().__getattribute__(name)

        def to(self, device):
            return self

    users = people() | {"u0": someone(8), "v0": someone(9)}
    guarded = {name: replace(own, held_out=Unreadable(None, None)) for name, own in users.items()}
    free, watched = Sharers(users).run(method), Sharers(guarded).run(method)
    assert [record.error for record in watched.records.values()] == [""] * 4
    assert watched.ledger == free.ledger
    assert_same(watched.models(), free.models())
    assert {result.error for result in watched.tested("t0")} == {
        "AssertionError: a test row was read"
    }


@pytest.mark.parametrize("method", matrix(SHARING, lambda name: name in ONE_OF_A_KIND))
def test_only_training_users_train_rows_leave_and_the_ledger_counts_them(method):
    users = people() | {"u0": someone(8), "v0": someone(9)}
    federation = Sharers(users).run(method)
    sent = federation.samples_sent()
    for owner, row in sent:
        rows = users[owner].train.all
        assert owner.startswith("t")
        assert list(row) in torch.cat([rows.inputs, rows.targets], 1).tolist()
    given = Counter()
    for (giver, receiver), count in federation.ledger.items():
        assert giver != receiver or method not in BORROWING
        given[giver] += count
    assert given == Counter(owner for owner, _ in sent)
    assert len(sent) == 4 * 12


def test_a_node_refuses_to_offer_a_new_users_rows_even_if_asked():
    federation = Sharers(people() | {"u0": someone(8)}).run("pl-rand")
    federation.server.relay({"t0": {"u0": [0, 1]}})
    assert ("u0", "t0") not in federation.ledger
    assert "only training users offer rows" in federation.records["t0"].notes[0]


def test_neighbours_answer_with_scores_alone_and_models_stay_home():
    federation = Sharers().run("advpl")
    for _, reply in federation.exchanges("scores"):
        assert {t.shape for t in protocol.read_tensors(reply.content).values()} == {(12, 2)}
    for _, reply in federation.exchanges("selector"):
        names = list(protocol.read_tensors(reply.content))
        assert any("discriminator" in name for name in names) and any(
            "encoder" in name for name in names
        )
        assert not any("decoder" in name or ".output." in name for name in names)
    for _, reply in federation.exchanges(protocol.PERSONALIZE):
        assert protocol.read_tensors(reply.content) == {}
    tasks = "selector", "scores", protocol.FETCH, protocol.DELIVER, protocol.PERSONALIZE
    messages = Counter(task_of(message) for message, _ in federation.traffic)
    assert messages == dict.fromkeys([protocol.REGISTER, *tasks], 2)  # one for each node


@pytest.mark.parametrize("method", matrix(PERSONAL, lambda name: name in ONE_OF_A_KIND))
def test_layouts_and_message_limits_change_nothing(method):
    users = {f"t{seed}": someone(seed, rows=150) for seed in range(3)}
    limit = 2**15 if method != "ngram" else 2**19
    many = {"budget": 300} if method in BORROWING else {}
    one = Sharers(users, nodes=1).run(method, **many)
    for nodes in (1, 3):
        other = Sharers(users, nodes).run(method, message_bytes=limit, **many)
        sizes = [protocol.message_bytes(each.content) for pair in other.traffic for each in pair]
        assert max(sizes) <= limit
        if nodes == 1 and method in BORROWING:
            assert len(other.traffic) > len(one.traffic)
        assert other.ledger == one.ledger
        assert_same(other.models(), one.models())


def test_a_limit_that_no_selector_fits_names_itself():
    with pytest.raises(BadInputError, match=r"advpl\.message_bytes: .* needs \d+; raise it"):
        Sharers().run("advpl", message_bytes=5000)


@pytest.mark.parametrize(("neighbours", "each"), [(2, 2), (9, 5), (["t1", "t2"], None)])
def test_neighbours_bound_who_is_asked(neighbours, each):
    federation = Sharers(people(6)).run("pl-rand", neighbours=neighbours, budget=1000)
    givers = {name: {g for g, r in federation.ledger if r == name} for name in federation.users}
    for name, own in givers.items():
        assert len(own) == each if each else own == {"t1", "t2"} - {name}
    asked = [
        protocol.read_body(m.content, protocol.Request) for m, _ in federation.exchanges("scores")
    ]
    assert sum(len(body.users) for body in asked) == len(federation.ledger)


def test_an_unknown_neighbour_is_refused():
    with pytest.raises(BadInputError, match="no training user is called 't7'"):
        Sharers().run("pl-rand", neighbours=["t7"])


def test_threshold_and_band_bound_the_similarity():
    users = people()

    def similarity(rows, to):
        def counts(part):
            return torch.nn.functional.one_hot(part.inputs, 6).float().mean(1)

        return (1 + torch.cosine_similarity(counts(rows), counts(to).mean(0, keepdim=True))) / 2

    found = similarity(users["t1"].train.all, users["t0"].train.all)
    for settings, expected in [
        ({"threshold": 0.88}, found > 0.88),
        ({"band": [0.8, 0.88]}, (found >= 0.8) & (found <= 0.88)),
    ]:
        ledger = Sharers(users).run("pl-cos", budget=1000, **settings).ledger
        assert 0 < ledger["t1", "t0"] == int(expected.sum()) < 12


@pytest.mark.parametrize(
    ("rows", "settings", "note"),
    [
        (3, {}, "trained alone: too few rows to learn a selector from"),
        (12, {"threshold": 1}, "trained alone: no sample scored above the threshold"),
    ],
)
def test_a_user_who_borrows_nothing_gets_pls_model_and_a_note(rows, settings, note):
    users = people(3) | {"t9": someone(9, rows)}
    federation = Sharers(users).run("advpl", **settings)
    record = federation.records["t9"]
    assert (record.notes, record.received, record.error) == ([note], 0, "")
    ours, alone = (
        {key: t for key, t in each.models().items() if key.startswith("t9")}
        for each in (federation, Sharers(users).run("pl"))
    )
    assert_same(ours, alone)
    assert federation.tested("t9")[0].scores


@pytest.mark.parametrize("method", matrix(PERSONAL, lambda name: name in ONE_OF_A_KIND))
def test_a_user_without_rows_keeps_what_it_was_sent(method):
    federation = Sharers(people(3) | {"t9": someone(9, 0)}).run(method)
    assert "it has no train rows" in federation.records["t9"].notes[-1]
    assert federation.tested("t9")[0].scores


def test_a_faulty_neighbour_is_named_and_costs_the_rest_nothing():
    broken = someone(9)
    broken = replace(broken, train=broken.train.with_inputs(broken.train.all.inputs + 99))
    federation = Sharers(people(3) | {"t9": broken}).run("advpl")
    assert federation.records["t9"].error.startswith("IndexError")
    assert "1 neighbours offered nothing: IndexError" in federation.records["t0"].notes[0]
    assert federation.result.evaluate_metrics_clientapp[1]["users"] == 3


@pytest.mark.parametrize("first", ["fedavg-ft", "afml"])
def test_it_starts_from_any_strategys_model(first):
    still = {"warm_steps": 0, "joint_steps": 0, "closing_steps": 0}
    federation = Sharers().run("advpl", rounds=2, start=first, **still)
    expected = Sharers().start(first, 2)
    assert distance(expected, federation.initial) > 0
    assert_same({name: federation.models()[f"t0 {name}"] for name in expected}, expected)


@pytest.mark.parametrize("selector", ["ours", "paper"])
def test_vectors_and_regression_work_too(selector):
    def own(seed):
        rows = examples(40, seed, dtype=torch.float32).inputs
        rows = Examples(rows, rows[:, :3])
        return User(TrainRows(rows[:30], 5), rows[:0], validation=rows[30:])

    users = {f"t{seed}": own(seed) for seed in range(3)}
    federation = Federation(users, split_network().float(), schema=Schema(Task.REGRESSION, (4,), 3))
    strategy = AdvPL(**quick("advpl") | {"joint_steps": 60, "selector": selector})
    result = strategy.start(federation.grid, ArrayRecord(federation.initial))
    metrics = result.evaluate_metrics_clientapp[1]
    assert (metrics["users"], metrics["samples"]) == (3, 36)
    assert metrics["mse"] < 0.5  # the targets' variance is 1


CHANGES = {
    "advpl": {
        "batch_size": 4,
        "rate": 0.3,
        "dropout": 0,
        "closing_steps": 0,
        "closing_rate": 0.1,
        "warm_steps": 0,
        "joint_steps": 1,
        "budget": 3,
        "threshold": 0.99,
        "band": [0, 0.01],
        "neighbours": 1,
        "pick": "top",
        "own_share": 0.9,
        "selector": "paper",
        "selector_steps": 60,
        "code": 6,
        "autoencoder_width": 4,
        "snippet": 2,
        "usefulness": True,
        "adversary": "paper",
        "adversary_weight": 2,
        "importance": 3,
    },
    "advpl-paper": {"autoencoder_layers": 2},
    "global": {"pooled_steps": 1, "rate": 0.3, "batch_size": 4, "dropout": 0},
    "global-ft": {"closing_steps": 1, "closing_rate": 0.1},
    "ngram": {"order": 2, "pooled_weight": 0},
}


@pytest.mark.parametrize(
    ("method", "key", "value"),
    matrix(
        [(method, *change) for method, changes in CHANGES.items() for change in changes.items()],
        lambda method, key, value: method != "advpl" or key in ("usefulness", "adversary"),
    ),
)
def test_a_setting_changes_the_models(method, key, value):
    # Without validation rows, so that no phase is undone by stopping early.
    users = {name: replace(own, validation=None) for name, own in people(3).items()}
    usual, changed = (
        [tensor.tolist() for tensor in Sharers(users).run(method, **settings).models().values()]
        for settings in ({}, {key: value})
    )
    assert usual != changed


def test_the_baselines_differ_from_each_other():
    users = {name: replace(own, validation=None) for name, own in people(3).items()}
    models = [Sharers(users).run(method).models() for method in PERSONAL]
    assert len({str([t.tolist() for t in own.values()]) for own in models}) == len(PERSONAL)
