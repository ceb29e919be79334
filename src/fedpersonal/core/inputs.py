"""Calling someone's module, whatever form its inputs and outputs take.

Everything else sees one tensor of inputs. Several are packed into a vector for each row, and
unpacked here, just before the module runs.
"""

import inspect
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from fedpersonal.core.tensors import upcast
from fedpersonal.schema import InputField, Schema

SCORING_BATCH = 256


def pack(inputs: Mapping[str, Tensor] | Sequence[Tensor]) -> tuple[Tensor, tuple[InputField, ...]]:
    parts: dict[Any, Tensor] = dict(inputs if isinstance(inputs, Mapping) else enumerate(inputs))
    fields = tuple(
        InputField(key, tuple(part.shape[1:]), str(part.dtype).removeprefix("torch."))
        for key, part in parts.items()
    )
    # float64 holds every value of the other types exactly.
    dtype = torch.float64 if any(map(Tensor.is_floating_point, parts.values())) else torch.int64
    return torch.cat([part[:, None].flatten(1).to(dtype) for part in parts.values()], 1), fields


def unpack(inputs: Tensor, fields: Sequence[InputField], dtype: torch.dtype | None = None) -> Any:
    """As copies, because a module may change its inputs in place. Fractions get `dtype`."""
    if not fields:
        return inputs.to(dtype if dtype and inputs.is_floating_point() else inputs.dtype, copy=True)
    columns = inputs.split([math.prod(field.shape) for field in fields], 1)
    parts = {
        key: unpack(part.reshape(len(inputs), *shape).to(getattr(torch, stored)), (), dtype)
        for (key, shape, stored), part in zip(fields, columns, strict=True)
    }
    return tuple(parts.values()) if 0 in parts else parts


def blank_row(schema: Schema) -> Tensor:
    """An input that any network for this schema can read."""
    dtype = torch.int64 if schema.task.reads_tokens else torch.float32
    return torch.zeros(1, *schema.input_shape, dtype=dtype)


def arguments(module: nn.Module, inputs: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """A dictionary or tuple is spread over `forward`'s parameters if it fits them."""
    if isinstance(inputs, Tensor):
        return (inputs,), {}
    args, kwargs = ((), inputs) if isinstance(inputs, dict) else (inputs, {})
    try:
        inspect.signature(module.forward).bind(*args, **kwargs)
    except TypeError:
        return (inputs,), {}
    return args, kwargs


def logits(outputs: Any) -> Tensor:
    """From a tensor, an object or mapping with `logits`, or a tuple that starts with them."""
    if isinstance(outputs, Tensor):
        return upcast(outputs)
    if isinstance(outputs, Mapping):
        return logits(outputs["logits"])
    return logits(outputs.logits if hasattr(outputs, "logits") else outputs[0])


def call(module: nn.Module, inputs: Any) -> Tensor:
    args, kwargs = arguments(module, inputs)
    return logits(module(*args, **kwargs))


def input_dtype(module: nn.Module) -> torch.dtype | None:
    return next((w.dtype for w in module.parameters() if w.is_floating_point()), None)


@contextmanager
def evaluating(layers: Sequence[nn.Module]) -> Iterator[None]:
    """Unlike `eval()` and `train()`, it leaves each layer in the mode that it had."""
    training = [layer for layer in layers if layer.training]
    try:
        for layer in training:
            layer.training = False
        yield
    finally:
        for layer in training:
            layer.training = True


def predict(module: nn.Module, inputs: Tensor, batch_size: int = SCORING_BATCH) -> Tensor:
    """With the module's own weights."""
    dtype = input_dtype(module)
    with torch.no_grad(), evaluating(list(module.modules())):
        parts = inputs.split(batch_size)
        return torch.cat([call(module, unpack(part, (), dtype)) for part in parts])
