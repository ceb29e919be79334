"""Running any network so that its gradient can be differentiated again."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

from fedpersonal.core.lstm import lstm

_RECURRENT = torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu


@contextmanager
def twice_differentiable(recurrent: bool) -> Iterator[None]:
    """Of the kernels for attention, only the plain one has a second derivative."""
    with sdpa_kernel(SDPBackend.MATH), _RecurrentKernels() if recurrent else nullcontext():
        yield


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
