"""Joining a Ray cluster that someone else started, and leaving it running."""

import logging
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from urllib.parse import urlsplit

from fedpersonal.errors import BadInputError
from fedpersonal.runtime.layout import Processors
from fedpersonal.runtime.local_ray import (
    QUIET,
    UV_RUN,
    environment,
    switch_off,
)
from fedpersonal.runtime.signals import keeping_signal_handlers

CONNECT_SECONDS = 10
REMEDY = "give the HOST:PORT that `ray start --head` printed, on one of the cluster's machines"


@contextmanager
def joined_cluster(address: str) -> Iterator[Processors]:
    """Yields what is free there."""
    if address != "auto":
        _check_reachable(address)
    with environment(QUIET):
        import ray

        switch_off(UV_RUN)
        try:
            with keeping_signal_handlers():
                ray.init(address=address, log_to_driver=False, logging_level=logging.ERROR)
        except (OSError, RuntimeError, ValueError) as error:
            ray.shutdown()
            cause = str(error).strip().partition("\n")[0]
            raise BadInputError(
                f"runtime.address: cannot join {address} ({cause}); {REMEDY}"
            ) from None
        try:
            free = ray.available_resources()  # type: ignore[no-untyped-call]
            yield Processors(
                int(free.get("CPU", 0)), int(free.get("GPU", 0)), "the cluster has free"
            )
        finally:
            ray.shutdown()


def _check_reachable(address: str) -> None:
    """Ray itself would try a wrong address for minutes."""
    try:
        parts = urlsplit(f"//{address}")
        if not parts.hostname or not parts.port or parts.path:
            raise ValueError("it is not HOST:PORT")
        socket.create_connection((parts.hostname, parts.port), CONNECT_SECONDS).close()
    except (OSError, ValueError) as error:
        raise BadInputError(
            f"runtime.address: cannot reach {address} ({error}); {REMEDY}"
        ) from None
