"""Joining a real two-node Ray cluster, whose machines share no data folder with the command."""

import socket
import subprocess

import pytest
from helpers import as_flags, assert_same, manifest, plays, run, saved_tensors, user_rows

from fedpersonal.errors import BadInputError

SETTINGS = [
    "dataset={name: shakespeare, training_users: 2, validation_users: 1, unseen_users: 1,"
    " window: 4}",
    "model={latent: 4, hidden: 4}",
    "methods=[fedmaml]",
    "rounds=2",
    "users_per_round=2",
    "evaluation={every: 2, epochs: [0, 1, 2]}",
]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


@pytest.fixture
def cluster(processes, tmp_path_factory):
    home, port = tmp_path_factory.mktemp("ray"), free_port()
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    environment = processes.environment | {
        "HOME": str(home),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    }
    address = f"127.0.0.1:{port}"
    roles = ["--head", f"--port={port}", "--include-dashboard=false"], [f"--address={address}"]
    for name, role in zip(("first", "second"), roles, strict=True):
        size = ["--num-cpus=1", "--num-gpus=0", f"--object-store-memory={2**27}"]
        own = environment | {"FEDPERSONAL_DATA": str(home / name)}
        # To a file: the daemons would hold a pipe open for ever.
        with (home / "log").open("a") as log:
            start = ["ray", "start", *role, *size]
            assert not subprocess.call(start, env=own, stdout=log, stderr=log, timeout=90), log.name
    yield address, home, environment
    processes.end()


@pytest.mark.slow
def test_both_machines_work_get_the_data_and_stay_up(cluster, data_folder, tmp_path):
    address, home, environment = cluster
    text = data_folder / "shakespeare/pg100.txt"
    text.parent.mkdir(parents=True)
    text.write_text(plays())
    flags = [*as_flags([*SETTINGS, f"runtime.address={address}"]), "--out", tmp_path / "joined"]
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
