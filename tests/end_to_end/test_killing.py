"""SIGKILL at seeded points of a sweep, in the middle of writes too."""

import errno
import multiprocessing
import random
import signal
from pathlib import Path

import pytest
from end_to_end.dying import run_until_killed
from experiments.running import assert_same_run
from helpers import run
from methods.advpl.federating import quick

from fedpersonal import storage

pytestmark = pytest.mark.slow

METHODS = [
    {"name": "afml"},
    {"name": "advpl", **quick("advpl"), "start": {"name": "fedavg-ft", "reptile_after": 1}},
    {"name": "global-ft", **quick("global-ft")},
    {"name": "fedper"},
    {"name": "local", "epochs": 2, "after": "afml"},
]
SETTINGS = [
    "dataset.zeta=1",
    f"methods={METHODS}",
    "sweep.users_per_round=[3, 4]",
    "failure_rate=0.2",
    "save_personal_models=[seen]",
    "runtime.nodes=2",
]


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return run(tmp_path_factory.mktemp("unbroken"), *SETTINGS)


@pytest.mark.skipif(not Path("/proc/self/fd").exists(), reason="needs /proc")
@pytest.mark.parametrize("seed", range(2))
@pytest.mark.exhaustive
def test_killed_again_and_again_it_ends_as_an_unbroken_run(seed, tmp_path, unbroken):
    points, kills = random.Random(seed), 0
    # Processes that have done their imports already.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["fedpersonal.experiments.launch", "torch._dynamo", "sklearn"])
    while True:
        process = context.Process(
            target=run_until_killed, args=(tmp_path, SETTINGS, points.randrange(90))
        )
        process.start()
        process.join()
        if process.exitcode != -signal.SIGKILL:
            break
        kills += 1
    assert process.exitcode == 0 and kills >= 8
    assert_same_run(tmp_path, unbroken)


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_a_full_disk_leaves_the_last_checkpoint_whole(tmp_path, monkeypatch, unbroken):
    replace, checkpoint = storage.replace_file, tmp_path / "checkpoints/000-afml.safetensors"

    def filling(path, content, **how):
        if path == checkpoint and path.exists():
            path.with_name(path.name + storage.PARTIAL).symlink_to("/dev/full")
        replace(path, content, **how)

    with monkeypatch.context() as patch, pytest.raises(OSError) as raised:
        patch.setattr(storage, "replace_file", filling)
        run(tmp_path, *SETTINGS)
    assert raised.value.errno == errno.ENOSPC
    assert storage.load_tensors(checkpoint, "")[1]["done"] == 2
    assert_same_run(run(tmp_path, *SETTINGS), unbroken)
