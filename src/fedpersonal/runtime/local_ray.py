"""A private Ray for one run, which talks to nothing beyond loopback and leaves nothing behind."""

import logging
import os
import signal
import site
import sys
import tempfile
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from fedpersonal.runtime.layout import Layout
from fedpersonal.runtime.signals import deferring_stops, keeping_signal_handlers

# With it, under `uv run`, Ray packages the working directory and starts its workers through uv.
UV_RUN = "RAY_ENABLE_UV_RUN_RUNTIME_ENV"
QUIET = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # The new behaviour, which spares the user a warning about the old.
    "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0",
    UV_RUN: "0",
}
SWITCHES = QUIET | {
    # On every system, this makes loopback the node's address.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    # Workers are the run's only real work, so they should not yield to everything else.
    "RAY_worker_niceness": "0",
}
OBJECT_STORE_BYTES = 2**30


@contextmanager
def local_ray(layout: Layout, gpus: int, variables: Mapping[str, str]) -> Iterator[None]:
    before = set(psutil.Process().children(recursive=True))
    # Not under TMPDIR, which may be too long a path for Ray's sockets.
    short = "/tmp" if os.access("/tmp", os.W_OK) else None
    with tempfile.TemporaryDirectory(prefix="fp-", dir=short, ignore_cleanup_errors=True) as home:
        # Without this file in HOME, Ray asks the clouds' metadata services where it is running.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}\n")
        private = {"HOME": home, "RAY_TMPDIR": home, "PYTHONUSERBASE": site.getuserbase()}
        with environment({**variables, **SWITCHES, **private}):
            import ray

            switch_off("ENABLE_RAY_CLUSTER", UV_RUN)
            try:
                with deferring_stops():
                    ray.init(
                        address="local",
                        num_cpus=layout.workers * layout.threads,
                        num_gpus=gpus,
                        object_store_memory=_object_store_bytes(),
                        include_dashboard=False,
                        log_to_driver=False,
                        logging_level=logging.ERROR,
                    )
                yield
            finally:
                with keeping_signal_handlers(meanwhile=signal.SIG_IGN):
                    # Listed first: Ray's agents outlive their parent, and then cannot be traced.
                    started = set(psutil.Process().children(recursive=True)) - before
                    ray.shutdown()
                    end_processes(started)


def switch_off(*constants: str) -> None:
    """Ray reads these switches when it is imported, which the caller may have done already."""
    vars(sys.modules["ray._private.ray_constants"]).update(dict.fromkeys(constants, False))


def _object_store_bytes() -> int | None:
    """Only messages in flight go there, so Ray's third of the memory is usually far too much."""
    return (
        OBJECT_STORE_BYTES if psutil.virtual_memory().available > 4 * OBJECT_STORE_BYTES else None
    )


def end_processes(processes: Collection[psutil.Process]) -> None:
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    psutil.wait_procs(list(processes), timeout=3)


@contextmanager
def environment(variables: Mapping[str, str]) -> Iterator[None]:
    previous = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name, value in previous.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
