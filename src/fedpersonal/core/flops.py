"""Counting floating-point operations."""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils.flop_counter import FlopCounterMode


def count_flops(work: Callable[[], object]) -> int:
    """Two operations for each multiply-add of a matrix product or convolution, in any pass.

    Torch's counter cannot see into fused recurrent kernels, so they are off while it counts.
    """
    backends: tuple[Any, ...] = (torch.backends.mkldnn, torch.backends.cudnn)
    enabled = [backend.enabled for backend in backends]
    try:
        for backend in backends:
            backend.enabled = False
        with FlopCounterMode(display=False) as counter:
            work()
    finally:
        for backend, was_enabled in zip(backends, enabled, strict=True):
            backend.enabled = was_enabled
    return int(counter.get_total_flops())
