"""A real node shares nothing unless its own config allows it, and then only up to its cap."""

from itertools import product

import pytest
from helpers import examples, matrix
from methods.advpl.federating import SHARING, Sharers

from fedpersonal import protocol
from fedpersonal.clients.consent import Consent
from fedpersonal.errors import BadInputError, RunFailedError

pytestmark = pytest.mark.usefixtures("made_up_flops")

REFUSERS = "t1", "t3"  # the users of partition 1


@pytest.mark.parametrize(
    ("method", "config"),
    matrix(
        product(SHARING, [{}, {"share-samples": 0}, {"simulated": "true"}]),
        lambda method, config: not config or method == "advpl",
    ),
)
def test_without_consent_no_sample_score_or_selector_leaves(method, config):
    federation = Sharers(node_configs={1: config}).run(method)
    node = federation.grid.get_node_ids()[1]
    replies = [reply for _, reply in federation.traffic if reply.metadata.src_node_id == node]
    assert len(replies) > 2
    for reply in replies[1:]:  # after the registration
        assert protocol.read_tensors(reply.content) == {}
    assert {giver for giver, _ in federation.ledger} <= {"t0", "t2"}
    assert federation.ledger.total() > 0
    assert "its node does not allow sharing" in federation.records["t0"].notes[0]
    assert all(result.scores for result in federation.tested(*REFUSERS))


def test_nor_when_the_server_asks_for_rows_outright_and_claims_consent():
    federation = Sharers(node_configs={1: {}}).run("pl")
    federation.server.nodes.config.update({"share-samples": 99, "simulated": True})
    federation.server.relay({"t0": {"t1": [0, 1, 2]}})
    assert len(federation.exchanges(protocol.FETCH)) == 1
    assert federation.samples_sent() == []


def test_a_pool_is_kept_by_a_node_with_consent_and_holds_only_what_its_cap_allows(tmp_path):
    capped = {"share-samples": 1, "state-dir": str(tmp_path)}
    federation = Sharers(node_configs={0: {}, 1: capped}).run("ngram", order=1, pooled_weight=1)
    assert federation.ledger == {("t1", "t1"): 1}
    assert federation.shared["counts"].sum() == 5  # one row's labels
    with pytest.raises(RunFailedError, match="no node allows sharing"):
        Sharers(node_configs={0: {}, 1: {}}).run("global")


@pytest.mark.parametrize("allowed", [False, True])
def test_personal_models_leave_only_by_the_nodes_own_config(allowed):
    config = {"export-models": True} if allowed else {}
    federation = Sharers(nodes=1, node_configs={0: config})
    assert bool(federation.run("pl").models()) == allowed
    shared = federation.start("fedavg-ft")
    assert bool(federation.exported(shared, "t0", epochs=1)) == allowed
    assert bool(protocol.read_tensors(federation.traffic[-1][1].content)) == allowed


def test_the_cap_holds_across_runs_seeds_and_restarts(tmp_path):
    config, left = {"share-samples": 5, "state-dir": str(tmp_path / "node")}, set()
    for seed in range(3):  # each is a new node, with nothing but the disk in common
        federation = Sharers(node_configs={1: config}).run("pl-rand", seed=seed, budget=20)
        left |= {row for owner, row in federation.samples_sent() if owner in REFUSERS}
        assert len(left) == 5
        notes = [note for record in federation.records.values() for note in record.notes]
        assert any("its node has reached its cap" in note for note in notes)


def test_a_row_that_has_left_costs_nothing_again(tmp_path):
    consent, rows = Consent.of({"share-samples": 3, "state-dir": str(tmp_path)}), examples(5)
    assert consent.release(rows[1:3]).tolist() == [True, True]
    assert consent.release(rows).tolist() == [True, True, True, False, False]


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"share-samples": True}, "whole number"),
        ({"share-samples": -1}, "whole number"),
        ({"share-samples": 5}, "needs `state-dir`"),
        ({"share-samples": 5, "state-dir": "here"}, "absolute path"),
    ],
)
def test_a_bad_node_config_is_refused(config, message):
    with pytest.raises(BadInputError, match=message):
        Sharers(node_configs={1: config}).run("advpl")
