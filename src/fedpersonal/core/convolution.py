"""Convolution, max pooling and GroupNorm with cheap second derivatives.

Torch's own leave the channels-last layout, take a weight's gradient as a convolution with a kernel
as large as the image, and differentiate GroupNorm's backward pass operation by operation. Here each
backward pass is one of torch's kernels, and its derivative is written out.
"""

# mypy: disable-error-code="no-untyped-call"

from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function
from torch.autograd.function import once_differentiable

aten = torch.ops.aten


class Convolution(Function):
    """`options` are the stride, padding and dilation, each as a pair, and the groups."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, options: Any) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.options = options
        return torch.conv2d(x, weight, bias, *options)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        wanted = ctx.needs_input_grad
        dx, dw = _ConvolutionBackward.apply(dy, *ctx.saved_tensors, ctx.options, wanted[:2])
        return dx, dw, dy.sum((0, 2, 3)) if wanted[2] else None, None


class _ConvolutionBackward(Function):
    """dx is bilinear in dy and the weight, and dw in dy and x."""

    @staticmethod
    def forward(ctx: Any, dy: Tensor, x: Tensor, weight: Tensor, options: Any, wanted: Any) -> Any:
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(dy, x, weight)
        ctx.options = options
        return _convolution_gradients(dy, x, weight, options, wanted)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, v_x: Tensor | None, v_w: Tensor | None) -> tuple[Tensor | None, ...]:
        (dy, x, weight), (_, needs_x, needs_weight, *_) = ctx.saved_tensors, ctx.needs_input_grad
        pairs = [(a, b) for a, b in ((v_x, weight), (x, v_w)) if a is not None and b is not None]
        parts = [torch.conv2d(a, b, None, *ctx.options) for a, b in pairs]
        d_dy = parts[0].add_(parts[1]) if len(parts) == 2 else next(iter(parts), None)
        wanted = needs_x and v_w is not None, needs_weight and v_x is not None
        along = x if v_x is None else v_x, weight if v_w is None else v_w
        return d_dy, *_convolution_gradients(dy, *along, ctx.options, wanted), None, None


def _convolution_gradients(dy: Tensor, x: Tensor, weight: Tensor, options: Any, wanted: Any) -> Any:
    if not any(wanted):
        return None, None
    *steps, groups = options
    found = aten.convolution_backward(
        dy, x, weight, None, *steps, False, (0, 0), groups, (*wanted, False)
    )
    return tuple(each if asked else None for each, asked in zip(found, wanted, strict=False))


class MaxPool(Function):
    """`options` are the kernel's size, the stride, padding, dilation and `ceil_mode`."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, options: Any) -> Tensor:
        pooled, indices = aten.max_pool2d_with_indices(x, *options)
        ctx.save_for_backward(x, indices)
        ctx.options = options
        return pooled  # type: ignore[no-any-return]

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, None]:
        x, indices = ctx.saved_tensors
        return _MaxPoolBackward.apply(dy, x.detach(), indices, ctx.options), None


class _MaxPoolBackward(Function):
    @staticmethod
    def forward(ctx: Any, dy: Tensor, x: Tensor, indices: Tensor, options: Any) -> Any:
        ctx.save_for_backward(indices)
        return aten.max_pool2d_with_indices_backward(dy, x, *options, indices)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, v: Tensor) -> tuple[Tensor | None, ...]:
        (indices,) = ctx.saved_tensors
        picked = v.flatten(2).mT.gather(1, indices.flatten(2).mT)
        return picked.mT.unflatten(2, indices.shape[2:]), None, None, None


class GroupNorm(Function):
    """y = weight * n + bias, where n = r * (x - mean) and r is 1 / the group's deviation."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, groups: int, eps: float
    ) -> Tensor:
        y, mean, r = aten.native_group_norm(
            _channels_last(x), weight, bias, *_sizes(x), groups, eps
        )
        ctx.save_for_backward(x, weight, mean, r)
        return y  # type: ignore[no-any-return]

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        return *_GroupNormBackward.apply(dy, *ctx.saved_tensors), None, None


class _GroupNormBackward(Function):
    """dx = J(weight * dy), where J(u) = r * (u - <u> - n <u n>) and < > is a group's mean.

    J is symmetric. So for the cotangents v, a and c of dx, d_weight and d_bias, and with t = J(v):

        dy:      weight * t + a * n + c
        weight:  the sum of dy * t
        x:       J(a * dy) - r * (n <v dx> + dx <v n> + t <weight * dy * n>)
    """

    @staticmethod
    def forward(ctx: Any, dy: Tensor, x: Tensor, weight: Tensor, mean: Tensor, r: Tensor) -> Any:
        dy, x = _channels_last(dy), _channels_last(x)
        gradients = _norm_gradients(dy, x, weight, mean, r)
        ctx.save_for_backward(dy, x, weight, mean, r, gradients[0])
        return gradients

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, v: Tensor, a: Tensor, c: Tensor) -> tuple[Tensor | None, ...]:
        dy, x, weight, mean, r, dx = ctx.saved_tensors
        (count, channels, pixels), groups, v = _sizes(x), mean.shape[1], _channels_last(v)
        t = _norm_gradients(v, x, torch.ones_like(weight), mean, r)[0]
        d_x = _norm_gradients(dy, x, a, mean, r)[0]
        shape = d_x.shape[2:]
        dy, x, dx, v, t, d_x = (each.flatten(2).mT for each in (dy, x, dx, v, t, d_x))

        def by_channel(of_groups: Tensor) -> Tensor:
            return of_groups.repeat_interleave(channels // groups, 1)[:, None]

        def r_times_mean(sums: Tensor) -> Tensor:
            return by_channel(sums.reshape(count, groups, -1).mean(2).mul_(r).div_(pixels))

        n = (x - by_channel(mean)).mul_(by_channel(r))
        d_x.addcmul_(n, r_times_mean((v * dx).sum(1)), value=-1)
        d_x.addcmul_(dx, r_times_mean((v * n).sum(1)), value=-1)
        d_x.addcmul_(t, r_times_mean((dy * n).sum(1) * weight), value=-1)
        d_dy = torch.addcmul(c, n, a).addcmul_(t, weight)
        d_dy, d_x = (each.mT.unflatten(2, shape) for each in (d_dy, d_x))
        return d_dy, d_x, (dy * t).sum((0, 1)), None, None


def _norm_gradients(dy: Tensor, x: Tensor, weight: Tensor, mean: Tensor, r: Tensor) -> Any:
    sizes = *_sizes(x), mean.shape[1]
    return aten.native_group_norm_backward(dy, x, mean, r, weight.contiguous(), *sizes, [True] * 3)


def _sizes(images: Tensor) -> tuple[int, int, int]:
    count, channels, height, width = images.shape
    return count, channels, height * width


def _channels_last(images: Tensor) -> Tensor:
    return images.contiguous(memory_format=torch.channels_last)
