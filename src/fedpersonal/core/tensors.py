"""Arithmetic on named tensors, such as a network's weights or their gradient."""

from collections.abc import Iterable

import torch
from torch import Tensor

from fedpersonal.errors import BadMessageError, one_line

Tensors = dict[str, Tensor]

LOW_PRECISION = torch.float16, torch.bfloat16
HEADER_BYTES = 150


def as_leaves(weights: Tensors, names: Iterable[str]) -> Tensors:
    """The same values, with `names` cut from their history and ready to be differentiated."""
    return weights | {name: weights[name].detach().requires_grad_() for name in names}


def gradient(
    loss: Tensor, weights: Tensors, names: Iterable[str], *, create_graph: bool = False
) -> Tensors:
    """Of the sum, which in a stack gives each user the gradient of its own loss."""
    names = tuple(names)
    if not names:  # a frozen encoder
        return {}
    leaves = [weights[name] for name in names]
    gradients = torch.autograd.grad(
        loss.sum(), leaves, create_graph=create_graph, materialize_grads=True
    )
    return dict(zip(names, gradients, strict=True))


def descend(weights: Tensors, direction: Tensors, rate: float | Tensors) -> Tensors:
    """w - rate * direction, with one rate for all or one for each element."""
    if isinstance(rate, dict):
        return weights | {name: weights[name] - rate[name] * d for name, d in direction.items()}
    return weights | {name: weights[name].add(d, alpha=-rate) for name, d in direction.items()}


def with_prefix(prefix: str, tensors: Tensors) -> Tensors:
    return {prefix + name: tensor for name, tensor in tensors.items()}


def under_prefix(prefix: str, tensors: Tensors) -> Tensors:
    return {name.removeprefix(prefix): t for name, t in tensors.items() if name.startswith(prefix)}


def norm(tensors: Tensors) -> Tensor:
    lengths = [torch.linalg.vector_norm(tensor) for tensor in tensors.values()]
    total: Tensor = torch.linalg.vector_norm(torch.stack(lengths))
    return total


def scaled(tensors: Tensors, factor: Tensor) -> Tensors:
    return {name: tensor * factor for name, tensor in tensors.items()}


def summed(parts: Iterable[Tensors]) -> Tensors:
    """Of parts with the same names and shapes."""
    total: Tensors = {}
    for part in filter(None, parts):
        check_like(part, total or part)
        total = {name: total[name] + tensor for name, tensor in part.items()} if total else part
    return total


def all_finite(tensors: Tensors) -> bool:
    """A NaN or an infinity shows in a tensor's sum, which is quick to find, but may overflow."""
    measured = [t.detach() for t in tensors.values() if t.is_floating_point()]
    if not measured or torch.stack([tensor.sum() for tensor in measured]).isfinite().all():
        return True
    return all(tensor.isfinite().all() for tensor in measured)


def check_finite(tensors: Tensors, what: str) -> Tensors:
    if not all_finite(tensors):
        raise FloatingPointError(f"its {what} is not finite; try a lower rate")
    return tensors


def upcast(tensor: Tensor) -> Tensor:
    """Small steps and long sums are lost in 16 bits, so weights are kept and sent in 32."""
    return tensor.float() if tensor.dtype in LOW_PRECISION else tensor


def floating(tensors: Tensors) -> Tensors:
    """Without counters, such as BatchNorm's."""
    return {name: tensor for name, tensor in tensors.items() if tensor.is_floating_point()}


def cloned(tensors: Tensors) -> Tensors:
    usual = torch.contiguous_format
    return {name: tensor.detach().clone(memory_format=usual) for name, tensor in tensors.items()}


def contiguous(tensors: Tensors) -> Tensors:
    return {name: tensor.contiguous() for name, tensor in tensors.items()}


def tensor_bytes(tensors: Tensors) -> int:
    return sum(tensor.nbytes for tensor in tensors.values())


def packed_bytes(tensors: Tensors) -> int:
    """In a message, with an allowance for each tensor's name and shape."""
    return tensor_bytes(tensors) + HEADER_BYTES * len(tensors)


def check_like(tensors: Tensors, expected: Tensors) -> None:
    """A peer's tensors must have the expected names, shapes and types."""
    if unmatched := tensors.keys() ^ expected.keys():
        which = "lacks" if min(unmatched) in expected else "has an unknown"
        raise BadMessageError(one_line(f"its reply {which} tensor `{min(unmatched)}`"))
    for name, tensor in tensors.items():
        found, wanted = ((list(t.shape), t.dtype) for t in (tensor, expected[name]))
        if found != wanted:
            raise BadMessageError(f"its `{name}` has the shape and type {found}, not {wanted}")
