"""The AFML paper's two networks and a small dense one. None uses BatchNorm."""

import math
from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fedpersonal.schema import Schema

NORM_GROUPS = 4


def vgg(
    schema: Schema, *, channels: Sequence[int], convolutions: int, latent: int, hidden: int
) -> nn.Module:
    """VGG blocks and a dense layer, then three dense layers."""
    depth, height, width = schema.input_shape
    layers: list[nn.Module] = [_ChannelsLast()]
    for block_depth in channels:
        for convolution in range(1, convolutions + 1):
            layers.append(nn.Conv2d(depth, block_depth, 3, padding=1))
            depth = block_depth
            if convolution == convolutions:
                # Pooling first leaves a quarter of the values to normalize.
                layers.append(nn.MaxPool2d(2, ceil_mode=True))
            layers += [nn.GroupNorm(math.gcd(NORM_GROUPS, depth), depth), nn.ReLU()]
        height, width = math.ceil(height / 2), math.ceil(width / 2)
    encoder = nn.Sequential(*layers, nn.Flatten(), nn.Linear(depth * height * width, latent))
    return _network(encoder, _dense_classifier([latent, hidden, hidden], schema.outputs))


def mlp(schema: Schema, *, latent: int, hidden: int) -> nn.Module:
    """Two dense layers, then two more."""
    encoder = nn.Sequential(
        nn.Flatten(),
        nn.Linear(math.prod(schema.input_shape), hidden),
        nn.ReLU(),
        nn.Linear(hidden, latent),
    )
    return _network(encoder, _dense_classifier([latent, hidden], schema.outputs))


def lstm(schema: Schema, *, latent: int, hidden: int) -> nn.Module:
    """Two dense layers on each token, then two LSTM layers and a dense one."""
    # An embedding is a dense layer on one-hot tokens.
    encoder = nn.Sequential(
        nn.Embedding(schema.outputs, latent), nn.ReLU(), nn.Linear(latent, latent)
    )
    classifier = nn.Sequential(
        _EveryPosition(latent, hidden, num_layers=2, batch_first=True),
        *_dense_classifier([hidden, hidden], schema.outputs),
    )
    return _network(encoder, classifier)


NETWORKS: dict[str, Callable[..., nn.Module]] = {"vgg": vgg, "mlp": mlp, "lstm": lstm}


def build_network(schema: Schema, seed: int, name: str, **widths: Any) -> nn.Module:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        return NETWORKS[name](schema, **widths)


def _network(encoder: nn.Module, classifier: nn.Module) -> nn.Module:
    return nn.Sequential(OrderedDict(encoder=encoder, classifier=classifier))


def _dense_classifier(widths: Sequence[int], outputs: int) -> nn.Sequential:
    layers: list[nn.Module] = []
    for before, after in zip(widths, widths[1:], strict=False):
        layers += [nn.Linear(before, after), nn.ReLU()]
    # Features of a fixed size keep one inner rate right for the whole of training.
    return nn.Sequential(*layers, nn.LayerNorm(widths[-1]), nn.Linear(widths[-1], outputs))


class _ChannelsLast(nn.Module):
    """The layout in which convolution and pooling are fastest."""

    def forward(self, images: Tensor) -> Tensor:
        return images.contiguous(memory_format=torch.channels_last)


class _EveryPosition(nn.LSTM):
    """An LSTM that returns its outputs alone, so that it fits in a Sequential."""

    def forward(self, tokens: Tensor) -> Tensor:  # type: ignore[override]
        outputs: Tensor = super().forward(tokens)[0]
        return outputs
