"""How a run is laid out on the processors of a machine or a cluster."""

import math
import multiprocessing
import sys
from dataclasses import dataclass

import joblib
import torch

from fedpersonal.config.experiment import RuntimeSettings
from fedpersonal.core.devices import device_type
from fedpersonal.errors import BadInputError


@dataclass(frozen=True)
class Layout:
    engine: str
    workers: int
    threads: int
    nodes: int
    device: str
    gpus_per_worker: float

    def __str__(self) -> str:
        workers = _counted(self.workers, "Ray worker" if self.engine == "ray" else "forked worker")
        workers = "this process" if self.engine == "inline" else workers
        share = f" ({self.gpus_per_worker:g} GPU each)" if self.gpus_per_worker else ""
        threads, nodes = _counted(self.threads, "thread"), _counted(self.nodes, "node")
        return f"{nodes} on {workers} with {threads}, on {self.device}{share}"


@dataclass(frozen=True)
class Processors:
    cpus: int
    gpus: int
    whose: str
    # On other systems a fork is not safe, and a daemon may have no children.
    can_fork: bool = False

    @classmethod
    def here(cls) -> "Processors":
        can_fork = sys.platform == "linux" and not multiprocessing.current_process().daemon
        # joblib respects CPU affinity and container quotas.
        return cls(joblib.cpu_count(), torch.cuda.device_count(), "this process may use", can_fork)


def plan_layout(
    runtime: RuntimeSettings, users_per_round: int, processors: Processors, earlier: str = ""
) -> Layout:
    """`earlier` is the engine of the run that is resumed."""
    engine: str = runtime.engine
    if engine == "auto":
        on_ray = _on_engine("ray", runtime, users_per_round, processors)
        engine = _choose_engine(runtime, on_ray, processors, earlier)
    elif engine == "processes" and not _can_fork(runtime, processors):
        raise BadInputError(
            "runtime.engine: `processes` is for Linux machines without a GPU, "
            "and for one thread in each worker; use `auto` or `ray`"
        )
    return _on_engine(engine, runtime, users_per_round, processors)


def _can_fork(runtime: RuntimeSettings, processors: Processors) -> bool:
    """Neither CUDA nor OpenMP's threads survive a fork."""
    return processors.can_fork and not processors.gpus and (runtime.threads or 1) == 1


def _choose_engine(
    runtime: RuntimeSettings, on_ray: Layout, processors: Processors, earlier: str
) -> str:
    """Of the engines that can do what the settings ask, the earlier one or the first to start."""
    if runtime.address or runtime.gpus_per_worker:
        return "ray"
    if earlier == "inline" and (runtime.workers or 1) == 1:
        return "inline"
    engines = ["inline"] * (on_ray.workers == 1) + ["processes"] * _can_fork(runtime, processors)
    return earlier if earlier in (*engines, "ray") else next(iter(engines), "ray")


def _on_engine(
    engine: str, runtime: RuntimeSettings, users_per_round: int, processors: Processors
) -> Layout:
    cpus, has_workers = processors.cpus, engine != "inline"
    device = device_type(runtime.device, available=processors.gpus > 0)
    gpus = processors.gpus if has_workers and device == "cuda" else 0
    if runtime.gpus_per_worker and not gpus:
        raise BadInputError("runtime.gpus_per_worker: this run is not on a GPU; remove it")
    room = gpus * int(1 / runtime.gpus_per_worker) if runtime.gpus_per_worker else cpus

    useful = min(users_per_round, runtime.nodes or cpus, room) if has_workers else 1
    if gpus and not runtime.gpus_per_worker:
        useful = min(useful, gpus)  # a GPU does better with one large stack than many small ones
    workers = runtime.workers or max(1, min(useful, cpus // (runtime.threads or 1)))
    threads = runtime.threads or 1
    if workers * threads > cpus:
        raise BadInputError(
            f"runtime: {workers} `workers` with {threads} `threads` each need more than "
            f"the {cpus} CPUs that {processors.whose}; lower one of them"
        )
    if workers > room:
        raise BadInputError(
            f"runtime.gpus_per_worker: the GPUs have room for {room} such workers, "
            f"not {workers}; lower it, or `workers`"
        )
    # Rounded down, or Ray would find that the last worker's share does not fit.
    even_share = math.floor(100 / math.ceil(workers / gpus)) / 100 if gpus else 0
    share = runtime.gpus_per_worker or even_share
    return Layout(engine, workers, threads, runtime.nodes or workers, device, share)


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"
