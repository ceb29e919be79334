"""Joining a real two-node Ray cluster, whose machines share no data folder with the command."""

import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from helpers import TINY, as_flags, assert_same, manifest, plays, run, saved_tensors, user_rows

from fedpersonal.errors import BadInputError
from fedpersonal.runtime.local_ray import SWITCHES

SETTINGS = [
    "dataset={name: shakespeare, training_users: 2, validation_users: 1, unseen_users: 1,"
    " window: 4}",
    "model={latent: 4, hidden: 4}",
    "methods=[fedmaml]",
    "rounds=2",
    "users_per_round=2",
    "evaluation={every: 2, epochs: [0, 1, 2]}",
]


TWO_MACHINES = """
import os, sys
from ray.cluster_utils import Cluster

cluster = Cluster()
for machine in ("first", "second"):
    os.environ["FEDPERSONAL_DATA"] = os.path.expanduser(f"~/{machine}")
    cluster.add_node(num_cpus=1, num_gpus=0, object_store_memory=2**27, include_dashboard=False)
print(cluster.address, flush=True)
sys.stdin.read()
"""


@pytest.fixture
def cluster(processes):
    # Not under pytest's own folder, which is too long a path for Ray's sockets.
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as home:
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        environment = processes.environment | SWITCHES | {"HOME": home, "RAY_TMPDIR": home}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with subprocess.Popen([sys.executable, "-c", TWO_MACHINES], env=environment, **pipes) as up:
            try:
                yield up.stdout.readline().strip(), Path(home), environment
            finally:
                processes.end()


@pytest.mark.slow
@pytest.mark.exhaustive
def test_both_machines_work_get_the_data_and_stay_up(cluster, data_folder, tmp_path):
    address, home, environment = cluster
    text = data_folder / "shakespeare/pg100.txt"
    text.parent.mkdir(parents=True)
    text.write_text(plays())
    flags = [
        *as_flags([*TINY, *SETTINGS, f"runtime={{address: '{address}'}}"]),
        "--out",
        tmp_path / "joined",
    ]
    done = subprocess.run(
        ["fedpersonal", "run", *flags],
        env=environment | {"FEDPERSONAL_DATA": str(data_folder)},
        capture_output=True,
        text=True,
        timeout=200,
    )
    assert (done.returncode, done.stderr) == (0, "")
    assert manifest(tmp_path / "joined")["layout"]["workers"] == 2
    for machine in ("first", "second"):
        assert (home / machine / "shakespeare/pg100.txt").read_bytes() == text.read_bytes()
    here = run(tmp_path / "here", *SETTINGS, "runtime.nodes=2")
    assert user_rows(tmp_path / "joined") == user_rows(here)
    assert_same(saved_tensors(tmp_path / "joined"), saved_tensors(here))
    socket.create_connection(address.split(":")).close()


@pytest.mark.parametrize("address", ["127.0.0.1:{port}", "127.0.0.1", "ray://127.0.0.1:{port}"])
def test_a_wrong_address_is_refused_at_once(address, tmp_path):
    with socket.socket() as unanswered:
        unanswered.bind(("127.0.0.1", 0))
        address = address.format(port=unanswered.getsockname()[1])
        with pytest.raises(BadInputError, match=r"runtime\.address: cannot reach"):
            run(tmp_path / "run", "runtime={}", f"runtime.address={address}")
    assert not (tmp_path / "run").exists()
