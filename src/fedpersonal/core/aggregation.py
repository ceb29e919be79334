"""The arithmetic of combining users' updates."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.optim.adam import adam

from fedpersonal.core.examples import send
from fedpersonal.core.tensors import Tensors, upcast


class WeightedMean:
    """A running mean. Integer tensors are counters, not quantities: they take the maximum."""

    def __init__(self) -> None:
        self.weight = 0.0
        self._sums: Tensors = {}
        self._dtypes: dict[str, torch.dtype] = {}

    def add(self, tensors: Tensors, weight: float) -> None:
        self.add_stack({name: tensor[None] for name, tensor in tensors.items()}, [weight])

    def add_stack(self, tensors: Tensors, weights: Sequence[float]) -> None:
        """Each tensor has a first axis with a place for each of the weights."""
        self.weight += sum(weights)
        factors = torch.tensor(weights, dtype=torch.float64)
        for name, tensor in tensors.items():
            self._dtypes[name], factors = tensor.dtype, send(factors, tensor.device)
            if not tensor.is_floating_point():
                largest = tensor.amax(0)
                self._sums[name] = torch.maximum(self._sums.get(name, largest), largest)
                continue
            if name not in self._sums:
                self._sums[name] = factors.new_zeros(tensor.shape[1:])
            if len(weights) == 1:
                self._sums[name].add_(tensor.detach()[0], alpha=weights[0])
            else:
                self._sums[name] += _weighted_sum(factors, upcast(tensor.detach()))

    def result(self) -> Tensors:
        return {
            name: (total / self.weight).to(self._dtypes[name])
            if total.is_floating_point()
            else total
            for name, total in self._sums.items()
        }


def _weighted_sum(factors: Tensor, stack: Tensor) -> Tensor:
    """In the stack's own type and layout, since a copy would take longer than the sum."""
    if stack.dim() == 3 and not stack.is_contiguous() and stack.mT.is_contiguous():
        return _weighted_sum(factors, stack.mT).T
    total: Tensor = torch.tensordot(factors.to(stack.dtype), stack, dims=1)
    return total


def adam_step(weights: Tensors, gradient: Tensors, rate: float, state: Tensors) -> Tensors:
    """Adam on named tensors. Its moments are kept in `state`, ready for a checkpoint."""

    def kept(key: str, like: Tensor) -> Tensor:
        if key not in state:
            state[key] = torch.zeros_like(like)
        return state[key]

    moved = {name: weights[name].clone() for name in gradient}
    adam(
        list(moved.values()),
        list(gradient.values()),
        [kept(f"first/{name}", tensor) for name, tensor in moved.items()],
        [kept(f"second/{name}", tensor) for name, tensor in moved.items()],
        [],
        [kept(f"steps/{name}", torch.empty(())) for name in moved],
        amsgrad=False,
        beta1=0.9,
        beta2=0.999,
        lr=rate,
        weight_decay=0,
        eps=1e-8,
        maximize=False,
    )
    return weights | moved
