"""An `nn.Sequential` of stock layers as direct calls on explicit weights.

That saves swapping weights into the module, copying its inputs and, for a stack, `torch.vmap`.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn import functional

from fedpersonal.core.layers import ChannelsLast, Latest, Outputs, Residual, channels_last
from fedpersonal.core.tensors import Tensors

# Drops a share of a stack's values. A lone user needs none, and draws from the global generator.
Dropout = Callable[[Tensor, float], Tensor]
_Step = Callable[[Tensors, Tensor, Any], Tensor]

ACTIVATIONS = nn.ReLU, nn.LeakyReLU, nn.GELU, nn.SiLU, nn.ELU, nn.Tanh, nn.Sigmoid
_ELEMENTWISE = *ACTIVATIONS, nn.Identity
_UNWEIGHTED = *_ELEMENTWISE, nn.Flatten, nn.MaxPool2d, nn.AvgPool2d, ChannelsLast


@dataclass(frozen=True)
class Direct:
    """`last_prefix` is that of the last layer's names, if it is a dense one."""

    steps: Sequence[_Step]
    last_prefix: str | None = None

    def __call__(self, weights: Tensors, values: Tensor, dropout: Dropout | None) -> Tensor:
        for step in self.steps:
            values = step(weights, values, dropout)
        return values


def direct_calls(
    module: nn.Module, names: Mapping[int, str], stacked: bool, before: nn.Module | None = None
) -> Direct | None:
    """None if some layer has no direct form. `names` has each parameter's name by its id.

    With `before`, they give the inputs of that submodule, which must be the module's end.
    """
    layers, end = list(_layers(module)), [] if before is None else list(_layers(before))
    count = len(layers) - len(end)
    return _joined(layers[:count], names, stacked) if layers[count:] == end else None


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


def _joined(layers: list[nn.Module], names: Mapping[int, str], stacked: bool) -> Direct | None:
    steps: list[_Step] = []
    layer: nn.Module | None = None
    while layers:
        if [type(each) for each in layers[:3]] == [nn.Conv2d, nn.ReLU, nn.MaxPool2d]:
            # max(relu(x)) = relu(max(x)), of far fewer values.
            layers = [layers[0], layers[2], layers[1], *layers[3:]]
        layer, *layers = layers
        if type(layer) is Residual:
            inner = _joined([each for child in layer for each in _layers(child)], names, stacked)
            step = _with_residual(inner) if inner else None
        elif type(layer) is nn.Dropout and stacked:
            step = _stacked_dropout(layer)
        else:
            function = _for_stack(layer) if stacked else _for_user(layer)
            if function and type(layer) is nn.Conv2d and layers and type(layers[0]) is nn.MaxPool2d:
                function = partial(_pooled, function, layers.pop(0))
            step = _with_weights(function, layer, names) if function else None
        if step is None or getattr(layer, "inplace", False):
            return None
        steps.append(step)
    if type(layer) is nn.Linear:
        return Direct(steps, names[id(layer.weight)].removesuffix("weight"))
    return Direct(steps)


def _with_weights(
    function: Callable[..., Tensor], layer: nn.Module, names: Mapping[int, str]
) -> _Step | None:
    held = [w for key in ("weight", "bias") if (w := getattr(layer, key, None)) is not None]
    if isinstance(layer, Outputs):
        held = list(layer.parameters())
    if any(id(tensor) not in names for tensor in held):
        return None
    own = [names[id(tensor)] for tensor in held]
    return lambda weights, inputs, _: function(inputs, *[weights[name] for name in own])


def _with_residual(inner: Direct) -> _Step:
    return lambda weights, inputs, dropout: inputs + inner(weights, inputs, dropout)


def _stacked_dropout(layer: nn.Dropout) -> _Step:
    def step(_: Tensors, inputs: Tensor, dropout: Dropout) -> Tensor:
        draws = layer.training and 0 < layer.p < 1
        return dropout(inputs, layer.p) if draws else layer.forward(inputs)

    return step


def _for_user(layer: Any) -> Callable[..., Tensor] | None:
    """A function of the inputs, and then of the layer's weight and bias if it has them."""
    kind = type(layer)
    if kind is nn.Linear:
        return functional.linear
    if kind is nn.Conv2d and layer.padding_mode == "zeros":
        options = layer.stride, layer.padding, layer.dilation, layer.groups
        return lambda x, w, b=None: functional.conv2d(channels_last(x), w, b, *options)
    if kind is nn.GroupNorm:
        return lambda x, w=None, b=None: functional.group_norm(x, layer.num_groups, w, b, layer.eps)
    if kind is nn.LayerNorm:
        shape = layer.normalized_shape
        return lambda x, w=None, b=None: functional.layer_norm(x, shape, w, b, layer.eps)
    if kind in (Latest, Outputs):
        return cast(Latest | Outputs, layer).with_weights
    if kind is nn.Dropout:  # it draws in the order of memory
        return lambda x: layer.forward(x.contiguous())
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
        outputs = _stacked_linear(inputs.flatten(1, -2), weight, bias)
        return torch.unflatten(outputs, 1, inputs.shape[1:-1])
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
