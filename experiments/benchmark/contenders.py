"""The commands that run one workload in each contender."""

import socket
import sys
from pathlib import Path
from typing import NamedTuple

import joblib
import yaml

from benchmark.flower_peer import PYPROJECT
from benchmark.workloads import SETTINGS
from fedpersonal.deployment.rehearsal import free_port

ROOT = Path(__file__).parents[2]
CORES = joblib.cpu_count()
# pfl-research in one process, in one for each core, and in each power of two between them.
PFL = [f"pfl-{count}" for count in range(1, CORES + 1) if count.bit_count() == 1 or count == CORES]


class Command(NamedTuple):
    words: list[str]
    variables: dict[str, str] = {}


def commands(contender: str, workload: str, scratch: Path, out: Path) -> list[Command]:
    """They run side by side, and leave their results in `out`."""
    settings = scratch / "settings.yaml"
    settings.write_text(yaml.safe_dump(SETTINGS[workload]))
    ours = [sys.executable, "-m", "fedpersonal", "run", str(settings), "--out", str(out)]
    loop, pfl = (
        [sys.executable, "-m", f"benchmark.{peer}", workload, str(out)]
        for peer in ("plain_loop", "pfl_peer")
    )
    match contender:
        case "fedpersonal":
            return [Command(ours)]
        case "fedpersonal-inline" | "fedpersonal-ray":
            return [Command([*ours, "--set", contender.replace("fedpersonal-", "runtime.engine=")])]
        case "private" | "private-inline":
            (plain,) = commands(contender.replace("private", "fedpersonal"), workload, scratch, out)
            return [Command([*plain.words, "--set", "privacy.epsilon=4"])]
        case "fedpersonal-flwr":  # with Flower's default two SuperNodes
            return [_flwr_run(ROOT, f'experiment="{settings}" out="{out}"')]
        case "flower":
            (scratch / "app").mkdir()
            (scratch / "app/pyproject.toml").write_text(PYPROJECT)
            nodes = SETTINGS[workload]["dataset"]["training_users"]
            size = f"num-supernodes={nodes} client-resources-num-cpus=1"
            config = f'workload="{workload}" out="{out}"'
            return [_flwr_run(scratch / "app", config, "--federation-config", size)]
        case "warm-nodes" | "stock-supernodes":
            words = [sys.executable, "-m", "benchmark.real_nodes", contender, workload, str(out)]
            return [Command(words, {"OMP_NUM_THREADS": "1"})]  # the nodes share the cores
        case "loop":
            return [Command(loop)]
        case "loop-channels-last":
            return [Command([*loop, "channels-last"])]
        case _ if contender in PFL:
            count, device = int(contender[4:]), SETTINGS[workload]["runtime"]["device"]
            variables = {"PFL_PYTORCH_DEVICE": device, "OMP_NUM_THREADS": str(CORES // count)}
            if count == 1:
                return [Command(pfl, variables)]
            addresses = ",".join(f"127.0.0.1:{free_port()}" for _ in range(count))
            variables["PFL_WORKER_ADDRESSES"] = addresses
            variables["GLOO_SOCKET_IFNAME"] = socket.if_indextoname(1)  # loopback
            return [Command(pfl, variables | {"PFL_WORKER_RANK": str(n)}) for n in range(count)]
    raise ValueError(contender)


def _flwr_run(app: Path, config: str, *flags: str) -> Command:
    words = ["flwr", "run", str(app), "--stream", "--run-config", config, *flags]
    return Command(words, {"FLWR_LOCAL_SUPERLINK_HTTP_API_PORT": str(free_port())})
