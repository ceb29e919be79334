"""Freeing the copies of messages that the HTTP libraries leave in reference cycles."""

import gc

import psutil

MAX_GROWTH_BYTES = 2**27


class Garbage:
    """Python collects by the number of objects, so a few large ones could fill the memory."""

    def __init__(self) -> None:
        self._process = psutil.Process()
        self._least = self._process.memory_info().rss

    def collect_if_grown(self) -> None:
        resident = self._process.memory_info().rss
        if resident > self._least + MAX_GROWTH_BYTES:
            gc.collect()
            self._least = self._process.memory_info().rss
        self._least = min(self._least, resident)
