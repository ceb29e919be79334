"""AdvPL under an epsilon: the sensitivity and the noise of each release, and what leaves a node."""

from collections import Counter
from dataclasses import replace
from itertools import permutations, product

import pytest
import torch
from helpers import (
    assert_same,
    client_of,
    distance,
    examples,
    learner_of,
    manifest,
    matrix,
    network,
    run,
    task_of,
    user,
)
from methods.advpl.federating import BORROWING, TOKENS, Sharers, people, quick, someone

from fedpersonal import BadInputError, protocol
from fedpersonal.core.examples import Examples
from fedpersonal.core.tensors import descend, norm
from fedpersonal.methods import Call, Method
from fedpersonal.methods.advpl import offers, private_training
from fedpersonal.privacy import local
from fedpersonal.privacy.accountant import Mechanism, epsilon_of
from fedpersonal.privacy.clipping import Clip
from fedpersonal.privacy.dp_sgd import DPSGD
from fedpersonal.privacy.noise import Noise
from fedpersonal.schema import InputColumn, Schema, Task

pytestmark = pytest.mark.usefixtures("made_up_flops")

ROW = {"epsilon": 4, "unit": "row"}
WINDOWS = replace(TOKENS, disjoint=True)
VECTORS = Schema(Task.CLASSIFICATION, (4,), 3)
SCHEMAS = {
    "every token": WINDOWS,
    "last token": replace(WINDOWS, task=Task.LAST_TOKEN),
    "classes": VECTORS,
    "images": Schema(Task.CLASSIFICATION, (1, 4, 4), 3),
    "numbers": Schema(Task.REGRESSION, (4,), 1),
}
every_schema = pytest.mark.parametrize("schema", SCHEMAS.values(), ids=SCHEMAS)
every_selector = pytest.mark.parametrize(
    ("name", "kind"),
    matrix(
        product(["advpl", "advpl-paper", "pl-euc"], SCHEMAS),
        lambda name, kind: kind == "last token" or (name, kind) == ("advpl", "images"),
    ),
)


def rows_of(schema, count, seed=0):
    """Numbers are far outside every bound."""
    random = torch.Generator().manual_seed(seed)
    if schema.task.reads_tokens:
        tokens = torch.randint(schema.outputs, (count, 6), generator=random)
        last = schema.task is Task.LAST_TOKEN
        return Examples(tokens[:, :-1], tokens[:, -1] if last else tokens[:, 1:])
    inputs = 50 * torch.randn(count, *schema.input_shape, generator=random)
    if schema.task is Task.REGRESSION:
        return Examples(inputs, 50 * torch.randn(count, 1, generator=random))
    return Examples(inputs, torch.randint(schema.outputs, (count,), generator=random))


def private(method="advpl", users=None, node_configs=None, privacy=ROW, **settings):
    federation = Sharers(users, node_configs=node_configs, schema=WINDOWS)
    return federation.run(method, privacy=privacy, **{"offered_rows": 20} | settings)


def releases(federation):
    return {each["what"].split()[0]: each for each in federation.strategy.privacy["releases"]}


def answers(federation, task):
    """Each as the user who was asked, and its tensors."""
    return [
        (protocol.read_body(message.content, protocol.Request).users[at], part)
        for message, reply in federation.exchanges(task)
        for at, part in protocol.by_number(protocol.read_tensors(reply.content)).items()
    ]


# Sensitivity


@every_schema
def test_any_two_rows_or_a_row_and_a_blank_are_at_most_1_apart_and_some_are_that_far(schema):
    encoded = local.RowEncoding(schema, 2.0).encode(rows_of(schema, 300))
    flat = torch.cat([each.flatten(1) for each in encoded.values()], 1).double()
    flat = torch.cat([flat, torch.zeros_like(flat[:1])])
    assert 0.9 < torch.cdist(flat, flat).max() <= 1 + 1e-6


@every_schema
def test_without_noise_a_row_within_the_bounds_comes_back(schema):
    rows, encoding = rows_of(schema, 9), local.RowEncoding(schema, 1000.0)
    if schema.task is Task.REGRESSION:
        rows = Examples(rows.inputs, rows.targets.tanh())
    back = encoding.decode(encoding.encode(rows))
    torch.testing.assert_close((back.inputs, back.targets), (rows.inputs, rows.targets))


@pytest.mark.parametrize("rows", [1, 2, 4])
def test_slots_are_drawn_uniformly_so_one_more_row_changes_one_slot(rows):
    noise, draws = Noise(0), 2400
    seen = Counter(tuple(local.draw_slots(rows, 2, noise).tolist()) for _ in range(draws))
    possible = set(permutations([*range(rows), *[-1] * (2 - rows)], 2))
    assert set(seen) == possible
    assert all(n == pytest.approx(draws / len(possible), rel=0.25) for n in seen.values())


@every_selector
def test_a_rows_score_lies_within_1_and_depends_on_no_other_row(name, kind):
    schema = SCHEMAS[kind]
    selector, rows = (
        Method.resolve({"name": name, **quick(name)}).new_selector(schema),
        rows_of(schema, 5),
    )
    selector.fit_privately(rows, lambda steps: DPSGD(1.0, 0.5, steps, Clip(1.0), Noise(0)))
    with torch.no_grad():
        together = selector.eval()(rows)
        alone = torch.cat([selector(rows[at : at + 1]) for at in range(len(rows))])
    torch.testing.assert_close(together, alone)
    assert local.bounded_scores(torch.tensor([-1, 0.3, 7, torch.nan])).tolist() == pytest.approx(
        [0, 0.3, 1, 0]
    )


class Watched(DPSGD):
    """At every step, compares the sum over all rows with the sum without the last."""

    def __init__(self, steps, moves):
        super().__init__(1.0, 0.5, steps, Clip(0.01, adapts=True), Noise(0))
        self.moves = moves

    def gradient(self, loss, weights, names, rows):
        def total(batch):
            return self.clipped_sum(loss, weights, tuple(names), batch)

        self.moves.append(float(norm(descend(total(rows), total(rows[:-1]), 1))))
        return super().gradient(loss, weights, names, rows)


@every_selector
def test_one_row_moves_each_sum_of_a_selector_by_at_most_1(name, kind, monkeypatch):
    schema = SCHEMAS[kind]
    # The same draws for both sums.
    monkeypatch.setattr(private_training, "_some", lambda values, axis: values.narrow(axis, 0, 8))
    selector, moves = Method.resolve({"name": name, **quick(name)}).new_selector(schema), []
    selector.fit_privately(rows_of(schema, 4), lambda steps: Watched(steps, moves))
    assert len(moves) == selector.private_steps
    assert 0.9 < max(moves) <= 1 + 1e-4


@every_schema
def test_a_rows_pieces_are_corrupted_with_nothing_of_other_rows(schema):
    autoencoder, rows = Method.resolve("advpl").new_selector(schema).autoencoder, rows_of(schema, 4)

    def last_row(first):
        torch.manual_seed(0)
        joined = Examples.joined([first, rows[3:]])
        return private_training.pieces_by_row(autoencoder, joined, corrupt=True).inputs[-1]

    assert torch.equal(last_row(rows[:3]), last_row(rows_of(schema, 3, seed=1)))


@every_selector
def test_a_selector_learns_of_rows_through_the_noisy_sums_alone(name, kind):
    """With batches that are always empty, other rows or none give the same selector."""
    schema = SCHEMAS[kind]

    def fitted(rows):
        torch.manual_seed(0)
        selector, noise = (
            Method.resolve({"name": name, **quick(name)}).new_selector(schema),
            Noise(0),
        )

        def dp_sgd(steps):
            torch.manual_seed(1)
            return DPSGD(1.0, 0.0, steps, Clip(1.0), noise)

        noise.sample = lambda count, rate: torch.arange(0)
        selector.fit_privately(rows, dp_sgd)
        return selector.shared_tensors()

    assert_same(fitted(rows_of(schema, 2)), fitted(rows_of(schema, 0)))


# The noise, and the ledger


def test_each_release_gets_the_noise_and_the_steps_that_the_ledger_states(monkeypatch):
    added, original = [], Noise.added

    def watched(self, tensors, deviation):
        noisy = original(self, tensors, deviation)
        kind = "noised" if "tokens" in tensors else "scores" if len(tensors) == 1 else "gradients"
        added.append((kind, torch.cat([t.flatten() for t in descend(noisy, tensors, 1).values()])))
        return noisy

    monkeypatch.setattr(Noise, "added", watched)
    stated = releases(private(offered_rows=200))
    assert {kind: each["steps"] for kind, each in stated.items()} == {
        "noised": 1,
        "scores": 3,
        "gradients": 8,
    }
    for kind, release in stated.items():
        noises = [noise for each, noise in added if each == kind]
        assert len(noises) == 4 * release["steps"]
        assert float(torch.cat(noises).std()) == pytest.approx(
            release["noise_multiplier"], rel=0.05
        )
        assert len({float(noise[0]) for noise in noises}) == len(noises)


@pytest.mark.parametrize("method", matrix(BORROWING, lambda name: name in ("pl-rand", "advpl")))
def test_the_releases_compose_to_the_epsilon(method):
    federation = private(method)
    stated = releases(federation)
    keys = "noise_multiplier", "sampling_rate", "steps"
    spent = epsilon_of([Mechanism(*map(each.get, keys)) for each in stated.values()], 1e-5)
    assert 3.8 < spent <= 4 and len(stated) == (1 if method == "pl-rand" else 3)
    assert federation.strategy.privacy["epsilon_against_server"] == pytest.approx(spent)
    assert {(each.received, each.error) for each in federation.records.values()} == {(12, "")}


@pytest.mark.exhaustive
def test_a_run_shares_its_budget_between_a_federated_start_and_borrowing(tmp_path):
    method = {"name": "advpl", "start": "fedavg-ft", "neighbours": 2, **quick("advpl")}
    run(
        tmp_path,
        "dataset={name: digits, zeta: 1, training_users: 4, validation_users: 0, unseen_users: 0,"
        " examples_per_user: 20, validation_share: 0.2}",
        f"methods=[{method}, {{name: pl, joint_steps: 2, warm_steps: 2, closing_steps: 2}}]",
        "evaluation={populations: [seen]}",
        "rounds=1",
        "privacy={epsilon: 4, unit: row}",
    )
    record = manifest(tmp_path)["privacy"]
    assert [each["share"] for each in record["releases"]] == pytest.approx([1 / 2, *[1 / 6] * 3])
    assert 3.7 < record["epsilon"] <= 4


# What leaves a node


def test_a_row_leaves_only_as_one_noised_copy_whoever_borrows_it():
    federation = private("pl-rand", offered_rows=5, budget=100, privacy=ROW | {"epsilon": 1})
    sent = Counter(federation.samples_sent())
    assert len(sent) == 4 * 5 and set(sent.values()) == {3}
    for owner, row in sent:
        assert list(row[:5]) not in federation.users[owner].train.all.inputs.tolist()


def test_with_little_noise_the_borrower_gets_the_rows_that_scored_best():
    class Store(dict):
        has, put = dict.__contains__, dict.__setitem__

    rows, terms = examples(6, dtype=torch.float32), {"samples": 1e-6, "scores": 1e-6, "askers": 1}
    learner = learner_of(network())
    client = client_of(learner, {}, replace(user(0).train, all=rows), store=Store())
    offers.make_offer(client, {key: torch.tensor(x) for key, x in terms.items()}, 8, 100.0)
    scores = offers.Offer.of(client).scores({}, rows, lambda some: some.inputs[:, 0].sigmoid())
    best = client.store["noised rows"]["inputs"][scores.argmax()]
    torch.testing.assert_close(best, rows.inputs[rows.inputs[:, 0].argmax()], atol=0.01, rtol=0)
    assert int((scores < 1e-4).sum()) == 2


def real(folder):
    return {at: {"share-samples": 1000, "state-dir": str(folder / str(at))} for at in (0, 1)}


def test_real_nodes_tell_neither_a_score_nor_how_many_rows_they_have(tmp_path):
    users = people(2) | {"t2": someone(2, rows=1), "t3": someone(3, rows=40)}
    federation = private(users=users, node_configs=real(tmp_path))
    assert {federation.server.info(name).train_rows for name in users} == {1}
    assert [each["scores"].shape for _, each in answers(federation, offers.SCORES)] == [
        (20, 2)
    ] * 12
    assert [each["scores"].numel() for _, each in answers(federation, offers.SELECTOR)] == [0] * 4
    for message, reply in federation.traffic:
        if task_of(message) != protocol.REGISTER:
            results = protocol.read_body(reply.content, protocol.Reply).results
            assert not any(each.model_dump(exclude_defaults=True) for each in results)
    for task in ("selector", "scores"):
        (result,) = federation.server.call(task, [Call("t0")])
        assert "would leave the node without noise" in result.error


def test_a_real_node_still_needs_its_consent(tmp_path):
    federation = private("pl-rand", node_configs=real(tmp_path) | {1: {}})
    assert {owner for owner, _ in federation.samples_sent()} == {"t0", "t2"}
    assert federation.records["t1"].notes == ["trained alone: its node does not allow sharing"]


def test_a_real_node_takes_no_seed_and_answers_the_same_question_in_the_same_way(tmp_path):
    def selector(federation):
        (result,) = federation.server.call(offers.SELECTOR, [Call("t0")])
        return result.tensors

    def seeded(folder):
        terms = {"samples": 1, "selector": 1, "rate": 0.5, "norm": 1, "noise seed": 7}
        federation = private(node_configs=real(folder))
        federation.server.options["run"] = "another"
        terms = {key: torch.tensor(value) for key, value in terms.items()}
        federation.server.call(offers.OFFER, [Call("t0", terms)])
        return federation

    first, second = seeded(tmp_path / "a"), seeded(tmp_path / "b")
    assert_same(selector(first), selector(first))
    del (one := selector(first))["scores"]
    assert distance(one, selector(second)) > 1e-3


def test_a_neighbour_scores_for_no_more_selectors_than_were_paid_for():
    federation = private()
    asked = dict(answers(federation, offers.SELECTOR))["t1"]
    del asked["scores"]
    known, new = ({name: tensor + more for name, tensor in asked.items()} for more in (0, 1))
    again, beyond = federation.server.call(offers.SCORES, [Call("t0", known), Call("t0", new)])
    earlier = [each["scores"] for name, each in answers(federation, offers.SCORES)[:12]]
    assert any(torch.equal(again.tensors["scores"], each) for each in earlier)
    assert not beyond.tensors and "all the scores that the budget paid for" in beyond.note


@pytest.mark.parametrize("seeded", [True, False])
def test_nodes_that_have_lost_their_noise_draw_it_again_only_from_a_seed(seeded):
    federation = private("pl-rand", privacy=ROW | {"seeded": seeded})
    before, strategy = federation.samples_sent(), federation.strategy
    afresh = Sharers(schema=WINDOWS)
    strategy.connect(afresh.grid, federation.server.nodes.config)
    strategy.make_models(list(afresh.users), federation.shared)
    assert afresh.samples_sent() == (before if seeded else [])
    assert seeded or "new noise would cost" in strategy.federation.record("t0").notes[0]


@pytest.mark.parametrize(
    ("method", "settings", "reason"),
    [
        ("advpl", {"privacy": {"epsilon": 4}}, "comes from one user.* `privacy.unit: row`"),
        ("advpl", {"privacy": ROW, "usefulness": True}, "trained without noise"),
        ("global", {"privacy": ROW}, "raw samples"),
        ("global-ft", {"privacy": ROW}, "raw samples"),
        ("ngram", {"privacy": ROW}, "raw samples"),
        ("pl-rand", {"privacy": ROW}, "in the inputs of others"),
    ],
)
def test_what_cannot_be_private_is_refused(method, settings, reason):
    federation = Sharers()
    with pytest.raises(BadInputError, match=f"not be differentially private: .*{reason}"):
        federation.run(method, **settings)
    assert {task_of(message) for message, _ in federation.traffic} <= {protocol.REGISTER}


@pytest.mark.parametrize(
    ("column", "reason"),
    [(InputColumn("y", "lags", 4), "as a lag"), (InputColumn("id", "ids", 4, 9), "have ids")],
)
def test_so_are_lags_and_ids(column, reason):
    with pytest.raises(BadInputError, match=reason):
        offers.check_rows(replace(VECTORS, columns=(column,)))
