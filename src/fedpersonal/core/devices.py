"""Where the maths runs."""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from fedpersonal.errors import BadInputError

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3  # from malloc.h


def device_type(setting: str, available: bool) -> str:
    if setting == "cuda" and not available:
        raise BadInputError("runtime.device: there is no CUDA device; use `auto` or `cpu`")
    return "cuda" if available and setting != "cpu" else "cpu"


def choose_device(setting: str) -> torch.device:
    return torch.device(device_type(setting, torch.cuda.is_available()))


@contextmanager
def using_threads(count: int) -> Iterator[None]:
    """On small batches, more threads than free cores spend their time waiting for each other."""
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    reuse_freed_memory()
    try:
        yield
    finally:
        torch.set_num_threads(before)


def reuse_freed_memory() -> None:
    """glibc would hand each large tensor back to the system, and fault it in again for the next."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(_MMAP_THRESHOLD, 2**25)
        ctypes.CDLL(None).mallopt(_TRIM_THRESHOLD, 2**28)
