"""Models that hold what they have seen, and so have no shape until they are loaded."""

from typing import Any, Self

import torch
from torch import Tensor, nn

from fedpersonal.errors import BadInputError

# The share of a vote that is spread over all classes, so that none has a logit of minus infinity.
SMOOTHING = 1e-4


def _refuse_tracing(module: nn.Module, inputs: object) -> None:
    if torch.jit.is_tracing():  # type: ignore[attr-defined, no-untyped-call]
        raise BadInputError(
            f"a trace of {type(module).__name__} would keep the steps that its example takes, and "
            "be wrong for other rows; use `fedpersonal export`"
        )


class Tables(nn.Module):
    # Whether `forward` takes the same steps for any rows, however many.
    traceable = False

    def __init__(self, **dtypes: torch.dtype) -> None:
        super().__init__()
        if not self.traceable:
            self.register_forward_pre_hook(_refuse_tracing)
        for name, dtype in dtypes.items():
            self.register_buffer(name, torch.empty(0, dtype=dtype))

    def holding(self, tensors: dict[str, Tensor]) -> Self:
        """With those of `tensors` that it has a place for, as they are."""
        self._buffers.update({name: tensors[name] for name in tensors.keys() & self._buffers})
        return self

    def _load_from_state_dict(self, state_dict: dict[str, Tensor], prefix: str, *rest: Any) -> None:
        for name, buffer in list(self.named_buffers(recurse=False)):
            setattr(self, name, state_dict[prefix + name].to(buffer.device))


def smoothed_logits(shares: Tensor) -> Tensor:
    return (shares * (1 - SMOOTHING) + SMOOTHING / shares.shape[-1]).log()
