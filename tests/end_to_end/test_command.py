"""The installed command, in processes of its own."""

import json
import os
import signal
import subprocess
import sys
import time
from itertools import product
from pathlib import Path

import joblib
import pytest
from experiments.running import WITH_MINE, beside_fedprox
from helpers import (
    TINY,
    as_flags,
    assert_same,
    history,
    manifest,
    matrix,
    run,
    saved_tensors,
    snapshot,
    user_rows,
)

from fedpersonal.config.experiment import RuntimeSettings
from fedpersonal.runtime.layout import Processors, plan_layout

pytestmark = pytest.mark.slow

WORKERS = min(2, joblib.cpu_count())
ON_RAY = f"runtime={{engine: ray, workers: {WORKERS}, nodes: 3}}"
FORKED = f"runtime={{engine: processes, workers: {WORKERS}, nodes: 3}}"


@pytest.fixture
def command(processes, tmp_path):
    def start(*arguments, **environment):
        return subprocess.Popen(
            ["fedpersonal", *map(str, arguments)],
            env=processes.environment | environment,
            cwd=tmp_path,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,
            # A shell's background job would hand down that Ctrl-C is ignored.
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )

    return start


def finish(process):
    output, errors = process.communicate(timeout=200)
    return process.returncode, output, errors


@pytest.fixture
def mine(tmp_path):
    with beside_fedprox(tmp_path):
        yield


def test_a_run_on_ray_is_quiet_tidy_and_agrees_with_inline(command, processes, mine, tmp_path):
    status, output, errors = finish(command("run", *as_flags([*TINY, WITH_MINE, ON_RAY])))
    assert (status, errors) == (0, "")
    assert processes.alive() == []
    (folder,) = (tmp_path / "runs").iterdir()
    assert output.splitlines()[-1] == f"Files:  {folder}"
    assert f"{WORKERS} Ray worker" in output and "Pers.1" in output
    assert not any(noise in output for noise in ("INFO", "WARNING", "pid="))

    same_layout = run(tmp_path / "three nodes", WITH_MINE, "runtime.nodes=3")
    assert user_rows(folder) == user_rows(same_layout)
    assert_same(saved_tensors(folder), saved_tensors(same_layout))
    assert_same(saved_tensors(folder), saved_tensors(run(tmp_path / "one node", WITH_MINE)), 1e-4)

    (folder / "report.html").unlink()
    (tmp_path / "mine.py").unlink()
    status, again, _ = finish(command("report", folder))
    assert status == 0 and output.endswith(again)
    assert "mine:FedProx" in (folder / "report.html").read_text()


def test_hundreds_of_nodes_on_ray_give_the_bits_of_the_default_engine(command, tmp_path):
    hundreds = ["methods=[{name: fedavg-ft, local_epochs: 1}]", "rounds=2", "users_per_round=100"]
    hundreds += ["evaluation={epochs: [1], populations: [unseen]}", "runtime.nodes=300"]
    for engine in ("ray", "auto"):
        flags = as_flags([*hundreds, f"runtime.engine={engine}"])
        status, output, errors = finish(command("run", *flags, "--out", engine))
        layout = manifest(tmp_path / engine)["layout"]
        assert (status, errors, layout["nodes"]) == (0, "", 300)
        assert f"(engine: {layout['engine']})" in output
    assert layout["engine"] == plan_layout(RuntimeSettings(), 100, Processors.here()).engine
    assert user_rows(tmp_path / "ray") == user_rows(tmp_path / "auto")
    assert_same(saved_tensors(tmp_path / "ray"), saved_tensors(tmp_path / "auto"))


LONG = ["methods=[{name: afml, loss_after_epochs: 1}]", "rounds=50", "evaluation.every=10"]


def wait_for(condition, process):
    while not condition():
        assert process.poll() is None, process.communicate()
        time.sleep(0.02)


STOPS = {
    "ctrl-c": (lambda pid: os.killpg(pid, signal.SIGINT), 130),
    "terminate": (lambda pid: os.kill(pid, signal.SIGTERM), 130),
    "kill": (lambda pid: os.kill(pid, signal.SIGKILL), -9),
}


@pytest.mark.parametrize(
    ("how", "runtime"),
    matrix(product(STOPS, [ON_RAY, FORKED]), lambda how, runtime: how == "ctrl-c"),
)
def test_a_stopped_run_leaves_no_process_and_resumes(how, runtime, command, processes, tmp_path):
    folder, (stop, status) = tmp_path / "run", STOPS[how]
    process = command("run", *as_flags([*TINY, *LONG, runtime]), "--out", folder)
    wait_for(lambda: any(folder.glob("checkpoints/*.safetensors")), process)
    assert len(processes.alive()) > WORKERS
    stop(process.pid)
    process.wait()
    if status == -9:  # nothing of ours can run, and Ray ends itself in a while
        while processes.alive():
            time.sleep(0.2)
    assert processes.alive() == []
    ended, _, errors = finish(process)
    assert ended == status and "Traceback" not in errors
    assert manifest(folder)["status"] == ("running" if status == -9 else "interrupted")

    run(folder, *LONG, "runtime.nodes=3")
    unbroken = run(tmp_path / "unbroken", *LONG, "runtime.nodes=3")
    assert (user_rows(folder), history(folder)) == (user_rows(unbroken), history(unbroken))


@pytest.mark.exhaustive
def test_ctrl_c_while_ray_starts_leaves_no_process(command, processes):
    process = command("run", *as_flags([*TINY, *LONG, ON_RAY]))
    wait_for(lambda: len(processes.alive()) > 2, process)
    os.killpg(process.pid, signal.SIGINT)
    status, _, errors = finish(process)
    assert status == 130 and "Traceback" not in errors
    assert processes.alive() == []


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run", "--set", "ronds=3"], "did you mean `rounds`"),
        pytest.param(
            ["run", "--set", "dataset.zeta=2"],
            "dataset.zeta: must be",
            marks=pytest.mark.exhaustive,
        ),
        pytest.param(
            ["run", "--set", "dataset.examples_per_user=999"],
            "its pool has",
            marks=pytest.mark.exhaustive,
        ),
        pytest.param(["run", "none.yaml"], "cannot read none.yaml", marks=pytest.mark.exhaustive),
        (["run", "--set", "dataset=shakespeare"], "pg100.txt is damaged"),
        (["report", "data"], "not a run folder"),
    ],
)
def test_bad_input_gets_one_line_and_status_2_and_writes_nothing(
    arguments, message, command, tmp_path
):
    (tmp_path / "data/shakespeare").mkdir(parents=True)
    (tmp_path / "data/shakespeare/pg100.txt").write_text("cut sho")
    before = snapshot(tmp_path)
    status, output, errors = finish(command(*arguments, FEDPERSONAL_DATA=str(tmp_path / "data")))
    assert (status, output, len(errors.splitlines())) == (2, "", 1)
    assert message in errors
    assert snapshot(tmp_path) == before and not (tmp_path / "runs").exists()


@pytest.mark.exhaustive
def test_a_failed_run_exits_with_1(command):
    diverging = ["methods=[{name: fedavg-ft, local_rate: 1e30}]"]
    status, _, errors = finish(command("run", *as_flags([*TINY, *diverging])))
    assert status == 1
    assert "fedavg-ft, round 1: every user failed" in errors and "Traceback" not in errors


SCORE_SAVED_MODELS = """
import json, sys
from pathlib import Path
import fedpersonal
from fedpersonal.config.files import read_experiment
from fedpersonal.datasets.loader import load_dataset

folder = Path(sys.argv[1])
people = load_dataset(read_experiment(folder / "config.yaml").dataset, 0)
scores = {}
for trial in json.loads((folder / "run.json").read_text())["cells"]:
    models = folder / trial["models"]
    for index, user in enumerate(people.users):
        rows = people.load(index).held_out
        for own in models.glob(f"*/*-{user.id}.safetensors"):
            for which, path in {"shared": models / "shared.safetensors", "own": own}.items():
                right = fedpersonal.load_model(path)(rows.inputs).argmax(1) == rows.targets
                scores[f"{trial['method']} {user.id} {which}"] = int(right.sum()) / len(right)
print(json.dumps(scores))
"""


def test_each_saved_model_gives_its_logged_score_in_a_fresh_process(tmp_path):
    folder = run(tmp_path, "save_personal_models=[unseen, seen]", "runtime.nodes=2")
    logged = {}
    for row in user_rows(folder):  # in order of epochs, so the last one, which is saved, stays
        which = "shared" if row["epochs"] == "0" else "own"
        logged[f"{row['method']} {row['user']} {which}"] = float(row["value"])
    scores = subprocess.check_output([sys.executable, "-c", SCORE_SAVED_MODELS, folder])
    assert json.loads(scores) == logged


@pytest.mark.parametrize(
    ("module", "unwanted"),
    [
        ("flower_app", {"matplotlib", "jinja2", "sklearn", "ray", "fedpersonal.experiments"}),
        ("fedpersonal.cli", {"torch", "flwr", "numpy"}),
    ],
)
def test_a_node_and_the_help_import_little(module, unwanted):
    program = f"import sys, {module}; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", program], cwd=Path(__file__).parents[2])
    assert unwanted & set(loaded.decode().split()) == set()
