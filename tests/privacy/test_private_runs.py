"""Whole runs with an epsilon: what they record, what they withhold, and resuming them."""

import json
from collections import Counter

import numpy as np
import pytest
import torch
from experiments.running import assert_same_run, stopped_in_round
from flwr.app import ArrayRecord
from flwr.clientapp import ClientApp
from helpers import (
    SCHEMAS,
    Federation,
    assert_same,
    distance,
    history,
    learner_of,
    manifest,
    run,
    saved_tensors,
    strategy_of,
    user,
)
from strategies.apps import grid_of, network, start

from fedpersonal import protocol
from fedpersonal.clients import UserData, serve
from fedpersonal.clients.handlers import register
from fedpersonal.clients.node import Node
from fedpersonal.clients.privacy import check_counted
from fedpersonal.errors import BadInputError, RunFailedError
from fedpersonal.methods.exchange import COHORT, Call
from fedpersonal.privacy.accountant import Mechanism, epsilon_of
from fedpersonal.privacy.aggregators import Gaussian
from fedpersonal.privacy.noise import Noise
from fedpersonal.report.privacy import privacy_notes
from fedpersonal.report.results import read_results
from fedpersonal.report.tables import all_tables
from fedpersonal.runtime.inline import InlineGrid
from fedpersonal.schema import Role, UserInfo

EPSILON = {"epsilon": 4}
PRIVATE = "privacy.epsilon=4", "methods=[fedavg-ft]", "users_per_round=12"


@pytest.fixture
def real_nodes(monkeypatch):
    monkeypatch.setattr("fedpersonal.clients.handlers.is_simulated", lambda config: False)


@pytest.fixture
def noises(monkeypatch):
    drawn, added = [], Noise.added

    def watched(self, sums, deviation):
        noisy = added(self, sums, deviation)
        drawn.append(round(sum(float((noisy[n] - sums[n]).sum()) for n in sums), 2))
        return noisy

    monkeypatch.setattr(Noise, "added", watched)
    return drawn


def test_all_methods_of_a_run_share_one_epsilon_that_anyone_can_recompute(tmp_path, noises):
    keys = "privacy.epsilon=4", "methods=[fedavg-ft, fedper, local]", "failure_rate=0.3"
    folder = run(tmp_path, *keys, report=True)
    privacy = manifest(folder)["privacy"]
    assert (privacy["unit"], privacy["delta"], privacy["seeded"]) == ("user", 1e-5, True)
    assert [each["what"].split(":")[0] for each in privacy["releases"]] == ["fedavg-ft", "fedper"]
    parts = [Mechanism(*(each[key] for key in Mechanism._fields)) for each in privacy["releases"]]
    assert {part[1:] for part in parts} == {(4 / 12, 4)}
    assert 3.95 < epsilon_of(parts, 1e-5) == privacy["epsilon"] <= 4
    assert len(set(noises)) == 8
    # Nothing tells who was sampled, or how many, and no score chooses the round.
    lines = [line for line in history(folder) if line["round"]]
    told = {(e["users"], e["train_loss"], e["flops"], e["message_bytes_up"]) for e in lines}
    assert told == {(4, None, 0, 0)}
    assert not any(line["failed"] or line["skipped"] for line in lines)
    assert [cell["chosen_round"] for cell in manifest(folder)["cells"]] == [4, 4, 0]
    page = (folder / "report.html").read_text()
    for words in ("with epsilon", "server is trusted", "outside the guarantee", "is seeded"):
        assert words in page


def test_a_seeded_run_resumes_to_the_same_models(tmp_path):
    unbroken = run(tmp_path / "unbroken", *PRIVATE)
    with stopped_in_round(4):
        run(tmp_path / "broken", *PRIVATE)
    assert_same_run(run(tmp_path / "broken", *PRIVATE), unbroken)
    assert manifest(tmp_path / "broken")["privacy"] == manifest(unbroken)["privacy"]


@pytest.mark.parametrize("unit", ["user", "row"])
def test_an_unseeded_run_never_draws_a_spent_round_again(unit, tmp_path, noises):
    keys = *PRIVATE, "privacy.seeded=false", f"privacy.unit={unit}", "methods=[fedmaml]"
    with stopped_in_round(3):
        run(tmp_path, *keys)
    assert manifest(tmp_path)["privacy"]["releases"][0]["begun"] == len(noises) == 3
    run(tmp_path, *keys)
    assert [line["applied"] for line in history(tmp_path)] == [True, True, False, True]
    assert len(noises) == manifest(tmp_path)["privacy"]["releases"][0]["steps"] == 4
    assert not manifest(tmp_path)["privacy"]["seeded"]


def test_a_lost_checkpoint_stops_an_unseeded_run(tmp_path):
    with stopped_in_round(3):
        run(tmp_path, *(keys := (*PRIVATE, "privacy.seeded=false")))
    for file in tmp_path.glob("checkpoints/*.safetensors"):
        file.unlink()
    with pytest.raises(RunFailedError, match=r"the checkpoint of .* is lost"):
        run(tmp_path, *keys)


def test_a_round_without_users_gets_its_noise_too(noises):
    federation = Federation({f"t{seed}": user(seed) for seed in range(4)})
    federation.start("fedavg-ft", 8, users_per_round=1, evaluate_every=0, privacy=EPSILON)
    asked = {message.metadata.group_id for message, _ in federation.exchanges(protocol.TRAIN)}
    assert len(asked) < len(noises) == 8


def test_personal_and_frozen_weights_get_no_noise():
    model = network()
    model.encoder[0].bias.requires_grad_(False)
    grid, before = grid_of(model), {n: t.clone() for n, t in model.state_dict().items()}
    after = start(strategy_of("fedper", privacy=EPSILON), grid, model).arrays.to_torch_state_dict()
    assert [name for name in before if not before[name].equal(after[name])] == ["encoder.0.weight"]


def test_real_nodes_follow_no_seed(real_nodes):
    def trained(**privacy):
        torch.manual_seed(0)
        np.random.seed(0)
        return Federation().start("fedmaml", privacy=EPSILON | privacy)

    assert distance(trained(), trained()) > 0
    told = Gaussian(noise_multiplier=1, clip_norm=1, seed=5)
    assert told.on_node(["a"], simulated=False).seed is None
    assert told.on_node(["a"], simulated=True).seed != told.on_node(["b"], simulated=True).seed


@pytest.mark.parametrize("unit", ["user", "row"])
def test_a_real_node_tells_no_count_score_or_error(unit, real_nodes, caplog):
    users = {"t0": user(0, rows=77), "t1": user(1, rows=77), "v0": user(2)}
    users["t1"].train.all.targets[0] = 31337
    federation = Federation(users)
    weights = federation.start("fedmaml", 2, privacy=EPSILON | {"unit": unit})
    assert federation.strategy.personalize(federation.grid, ArrayRecord(weights)) == {}
    bodies = [
        json.loads(text)
        for _, reply in federation.traffic
        for text in reply.content[protocol.CONFIG].values()
    ]
    assert {each["train_rows"] for body in bodies for each in body.get("users", [])} == {1}
    results = [each for body in bodies for each in body.get("results", [])]
    assert {key for each in results for key in each} <= {"weight", "error", "note"}
    assert "31337" in caplog.text
    assert "31337" not in json.dumps(bodies)

    assert federation.exported(weights, "t0") == {}


@pytest.mark.parametrize("method", ["fedavg-ft", "fedper", "ditto"])
def test_under_dp_sgd_no_row_decides_whether_its_user_answers(method, real_nodes):
    users = {"t0": user(0, rows=0, support=0), "t1": user(1)}
    users["t1"].train.all.inputs[0] = torch.inf
    federation = Federation(users)
    federation.start(method, 2, privacy=EPSILON | {"unit": "row"})
    for _, reply in federation.exchanges(protocol.TRAIN):
        (result,) = protocol.read_body(reply.content, protocol.Reply).results
        assert result.weight > 1
        assert protocol.read_tensors(reply.content)


def test_a_real_node_without_a_folder_repeats_a_noisy_sum(real_nodes):
    federation = Federation()
    federation.start("mixed", privacy=EPSILON | {"noised_by": "nodes"})
    asked, first = federation.exchanges(COHORT + "gradients")[0]
    (again,) = federation.grid.send_and_receive([asked])
    assert_same(*(protocol.read_tensors(each.content) for each in (first, again)))


def test_a_node_refuses_to_train_without_the_noise():
    federation = Federation()
    weights = federation.start("fedavg-ft", privacy=EPSILON)
    (result,) = federation.strategy.federation.call(protocol.TRAIN, [Call("t0")], weights)
    assert "would leave the node without noise" in result.error


def test_real_nodes_finish_a_run_without_scores(tmp_path, real_nodes):
    folder = run(tmp_path, *PRIVATE, report=True)
    assert manifest(folder)["status"] == "finished"
    assert manifest(folder)["cells"][0]["user_rows"] == 0
    assert saved_tensors(folder)
    assert "stay on their nodes" in (folder / "report.html").read_text()


def test_a_real_node_tells_no_hash_of_its_data():
    federation = Federation()
    users = [UserInfo("t0", Role.TRAINING, 12, 0)]
    parts = learner_of(federation.model).network, federation.stacking, SCHEMAS["mlp"]
    node = Node(0, 1, lambda: users, user, *parts, data_hash="of all rows")
    told = [protocol.read_body(register(node, on), protocol.Registration) for on in (False, True)]
    assert [each.data_hash for each in told] == ["of all rows", ""]


@pytest.mark.parametrize("privacy", [EPSILON, EPSILON | {"secure_sums": True}])
def test_an_error_in_loading_is_withheld_in_any_message(privacy, real_nodes, caplog):
    replies, loads = [], Counter()

    def record(message, context, call_next):
        replies.append(call_next(message, context))
        return replies[-1]

    def rows(context):
        loads[at := context.node_config["partition-id"]] += 1
        if at == 0 and loads[at] > 1 + ("secure_sums" in privacy):
            raise BadInputError("Ann Smith's label is 31337")
        return UserData(train=(torch.randn(9, 4), torch.zeros(9, dtype=torch.int64)))

    serve(app := ClientApp(mods=[record]), model := torch.nn.Linear(4, 3), rows)
    strategy = strategy_of("fedavg-ft", privacy=privacy, users_per_round=3)
    strategy.start(InlineGrid(app, 3), ArrayRecord(model.state_dict()), 1)
    assert "31337" in caplog.text
    assert not any("31337" in str(dict(each.content[protocol.CONFIG])) for each in replies)


@pytest.mark.parametrize("task", [protocol.EXPORT, protocol.BLEND, protocol.BACKUP])
def test_no_users_model_leaves_a_real_node(task):
    federation = Federation()
    federation.start("fedavg-ft", privacy=EPSILON)
    asked = protocol.read_body(federation.exchanges(protocol.TRAIN)[0][0].content, protocol.Request)
    check_counted(request := asked.model_copy(update={"task": task}), simulated=True)
    with pytest.raises(BadInputError, match="without noise"):
        check_counted(request, simulated=False)


@pytest.mark.parametrize("seeded", [True, False])
def test_a_plug_in_says_if_it_is_seeded(seeded, caplog):
    Federation().start("fedavg-ft", privacy=EPSILON | {"seeded": seeded})
    assert ("noise is seeded" in caplog.text) == seeded


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        ("", "from the other users, and from anyone"),
        (", secure_sums: true", "a node knows its share of the noise"),
        (", secure_sums: true, colluders: 1", "from any 1 of the other nodes"),
    ],
)
def test_the_report_claims_no_more_than_holds(keys, said, tmp_path):
    changes = f"privacy={{epsilon: 4{keys}}}", "rounds=2", "methods=[fedavg-ft, fedper]"
    results = read_results(run(tmp_path, *PRIVATE, *changes))
    guarantee = privacy_notes(results)[0]
    assert said in guarantee and ("the other users" in guarantee) == (not keys)
    tables = repr(all_tables(results, ["unseen"]))
    assert "from the last round" in tables
    assert not any(words in tables for words in ("its best", "Converged", "To a target"))


@pytest.mark.parametrize(
    ("key", "reason"),
    [
        ("methods=[global]", "moves raw samples"),
        ("aggregator=experiments.outside:Halving", "sized for a plain sum"),
        ("aggregator={name: gaussian, noise_multiplier: 1, clip_norm: 1}", "set `privacy.epsilon`"),
        ("privacy={epsilon: 4, unit: row, noised_by: server}", "the nodes add the noise"),
        ("privacy.schema_share=0.5", "digits has no schema to select"),
        ("sweep={privacy.epsilon: [1, 2]}", "cannot sweep"),
    ],
)
def test_what_cannot_be_private_is_refused_at_once(key, reason, tmp_path):
    with pytest.raises(BadInputError, match=reason):
        run(tmp_path / "run", *PRIVATE, "dataset.zeta=1", key)
    assert not (tmp_path / "run").exists()


def test_batch_norm_is_refused_and_a_constant_buffer_is_kept():
    with pytest.raises(BadInputError, match="GroupNorm"):
        model = network(normed=True)
        start(strategy_of("fedavg-ft", privacy=EPSILON), grid_of(model), model)
    model = network()
    model.register_buffer("constant", torch.ones(2))
    result = start(strategy_of("fedavg-ft", privacy=EPSILON), grid_of(model), model)
    assert result.arrays.to_torch_state_dict()["constant"].tolist() == [1, 1]
