"""Adam and a perceptron's gradients, without the bookkeeping of `torch.optim` and autograd.

AdvPL takes thousands of steps on tiny networks, where that costs more than the arithmetic.
"""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import leaky_relu_, linear

LEAK = 0.2
_leaky_relu_grad = torch.ops.aten.leaky_relu_backward.default
_softplus_grad = torch.ops.aten.softplus_backward.default


class Adam:
    """The steps of `torch.optim.Adam(fused=True)`, on `weights` in place."""

    def __init__(self, weights: Iterable[Tensor], rate: float, momentum: float = 0.9) -> None:
        self.weights, self.rate, self._momentum = list(weights), rate, momentum
        self._moments = [[torch.zeros_like(w) for w in self.weights] for _ in range(2)]
        self._count = torch.zeros((), dtype=torch.float32, device=self.weights[0].device)

    def minimize(self, loss: Tensor) -> None:
        self.step(torch.autograd.grad(loss, self.weights, materialize_grads=True))

    def step(self, gradients: Sequence[Tensor]) -> None:
        # The kernel pairs values by their place in memory.
        aligned = [
            g if g.stride() == w.stride() else torch.empty_like(w).copy_(g)
            for w, g in zip(self.weights, gradients, strict=True)
        ]
        first, second = self._moments
        torch._fused_adam_(
            self.weights,
            aligned,
            first,
            second,
            [],
            [self._count.add_(1)] * len(aligned),
            lr=self.rate,
            beta1=self._momentum,
            beta2=0.999,
            weight_decay=0,
            eps=1e-8,
            amsgrad=False,
            maximize=False,
        )


class Backprop:
    """A module's dense layers, with leaky ReLUs between. `weights` share the module's memory."""

    def __init__(self, module: nn.Module) -> None:
        dense = (layer for layer in module.modules() if isinstance(layer, nn.Linear))
        self._layers = [(layer.weight.detach(), layer.bias.detach()) for layer in dense]
        self.weights = [tensor for layer in self._layers for tensor in layer]

    def forward(self, inputs: Tensor, shift: Tensor | None = None) -> Tensor:
        """`shift` is added to the first layer's outputs."""
        outputs, self._inputs = linear(inputs, *self._layers[0]), [inputs]
        if shift is not None:
            outputs += shift
        for layer in self._layers[1:]:
            self._inputs.append(leaky_relu_(outputs, LEAK))
            outputs = linear(outputs, *layer)
        return outputs

    def backward(self, d_outputs: Tensor) -> list[Tensor]:
        """For the latest `forward`, the gradient at each layer's outputs."""
        deltas = [d_outputs]
        for (weight, _), inputs in zip(self._layers[:0:-1], self._inputs[:0:-1], strict=True):
            deltas.append(_leaky_relu_grad(deltas[-1].mm(weight), inputs, LEAK, True))
        return deltas[::-1]

    def weight_gradients(self, deltas: Sequence[Tensor]) -> list[Tensor]:
        pairs = zip(deltas, self._inputs, strict=True)
        return [each for delta, inputs in pairs for each in (delta.T.mm(inputs), delta.sum(0))]

    def input_gradient(self, deltas: Sequence[Tensor]) -> Tensor:
        return deltas[0].mm(self._layers[0][0])


def logistic_gradient(logits: Tensor, real: int) -> Tensor:
    """Of mean -log D over the first `real` rows, plus mean -log(1 - D) over any others."""
    gradient = _softplus_mean_gradient(-logits[:real]).neg_()
    if real == len(logits):
        return gradient
    return torch.cat([gradient, _softplus_mean_gradient(logits[real:])])


def _softplus_mean_gradient(values: Tensor) -> Tensor:
    """By autograd's own kernel, since another rounding could change which samples are picked."""
    gradient: Tensor = _softplus_grad(torch.full_like(values, 1 / len(values)), values, 1, 20)
    return gradient
