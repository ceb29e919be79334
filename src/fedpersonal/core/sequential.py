"""An `nn.Sequential` of stock layers as direct calls on explicit weights.

That saves swapping weights into the module, copying its inputs and, for a stack, `torch.vmap`.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import takewhile
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from fedpersonal.core.layers import ChannelsLast, Residual
from fedpersonal.core.tensors import Tensors

Forward = Callable[[Tensors, Tensor], Tensor]

ACTIVATIONS = nn.ReLU, nn.LeakyReLU, nn.GELU, nn.SiLU, nn.ELU, nn.Tanh, nn.Sigmoid
_ELEMENTWISE = *ACTIVATIONS, nn.Identity
_UNWEIGHTED = *_ELEMENTWISE, nn.Flatten, nn.Dropout, nn.MaxPool2d, nn.AvgPool2d, ChannelsLast


def direct_forward(
    module: nn.Module, names: Mapping[int, str], stacked: bool, before: nn.Module | None = None
) -> Forward | None:
    """None if some layer has no direct form. `names` has each parameter's name by its id.

    With `before`, it gives the inputs of that submodule, which must be the module's last.
    """
    if before is None:
        return _joined(list(_layers(module)), names, stacked)
    if type(module) is not nn.Sequential or module[-1] is not before:
        return None
    first = takewhile(lambda child: child is not before, module)
    return _joined([layer for child in first for layer in _layers(child)], names, stacked)


def has_hooks(layers: Sequence[nn.Module]) -> bool:
    """Direct calls would pass them over."""
    return any(
        each._forward_hooks
        or each._forward_pre_hooks
        or each._backward_hooks
        or each._backward_pre_hooks
        or "forward" in vars(each)
        for each in layers
    )


def _layers(module: nn.Module) -> Iterator[nn.Module]:
    if type(module) is nn.Sequential:
        for child in module:
            yield from _layers(child)
    else:
        yield module


def _joined(layers: list[nn.Module], names: Mapping[int, str], stacked: bool) -> Forward | None:
    steps: list[Forward] = []
    while layers:
        layer, *layers = layers
        if type(layer) is Residual:
            inner = _joined([each for child in layer for each in _layers(child)], names, stacked)
            step = inner and _with_residual(inner)
        else:
            function = _for_stack(layer) if stacked else _for_user(layer)
            if function and type(layer) is nn.Conv2d and layers and type(layers[0]) is nn.MaxPool2d:
                function = partial(_pooled, function, layers.pop(0))
            step = function and _with_weights(function, layer, names)
        if step is None or getattr(layer, "inplace", False):
            return None
        steps.append(step)

    def forward(weights: Tensors, values: Tensor) -> Tensor:
        for each in steps:
            values = each(weights, values)
        return values

    return forward


def _with_weights(
    function: Callable[..., Tensor], layer: nn.Module, names: Mapping[int, str]
) -> Forward | None:
    held = [w for key in ("weight", "bias") if (w := getattr(layer, key, None)) is not None]
    if any(id(tensor) not in names for tensor in held):
        return None
    own = [names[id(tensor)] for tensor in held]
    return lambda weights, inputs: function(inputs, *[weights[name] for name in own])


def _with_residual(inner: Forward) -> Forward:
    return lambda weights, inputs: inputs + inner(weights, inputs)


def _for_user(layer: Any) -> Callable[..., Tensor] | None:
    """A function of the inputs, and then of the layer's weight and bias if it has them."""
    kind = type(layer)
    if kind is nn.Linear:
        return functional.linear
    if kind is nn.Conv2d and layer.padding_mode == "zeros":
        options = layer.stride, layer.padding, layer.dilation, layer.groups
        return lambda x, weight, bias=None: functional.conv2d(x, weight, bias, *options)
    if kind is nn.GroupNorm:
        return lambda x, *affine: functional.group_norm(x, layer.num_groups, *affine, eps=layer.eps)
    if kind is nn.LayerNorm:
        shape = layer.normalized_shape
        return lambda x, *affine: functional.layer_norm(x, shape, *affine, eps=layer.eps)
    return layer.forward if kind in _UNWEIGHTED else None


def _pooled(
    convolution: Callable[..., Tensor],
    pool: nn.Module,
    images: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
) -> Tensor:
    """max(x + b) = max(x) + b, and after pooling the bias's gradient sums far fewer values."""
    pooled: Tensor = pool.forward(convolution(images, weight))
    return pooled if bias is None else pooled.add_(bias[:, None, None])


def _for_stack(layer: Any) -> Callable[..., Tensor] | None:
    """The same where every tensor has a first axis for users."""
    kind = type(layer)
    if kind is nn.Linear:
        return _stacked_linear
    if kind is nn.LayerNorm:
        return partial(_stacked_layer_norm, layer)
    if kind is nn.Flatten:
        start, end = (axis + (axis >= 0) for axis in (layer.start_dim, layer.end_dim))
        return lambda inputs: inputs.flatten(start, end)
    return layer.forward if kind in _ELEMENTWISE else None


def _stacked_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if inputs.dim() > 3:
        return _stacked_linear(inputs.flatten(1, -2), weight, bias).unflatten(1, inputs.shape[1:-1])
    if bias is None:
        return torch.bmm(inputs, weight.mT)
    return torch.baddbmm(bias.unsqueeze(1), inputs, weight.mT)


def _stacked_layer_norm(
    layer: nn.LayerNorm, inputs: Tensor, weight: Tensor | None = None, bias: Tensor | None = None
) -> Tensor:
    normal = functional.layer_norm(inputs, layer.normalized_shape, eps=layer.eps)
    if weight is None:
        return normal
    shape = len(weight), *[1] * (inputs.dim() - weight.dim()), *weight.shape[1:]
    if bias is None:
        return normal * weight.view(shape)
    return torch.addcmul(bias.view(shape), normal, weight.view(shape))
