"""Peak memory of a run on a frozen DINOv2-small with two workers, for 100 and 1,000 users.

Each begins with an empty cache. The last run repeats the one before with transformers out of
reach, so it can finish only if it embeds nothing. The images are few and small, to save time.
"""

import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

from fedpersonal.datasets.files import data_folder

EXPERIMENT = """
dataset: {name: cifar100, training_users: %d, validation_users: 5, unseen_users: 5,
  examples_per_user: 6, max_classes: 3, seen_test_examples: 1}
model: {name: "hf:facebook/dinov2-small", image_size: 28}
methods: [lda, fedper]
rounds: 5
evaluation: {epochs: [1]}
runtime: {workers: 2}
"""


def peaks(folder: Path, users: int, **variables: str) -> str:
    """Of each process's resident memory, as Linux records it."""
    (file := folder / "experiment.yaml").write_text(EXPERIMENT % users)
    out = tempfile.mkdtemp(dir=folder)
    command = [sys.executable, "-m", "fedpersonal", "run", str(file), "--out", out]
    variables |= {"FEDPERSONAL_DATA": str(folder)}
    run = psutil.Popen(command, env=os.environ | variables, stdout=subprocess.DEVNULL)
    found: dict[int, float] = {}
    while run.poll() is None:
        with suppress(psutil.Error, OSError, IndexError):
            workers = [p for p in run.children(True) if "Worker" in p.cmdline()[0]]
            for process in [run, *workers]:
                status = Path(f"/proc/{process.pid}/status").read_text()
                found[process.pid] = int(status.split("VmHWM:")[1].split()[0]) * 1024 / 1e6
        time.sleep(0.5)
    if run.returncode:
        sys.exit("the run failed")
    total, server = sum(found.values()), found.pop(run.pid)
    each = " and ".join(f"{peak:,.0f}" for peak in found.values())
    return f"{total:,.0f} MB: the server {server:,.0f}, the workers {each}"


def main() -> None:
    with tempfile.TemporaryDirectory() as root:
        for users in (100, 1000):
            (folder := Path(root, str(users))).mkdir()
            (folder / "cifar100").symlink_to(data_folder() / "cifar100")
            print(f"{users:,} users: {peaks(folder, users)}", flush=True)
        Path(root, "transformers.py").write_text("raise ImportError")
        path = os.pathsep.join([root, *sys.path])
        print(f"again, without transformers: {peaks(folder, users, PYTHONPATH=path)}")


if __name__ == "__main__":
    main()
