"""Running one contender apart from all others, and watching its processes."""

import json
import os
import subprocess
import sys
import tempfile
import time
import timeit
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
import torch
from safetensors.torch import load_file
from torch import Tensor

from benchmark.contenders import CORES, ROOT, commands
from benchmark.workloads import WEIGHTS
from fedpersonal.core.devices import using_threads
from fedpersonal.datasets.files import data_folder
from fedpersonal.runtime.local_ray import SWITCHES

WARM_UP_ROUNDS = 2
LOOK_SECONDS = 0.5
LIMIT_SECONDS = 900
MATRIX_SIZE = 4096


@dataclass(frozen=True)
class Measurement:
    """`start_up` lasts until the first round has ended. Only our own runs count `flops`."""

    rounds: list[float]
    flops: int
    start_up: float
    peak_bytes: int
    weights: dict[str, Tensor]


def measure(contender: str, workload: str) -> Measurement:
    with tempfile.TemporaryDirectory(prefix="fp-", ignore_cleanup_errors=True) as name:
        scratch, out = Path(name), Path(name, "out")
        history, log = out / "history.jsonl", scratch / "log"
        environment, family = _environment(scratch), _Family(name)
        started, start_up, peak = time.monotonic(), None, 0
        with log.open("w") as output:
            running = [
                subprocess.Popen(
                    words, env=environment | own, cwd=scratch, stdout=output, stderr=output
                )
                for words, own in commands(contender, workload, scratch, out)
            ]
        try:
            while (spent := time.monotonic() - started) < LIMIT_SECONDS:
                if start_up is None and history.exists() and history.stat().st_size:
                    start_up = spent
                if all(process.poll() is not None for process in running):
                    break
                peak = max(peak, family.resident_bytes())
                time.sleep(LOOK_SECONDS)
        finally:
            family.end()
        if start_up is None or not (out / WEIGHTS).exists():
            sys.exit(f"{contender} failed on {workload}:\n{log.read_text()[-4000:]}")
        lines = list(map(json.loads, history.read_text().splitlines()))[WARM_UP_ROUNDS:]
        rounds, flops = [line["seconds"] for line in lines], sum(n.get("flops", 0) for n in lines)
        weights = {key: tensor.clone() for key, tensor in load_file(out / WEIGHTS).items()}
        return Measurement(rounds, flops, start_up, peak, weights)


def matrix_product_rate() -> float:
    """The FLOP/s of the quickest of several large products, in float32 on all cores."""
    left, right = torch.randn(2, MATRIX_SIZE, MATRIX_SIZE)
    with using_threads(CORES):
        seconds = min(timeit.repeat(lambda: left @ right, number=1, repeat=5))
    return 2 * MATRIX_SIZE**3 / seconds


def _environment(scratch: Path) -> dict[str, str]:
    """Peers get our switches too: no telemetry, and Ray's workers at full priority."""
    (scratch / "ray_bootstrap_config.yaml").write_text("{}")
    return {
        **os.environ,
        **SWITCHES,
        "HOME": str(scratch),
        "FLWR_HOME": str(scratch / "flwr"),
        "FLWR_TELEMETRY_ENABLED": "0",
        "FLWR_DISABLE_UPDATE_CHECK": "1",
        "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
        "FEDPERSONAL_DATA": str(data_folder()),
        "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]),
        "PYTHONPATH": os.pathsep.join([str(ROOT / "experiments"), str(ROOT / "src")]),
        "BENCHMARK_MARK": str(scratch),
        "SPT_NOENV": "1",  # or Ray overwrites its workers' environment with their title
    }


class _Family:
    """A contender's processes, known by a variable, because `flwr run` detaches its SuperLink."""

    def __init__(self, mark: str) -> None:
        self._mark = mark
        self._is_ours: dict[psutil.Process, bool] = {}

    def _members(self) -> list[psutil.Process]:
        for process in psutil.process_iter():
            if process not in self._is_ours:
                try:
                    variables = process.environ()
                except psutil.Error:
                    self._is_ours[process] = False
                    continue
                if variables:  # a program that is just starting shows none yet
                    self._is_ours[process] = variables.get("BENCHMARK_MARK") == self._mark
        return [process for process, ours in self._is_ours.items() if ours]

    def resident_bytes(self) -> int:
        total = 0
        for process in self._members():
            with suppress(psutil.Error):
                total += process.memory_info().rss
        return total

    def end(self) -> None:
        self._is_ours.clear()
        for process in self._members():
            with suppress(psutil.Error):
                process.kill()
