"""An organizer and invited sites, each a process of its own."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from deployment.sites import until
from deployment.test_shards import on_real_nodes, tiny
from helpers import assert_same, history, saved_tensors, user_rows

import fedpersonal
from fedpersonal.datasets.shards import Shard
from fedpersonal.deployment.rehearsal import free_port
from fedpersonal.deployment.shards import SHARD, write_shards

pytestmark = pytest.mark.slow


def test_killing_a_site_and_the_organizer_changes_no_model(processes, tmp_path):
    # `fedper` keeps state at the sites, which must go back to the organizer's checkpoint.
    experiment = tiny("methods=[fedper]", "rounds=24", "evaluation.every=4")
    federation, port = tmp_path / "federation", free_port()
    nodes, out = write_shards(experiment, 2, federation), federation / "server/run"
    twins = [shutil.copytree(node, tmp_path / node.name) for node in nodes]

    # The last bit of a stack's sum depends on the threads, of which the unbroken run has these.
    environment = processes.environment | {"OMP_NUM_THREADS": str(torch.get_num_threads())}

    def start(side, argument):
        command = [sys.executable, Path(__file__).with_name("invited.py"), side, federation]
        return subprocess.Popen([*command, str(argument)], env=environment)

    def kill_after(rounds, process):
        lines = out / "history.jsonl"
        until(lambda: lines.exists() and lines.read_text().count("\n") >= rounds, 240)
        process.kill()
        assert process.wait() == -9

    organizer = start("organizer", port)
    until((federation / "server/invitations/node-1.json").exists)
    sites = [start("site", node.name) for node in nodes]
    kill_after(3, sites[0])
    sites[0] = start("site", nodes[0].name)
    kill_after(10, organizer)
    assert not (out / "report.html").exists()
    assert [process.wait(240) for process in (start("organizer", port), *sites)] == [0, 0, 0]
    assert processes.alive() == []

    unbroken = on_real_nodes(twins, tmp_path / "unbroken", experiment)
    assert history(out) == history(unbroken)
    assert user_rows(out) == user_rows(unbroken)
    assert_same(saved_tensors(out), saved_tensors(unbroken))
    for node, twin in zip(nodes, twins, strict=True):
        for user in Shard(node / SHARD).users:
            assert_same(*(fedpersonal.load_model(f, user.id).state_dict() for f in (node, twin)))
