"""Counting floating-point operations."""

from collections.abc import Callable
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode
from torch.utils.module_tracker import ModuleTracker


class _NoTracker(ModuleTracker):
    """Only the total is wanted, and the real one fails where a parameter is a layer's input."""

    def __enter__(self) -> "_NoTracker":
        return self

    def __exit__(self, *_: object) -> None:
        pass


def count_flops(work: Callable[[], object]) -> int:
    """Two operations for each multiply-add of a matrix product or convolution, in any pass.

    Torch's counter cannot see into fused kernels, so they are off while it counts.
    """
    backends: tuple[Any, ...] = (torch.backends.mkldnn, torch.backends.cudnn)
    enabled = [backend.enabled for backend in backends]
    counter = FlopCounterMode(display=False)
    counter.mod_tracker = _NoTracker()
    try:
        for backend in backends:
            backend.enabled = False
        with sdpa_kernel(SDPBackend.MATH), counter:
            work()
    finally:
        for backend, was_enabled in zip(backends, enabled, strict=True):
            backend.enabled = was_enabled
    return int(counter.get_total_flops())
