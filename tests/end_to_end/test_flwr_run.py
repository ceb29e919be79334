"""The app under `flwr run`, on a real SuperLink and Flower's own simulation."""

import re
import shutil
import socket
import subprocess
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
from experiments.running import FEDPROX, WITH_MINE, beside_fedprox
from helpers import TINY, assert_same, history, manifest, run, saved_tensors, user_rows
from huggingface_hub import try_to_load_from_cache

from fedpersonal.deployment.apps import write_project
from fedpersonal.runtime.local_ray import end_processes

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
ONE_CPU_EACH = "--federation-config", "num-supernodes=2 client-resources-num-cpus=1"


@pytest.fixture(scope="module")
def flwr(processes, tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    shutil.copy(FEDPROX, home / "mine.py")
    (home / "data/shakespeare").mkdir(parents=True)
    (home / "data/shakespeare/pg100.txt").write_text("cut sho")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    environment = processes.environment | {
        "HOME": str(home),
        "FEDPERSONAL_DATA": str(home / "data"),
        "FLWR_HOME": str(home / ".flwr"),
        "FLWR_LOCAL_SUPERLINK_HTTP_API_PORT": str(port),
        "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    }

    def start(app, config, *flags):
        command = ["flwr", "run", ROOT / app, "--run-config", config, *flags]
        done = subprocess.run(
            command, env=environment, cwd=home, capture_output=True, text=True, timeout=240
        )
        assert done.returncode == 0, done.stderr
        return done.stdout + done.stderr

    return start


def run_config(out, overrides, experiment=""):
    return f'experiment="{experiment}" set="{" ".join(overrides)}" out="{out}"'


@pytest.fixture
def flwr_run(flwr):
    def start(out, overrides, *flags, experiment="", app="."):
        return flwr(app, run_config(out, overrides, experiment), "--stream", *flags)

    return start


@pytest.mark.parametrize(
    ("app", "nodes"), [("new", 2), pytest.param("clone", 24, marks=pytest.mark.exhaustive)]
)
def test_any_number_of_supernodes_gives_the_inline_result(flwr_run, tmp_path, app, nodes):
    size = f"num-supernodes={nodes} client-resources-num-cpus=1"  # 24 is more than the users
    flags = ["--federation-config", size] * (nodes != 2)
    source = {}
    if app == "new":
        write_project(tmp_path / "My first app")
        source = {"app": tmp_path / "My first app", "experiment": "experiment.yaml"}
    output = flwr_run(tmp_path / "flower", [*TINY, WITH_MINE], *flags, **source)
    about = manifest(tmp_path / "flower")
    assert (about["status"], about["layout"]["nodes"]) == ("finished", nodes), output
    assert "Pers.1" in output and "mine:FedProx" in output
    with beside_fedprox(tmp_path):
        inline = run(tmp_path / "inline", WITH_MINE)
    assert_same(saved_tensors(tmp_path / "flower"), saved_tensors(inline), 1e-4)
    assert [row["user"] for row in user_rows(tmp_path / "flower")] == [
        row["user"] for row in user_rows(inline)
    ]


@pytest.mark.exhaustive
def test_an_epsilon_gives_the_inline_result(flwr_run, tmp_path):
    settings = [*TINY, "methods=[{name: fedavg-ft, local_rate: 0.03}]", "privacy.epsilon=4"]
    output = flwr_run(tmp_path / "flower", settings, *ONE_CPU_EACH)
    inline = run(tmp_path / "inline", *settings)
    assert manifest(tmp_path / "flower")["privacy"] == manifest(inline)["privacy"], output
    assert_same(saved_tensors(tmp_path / "flower"), saved_tensors(inline), 1e-4)


@pytest.mark.exhaustive
def test_secure_sums_give_the_plain_result(flwr_run, tmp_path):
    settings = [*TINY, "methods=[{name: fedavg-ft, local_rate: 0.03}]", "rounds=2"]
    output = flwr_run(tmp_path / "flower", [*settings, "privacy.secure_sums=true"], *ONE_CPU_EACH)
    assert manifest(tmp_path / "flower")["status"] == "finished", output
    inline = run(tmp_path / "inline", *settings, "runtime.nodes=2")
    assert_same(saved_tensors(tmp_path / "flower"), saved_tensors(inline), 1e-6)
    sent = [history(each)[0]["message_bytes_up"] for each in (tmp_path / "flower", inline)]
    assert sent[0] > 1.8 * sent[1]


@pytest.mark.exhaustive
def test_a_killed_server_resumes(flwr, flwr_run, processes, tmp_path):
    settings = [*TINY, "methods=[afml]", "rounds=40"]
    flwr(".", run_config(tmp_path / "flower", settings), *ONE_CPU_EACH)
    while not any(tmp_path.glob("flower/checkpoints/*.safetensors")):
        time.sleep(0.05)
    for process in processes.alive():
        with suppress(psutil.Error):
            if any(file.path == str(tmp_path / "flower/.lock") for file in process.open_files()):
                end_processes([process, *process.children(recursive=True)])
    assert manifest(tmp_path / "flower")["status"] == "running"
    assert "(resuming)" in flwr_run(tmp_path / "flower", settings, *ONE_CPU_EACH)
    inline = run(tmp_path / "inline", *settings, "runtime.nodes=2")
    assert user_rows(tmp_path / "flower") == user_rows(inline)
    assert history(tmp_path / "flower") == history(inline)
    assert_same(saved_tensors(tmp_path / "flower"), saved_tensors(inline))


@pytest.mark.parametrize(
    ("app", "config", "lowest", "highest"),
    [
        ("batchnorm", "strategy='afml'", 0.8, 1),
        ("batchnorm", "strategy='advpl'", 0.8, 1),
        ("regression", "rounds=40", 0, 0.05),
        ("ordinary", "noise=0.05", 0.9, 1),
    ],
)
@pytest.mark.exhaustive
def test_the_stand_alone_apps_learn(flwr, app, config, lowest, highest):
    output = flwr(f"strategies/{app}", config, "--stream", *ONE_CPU_EACH)
    assert (found := re.search(r"Mean test \w+: ([\d.]+)", output)), output
    assert lowest <= float(found[1]) <= highest


@pytest.mark.exhaustive
def test_the_app_with_a_peft_model_learns_each_users_rule(flwr):
    name = "sentence-transformers/all-MiniLM-L6-v2"
    if not isinstance(file := try_to_load_from_cache(name, "model.safetensors"), str):
        pytest.skip(f"{name} is not in the Hugging Face cache")
    output = flwr("strategies/adapters", f"model='{Path(file).parent}'", "--stream", *ONE_CPU_EACH)
    assert (found := re.search(r"Mean test accuracy: ([\d.]+)", output)), output
    assert float(found[1]) > 0.95  # no rule for all users passes 0.875
    assert "frozen weights differ" not in output


@pytest.mark.exhaustive
def test_a_failed_run_shows_in_its_folder_although_flower_exits_0(flwr_run, tmp_path):
    flwr_run(tmp_path, [], experiment="experiments/shakespeare-quick.yaml")
    assert manifest(tmp_path)["status"] == "failed"
    assert "pg100.txt is damaged" in (tmp_path / "error.txt").read_text()


@pytest.mark.exhaustive
def test_so_does_a_run_that_never_began(flwr_run, tmp_path):
    flwr_run(tmp_path, ["ronds=3"])
    assert "did you mean `rounds`" in (tmp_path / "error.txt").read_text()
    assert manifest(run(tmp_path, "methods=[local]"))["status"] == "finished"


@pytest.mark.exhaustive
def test_advpl_with_one_user_on_each_supernode(flwr_run, tmp_path):
    settings = [
        *TINY,
        "dataset={name: digits, zeta: 1, training_users: 4, validation_users: 0, unseen_users: 1}",
        "methods=[{name: advpl, joint_steps: 5, selector_steps: 6, budget: 15}]",
    ]
    size = "num-supernodes=5 client-resources-num-cpus=1"
    output = flwr_run(tmp_path / "flower", settings, "--federation-config", size)
    about = manifest(tmp_path / "flower")
    assert (about["status"], about["layout"]["nodes"]) == ("finished", 5), output
    assert about["cells"][0]["sharing"]["samples"] == 5 * 15
    inline, ledger = run(tmp_path / "inline", *settings), "sharing/000-advpl/ledger.csv"
    assert (tmp_path / "flower" / ledger).read_text() == (inline / ledger).read_text()
    assert user_rows(tmp_path / "flower") == user_rows(inline)
