"""Holding back the signals that stop a run, while its workers start or end."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def deferring_stops() -> Iterator[None]:
    """For a block that forks. Python would forget a Ctrl-C that lands in a fork's hook."""
    received: list[int] = []
    with keeping_signal_handlers(meanwhile=lambda number, frame: received.append(number)):
        try:
            yield
        except Exception:
            if not received:  # otherwise the signal ended a process that was starting
                raise
    for number in received:
        signal.raise_signal(number)


@contextmanager
def keeping_signal_handlers(meanwhile: Any = None) -> Iterator[None]:
    """Ray installs a SIGTERM handler of its own, and a second Ctrl-C must not stop a clean-up."""
    in_main_thread = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP) if in_main_thread else ()
    handlers = {number: signal.getsignal(number) for number in numbers}
    if meanwhile is not None:
        for number in numbers:
            signal.signal(number, meanwhile)
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
