"""Counting floating-point operations."""

from collections.abc import Callable
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry


class _Counter(TorchDispatchMode):
    """By torch's formulas. Its own counter imports its compiler, which takes seconds."""

    total = 0

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if formula := flop_registry.get(func.overloadpacket):
            self.total += formula(*args, **kwargs or {}, out_val=result)
        return result


def count_flops(work: Callable[[], object]) -> int:
    """Two operations for each multiply-add of a matrix product or convolution, in any pass.

    The counter cannot see into fused kernels, so they are off while it counts.
    """
    backends: tuple[Any, ...] = (torch.backends.mkldnn, torch.backends.cudnn)
    enabled = [backend.enabled for backend in backends]
    counter = _Counter()  # type: ignore[no-untyped-call]
    try:
        for backend in backends:
            backend.enabled = False
        with sdpa_kernel(SDPBackend.MATH), counter:
            work()
    finally:
        for backend, was_enabled in zip(backends, enabled, strict=True):
            backend.enabled = was_enabled
    return int(counter.total)
