"""Running any network so that its gradient can be differentiated again."""

# mypy: disable-error-code="no-untyped-call"

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

from fedpersonal.core.convolution import Convolution, GroupNorm, MaxPool
from fedpersonal.core.lstm import lstm

_RECURRENT = torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu


@contextmanager
def twice_differentiable(recurrent: bool, convolutional: bool = False) -> Iterator[None]:
    """Of the kernels for attention, only the plain one has a second derivative."""
    with (
        sdpa_kernel(SDPBackend.MATH),
        _RecurrentKernels() if recurrent else nullcontext(),
        _ImageKernels() if convolutional else nullcontext(),
    ):
        yield


class _ImageKernels(TorchFunctionMode):
    """Gives the usual calls of a convolutional network on a CPU our own second derivatives."""

    def __torch_function__(
        self,
        function: Callable[..., Any],
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kernel, kwargs = _IMAGE_KERNELS.get(function), kwargs or {}
        if kernel and args and _is_batch_of_images(args[0]):
            outputs = kernel(*args, **kwargs)
            if outputs is not None:
                return outputs
        return function(*args, **kwargs)


def _is_batch_of_images(images: Tensor) -> bool:
    usual = images.dim() == 4 and images.dtype in (torch.float32, torch.float64)
    return usual and images.is_cpu and images.numel() > 0 and not torch.is_autocast_enabled("cpu")


def _convolution(
    images: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Any:
    if isinstance(padding, str):
        return None
    return Convolution.apply(images, weight, bias, (*_pairs(stride, padding, dilation), groups))


def _max_pool(
    images: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    if return_indices:
        return None
    steps = _pairs(kernel_size, stride or kernel_size, padding, dilation)
    return MaxPool.apply(images, (*steps, ceil_mode))


def _group_norm(
    images: Tensor, num_groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5
) -> Any:
    if weight is None or bias is None:
        return None
    return GroupNorm.apply(images, weight, bias, num_groups, eps)


def _pairs(*sizes: Any) -> list[Any]:
    return [(size, size) if isinstance(size, int) else size for size in sizes]


_IMAGE_KERNELS: dict[Any, Callable[..., Any]] = {
    functional.conv2d: _convolution,
    functional.max_pool2d: _max_pool,
    functional.group_norm: _group_norm,
}


class _RecurrentKernels(TorchFunctionMode):
    """Gives a usual `nn.LSTM` our own kernel, and keeps other recurrent layers off cuDNN."""

    def __torch_function__(
        self,
        function: Callable[..., Any],
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        if function not in _RECURRENT:
            return function(*args, **kwargs or {})
        if function is torch.lstm and not kwargs and _is_usual_lstm(*args):
            return lstm(args[0], args[1], args[2], batch_first=args[-1])
        # cuDNN's recurrent kernels have no second derivative.
        enabled, torch.backends.cudnn.enabled = torch.backends.cudnn.enabled, False
        try:
            return function(*args, **kwargs or {})
        finally:
            torch.backends.cudnn.enabled = enabled


def _is_usual_lstm(inputs: Tensor, state: Any, weights: Any, *options: Any) -> bool:
    if isinstance(state, Tensor):  # the batch sizes of a packed sequence
        return False
    has_biases, layers, dropout, _, bidirectional, _ = options
    plain = has_biases and len(weights) == 4 * layers and not dropout and not bidirectional
    return plain and not any(part.requires_grad for part in state)
