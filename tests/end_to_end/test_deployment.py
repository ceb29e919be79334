"""The scripts that `deploy` writes, with TLS and node authentication."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from deployment.sites import until
from experiments.running import MINE, beside_fedprox, methods
from helpers import TINY, as_flags, assert_same, history, manifest, run, saved_tensors, user_rows

import fedpersonal
from fedpersonal.config.files import read_experiment
from fedpersonal.datasets.shards import Shard
from fedpersonal.deployment.credentials import write_node_key
from fedpersonal.deployment.invitations import Sites
from fedpersonal.deployment.machines import REGISTER, RUN, START
from fedpersonal.deployment.rehearsal import LOG, Rehearsal
from fedpersonal.deployment.shards import SHARD
from fedpersonal.deployment.status import describe_status

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200)]

SETTINGS = [
    "dataset={name: digits, zeta: 1, training_users: 6, validation_users: 0, unseen_users: 0,"
    " examples_per_user: 20}",
    methods("afml", "advpl"),
    "rounds=2",
    "users_per_round=6",
    "runtime.timeout=240",
]
SHORTEST = [*SETTINGS, f"methods=[{MINE}]", "rounds=1"]


@pytest.fixture(scope="module")
def federation(tmp_path_factory):
    folder = tmp_path_factory.mktemp("a federation")
    rehearsal = Rehearsal(read_experiment(None, [*TINY, *SETTINGS]), 3, folder)
    with rehearsal.running():
        yield rehearsal


@pytest.fixture(scope="class")
def small_federation(tmp_path_factory):
    with beside_fedprox(tmp_path_factory.mktemp("mine")) as folder:
        rehearsal = Rehearsal(read_experiment(None, [*TINY, *SHORTEST]), 2, folder / "federation")
        with rehearsal.running():
            yield rehearsal


def log(folder):
    return (folder / LOG).read_text()


def flwr(server, *words):
    home = os.environ | {"FLWR_HOME": str(server / "flower")}
    command = [Path(sys.executable).with_name("flwr"), *map(str, words)]
    return subprocess.check_output(command, cwd=server, env=home, text=True)


class TestTwoNodes:
    def test_a_method_of_ones_own_agrees_with_the_simulation(self, small_federation, tmp_path):
        server, out = small_federation.server, tmp_path / "real"
        assert small_federation.start(server / RUN, [out]).wait() == 0, log(server)
        simulated = run(tmp_path / "simulated", *SHORTEST, "runtime.nodes=2")
        assert [(line["users"], line["failed"]) for line in history(out)] == [(6, {})]
        assert_same(saved_tensors(out), saved_tensors(simulated), 1e-5)
        assert user_rows(out) == user_rows(simulated)
        assert list(server.rglob("*.safetensors")) == []
        for node in small_federation.nodes:
            assert all(fedpersonal.load_model(node, own.id) for own in Shard(node / SHARD).users)

    def test_flowers_command_runs_the_app(self, small_federation, tmp_path):
        server, out = small_federation.server, tmp_path / "by flwr"
        config = ["--run-config", f"out='{out}'"]
        assert "Report" in flwr(server, "run", "app", "federation", "--stream", *config)
        assert [(line["users"], line["failed"]) for line in history(out)] == [(6, {})]
        (finished,) = json.loads(flwr(server, "list", "--format", "json"))["runs"]
        assert finished["status"] == "finished:completed"

    @pytest.mark.exhaustive
    def test_flowers_command_manages_nodes(self, small_federation, tmp_path):
        server = small_federation.server
        (tmp_path / "new.pub").write_bytes(write_node_key(tmp_path / "new.key"))
        added = flwr(server, "supernode", "register", tmp_path / "new.pub", "--format", "json")
        assert "node" in Sites(server).read()
        nodes = json.loads(flwr(server, "supernode", "list", "--format", "json"))["nodes"]
        assert sorted(node["status"] for node in nodes) == ["offline", "online", "online"]
        flwr(server, "supernode", "unregister", json.loads(added)["node-id"])
        assert Sites(server).read().keys() == {"node-0", "node-1"}

    @pytest.mark.exhaustive
    def test_flowers_command_stops_a_run_and_starts_no_other_app(self, small_federation, tmp_path):
        server, out = small_federation.server, tmp_path / "long"
        config = ["--run-config", f"out='{out}' set='rounds=100000'", "--format", "json"]
        started = json.loads(flwr(server, "run", "app", *config))["run-id"]
        until(lambda: (out / "history.jsonl").exists())
        flwr(server, "stop", started)
        until(lambda: manifest(out)["status"] != "running")

        other = shutil.copytree(server / "app", tmp_path / "other")
        with (other / "flower_app.py").open("a") as module:
            module.write("client_app = type(client_app)()")
        assert "is not fedpersonal's" in flwr(server, "run", other, "--stream")

    def test_a_node_is_refused_until_it_is_registered(self, small_federation, tmp_path):
        server, stranger = small_federation.server, tmp_path / "stranger"
        stranger.mkdir()
        for name in ("ca.crt", START):
            shutil.copy(small_federation.nodes[0] / name, stranger)
        (tmp_path / "friend.pub").write_bytes(write_node_key(stranger / "node.key"))
        small_federation.start(stranger / START)
        until(lambda: "does not know this node's key" in log(stranger))
        assert "Connected" not in log(stranger)
        assert small_federation.start(server / REGISTER, [tmp_path / "friend.pub"]).wait() == 0
        until(lambda: "  friend  connected" in describe_status(server))


@pytest.mark.exhaustive
def test_the_rehearse_command_lets_its_nodes_import_a_method(processes, tmp_path):
    command = ["fedpersonal", "rehearse", "--nodes", "1", *as_flags([*TINY, *SHORTEST])]
    with beside_fedprox(tmp_path):
        subprocess.run([*command, "--out", "federation"], env=processes.environment, check=True)
    assert "mine:FedProx" in (tmp_path / "federation/server/runs/first/report.html").read_text()
    assert processes.alive() == []


@pytest.mark.exhaustive
def test_afml_and_advpl_agree_with_the_simulation(federation, tmp_path):
    out = tmp_path / "real"
    assert federation.start(federation.server / RUN, [out]).wait() == 0, log(federation.server)
    simulated = run(tmp_path / "simulated", *SETTINGS, "runtime.nodes=3")
    assert [line["failed"] for line in history(out)] == [{}] * 3
    assert_same(saved_tensors(out), saved_tensors(simulated), 1e-5)
    assert user_rows(out) == user_rows(simulated)
    assert manifest(out)["cells"][1]["sharing"]["samples"] == 6 * 12
    assert [path.name for path in federation.server.rglob("*.safetensors")] == []
    for node in federation.nodes:
        for someone in Shard(node / SHARD).users:
            for method in ("afml", "advpl"):
                assert fedpersonal.load_model(node, someone.id, method=method)


@pytest.mark.exhaustive
def test_a_run_outlives_a_killed_node_which_then_returns(federation, tmp_path):
    out, victim = tmp_path / "real", federation.nodes[2]
    shutil.rmtree(victim / "models", ignore_errors=True)
    running = federation.start(federation.server / RUN, [out, "methods=[afml]", "rounds=300"])
    until(lambda: (out / "history.jsonl").exists() and history(out))
    federation.stop(victim / START)
    # Restarted at once, it may be back in time to answer, and then nobody fails.
    until(lambda: any(line["failed"] for line in history(out)))
    federation.start_node(victim)
    assert running.wait() == 0, log(federation.server)
    theirs = [someone.id for someone in Shard(victim / SHARD).users]
    assert {tuple(sorted(line["failed"])) for line in history(out)} == {(), tuple(theirs)}
    assert all(line["applied"] for line in history(out))
    assert len({row["user"] for row in user_rows(out)}) == 6
    assert all(fedpersonal.load_model(victim, name) for name in theirs)
