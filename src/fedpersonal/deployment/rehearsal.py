"""A whole federation on this machine, started by the same scripts as a real one."""

import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from fedpersonal.config.experiment import Experiment
from fedpersonal.deployment.machines import REGISTER, RUN, START, equip
from fedpersonal.deployment.shards import SERVER, write_shards
from fedpersonal.errors import RunFailedError
from fedpersonal.runtime.local_ray import end_processes

HOST = "127.0.0.1"
STARTING_SECONDS = 120
LOG = "log.txt"
EVERY_SAMPLE = 10**9


class Rehearsal:
    def __init__(self, experiment: Experiment, nodes: int, federation: Path) -> None:
        write_shards(experiment, nodes, federation)
        self.port = free_port()
        self.server, self.nodes = federation / SERVER, equip(federation, HOST, self.port)
        # The operator owns all of this data, and so speaks for every node.
        self._node_config = []
        if any(m.shares_samples for m in experiment.methods):
            self._node_config.append(f"share-samples={EVERY_SAMPLE}")
        if experiment.save_personal_models:
            self._node_config.append("export-models=true")
        programs = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")])
        self._environment = os.environ | {"PATH": programs}
        if experiment.imports:
            self._node_config.append(f"imports={','.join(experiment.imports)}")
            paths = filter(None, [os.environ.get("PYTHONPATH"), str(Path.cwd())])
            self._environment["PYTHONPATH"] = os.pathsep.join(paths)
        self._running: dict[Path, subprocess.Popen[bytes]] = {}

    @contextmanager
    def running(self) -> Iterator[None]:
        try:
            superlink = self.start(self.server / START)
            if self.start(self.server / REGISTER).wait():
                raise RunFailedError(f"the nodes were not registered; see {self.server / LOG}")
            for node in self.nodes:
                self.start_node(node)
            self._await_port(superlink)
            yield
        finally:
            for script in reversed(list(self._running)):
                self.stop(script)

    def start_node(self, node: Path) -> None:
        self.start(node / START, self._node_config)

    def start(
        self, script: Path, arguments: Sequence[str] = (), logged: bool = True
    ) -> subprocess.Popen[bytes]:
        with (script.parent / LOG).open("ab") as log:
            self._running[script] = subprocess.Popen(
                ["sh", script, *arguments],
                env=self._environment,
                stdin=subprocess.DEVNULL,
                stdout=log if logged else None,
                stderr=log if logged else None,
                start_new_session=True,
            )
        return self._running[script]

    def stop(self, script: Path) -> None:
        """At once, with all that it has started."""
        process = self._running.pop(script)
        if process.poll() is None:
            with suppress(psutil.NoSuchProcess):
                first = psutil.Process(process.pid)
                end_processes([first, *first.children(recursive=True)])
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)

    def _await_port(self, superlink: subprocess.Popen[bytes]) -> None:
        deadline = time.monotonic() + STARTING_SECONDS
        while superlink.poll() is None and time.monotonic() < deadline:
            with suppress(OSError), socket.create_connection((HOST, self.port), 1):
                return
            time.sleep(0.2)
        raise RunFailedError(f"the SuperLink did not start; see {self.server / LOG}")


def rehearse(experiment: Experiment, nodes: int, federation: Path) -> None:
    rehearsal = Rehearsal(experiment, nodes, federation)
    print(f"Starting a SuperLink and {nodes} SuperNodes in {federation}", flush=True)
    with rehearsal.running():
        if rehearsal.start(rehearsal.server / RUN, logged=False).wait():
            raise RunFailedError(f"each machine's {LOG} is in its folder under {federation}")
    print(f"Models: each node's own are under {federation}/node-N/models")


def free_port() -> int:
    with socket.create_server((HOST, 0)) as free:
        return int(free.getsockname()[1])
