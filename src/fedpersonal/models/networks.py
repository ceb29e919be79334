"""The two papers' networks and a small dense one. None uses BatchNorm."""

import math
from collections import OrderedDict
from collections.abc import Sequence

from torch import nn

from fedpersonal.core.layers import ChannelsLast, Latest, Outputs, Residual
from fedpersonal.schema import Schema

NORM_GROUPS = 4
RELU_GAIN = math.sqrt(2)
# This layer sums a thousand positive inputs, so a few steps of Adam on small weights add one
# large constant to every image's latent, and all images look alike. Large weights resist that.
LATENT_GAIN = 5.0
TOKEN_GAIN = 2.0


def vgg(
    schema: Schema,
    *,
    channels: Sequence[int],
    convolutions: int,
    latent: int,
    hidden: int | None = None,
) -> nn.Module:
    """VGG blocks and a dense layer, then three dense layers, or without `hidden` one."""
    depth, height, width = schema.input_shape
    layers: list[nn.Module] = [ChannelsLast()]
    for block_depth in channels:
        for convolution in range(1, convolutions + 1):
            layers.append(_with_gain(nn.Conv2d(depth, block_depth, 3, padding=1), RELU_GAIN))
            depth = block_depth
            if convolution == convolutions:
                # Pooling first leaves a quarter of the values to normalize.
                layers.append(nn.MaxPool2d(2, ceil_mode=True))
            layers += [nn.GroupNorm(math.gcd(NORM_GROUPS, depth), depth), nn.ReLU()]
        height, width = math.ceil(height / 2), math.ceil(width / 2)
    dense = nn.Linear(depth * height * width, latent)
    if hidden is None:
        return _shallow_network([*layers, nn.Flatten(), dense], latent, schema.outputs)
    encoder = nn.Sequential(*layers, nn.Flatten(), _with_gain(dense, LATENT_GAIN))
    return _network(encoder, _dense_classifier(latent, hidden, schema.outputs))


def mlp(schema: Schema, *, latent: int, hidden: int | None = None) -> nn.Module:
    """Two dense layers, then three more. Without `hidden`, one and one."""
    inputs = math.prod(schema.input_shape)
    if hidden is None:
        return _shallow_network([nn.Flatten(), nn.Linear(inputs, latent)], latent, schema.outputs)
    encoder = nn.Sequential(
        nn.Flatten(), nn.Linear(inputs, hidden), nn.ReLU(), nn.Linear(hidden, latent)
    )
    return _network(encoder, _dense_classifier(latent, hidden, schema.outputs))


def plain(schema: Schema, *, latent: int, hidden: int) -> nn.Module:
    """Three dense layers with nothing but ReLUs between, as in MAML's sinusoid task."""
    first = nn.Linear(math.prod(schema.input_shape), hidden)
    encoder = [nn.Flatten(), first, nn.ReLU(), nn.Linear(hidden, latent)]
    return _shallow_network(encoder, latent, schema.outputs)


def head(schema: Schema) -> nn.Module:
    """For a frozen encoder's embeddings: a square layer that begins as the identity, then one more.

    The first is what methods that treat an encoder apart can learn in the frozen one's place.
    """
    (width,) = schema.input_shape
    square = nn.Linear(width, width, bias=False)
    nn.init.eye_(square.weight)
    return _network(square, nn.Sequential(*_output_layers(width, schema.outputs)))


def lstm(schema: Schema, *, latent: int, hidden: int) -> nn.Module:
    """Two dense layers on each token, then two LSTM layers and a dense one."""
    # An embedding is a dense layer on one-hot tokens.
    encoder = nn.Sequential(
        nn.Embedding(schema.outputs, latent),
        nn.ReLU(),
        _with_gain(nn.Linear(latent, latent), RELU_GAIN),
    )
    layers = Outputs(latent, hidden, 2, schema.task)
    # With torch's own first weights, the token is lost under the biases by the last layer, and a
    # few steps can learn no more than which token is commonest.
    for name, tensor in layers.named_parameters():
        if name.startswith("bias"):
            nn.init.zeros_(tensor)
        elif name.startswith("weight_ih"):
            nn.init.normal_(tensor, std=TOKEN_GAIN / math.sqrt(tensor.shape[1]))
    dense = _with_gain(nn.Linear(hidden, hidden), TOKEN_GAIN)
    classifier = nn.Sequential(layers, dense, *_output_layers(hidden, schema.outputs))
    return _network(encoder, classifier)


def recurrent(
    schema: Schema, *, latent: int, hidden: int, layers: int, context: int | None = None
) -> nn.Module:
    """The AdvPL paper's: an embedding and LSTM layers, then the output layer alone."""
    encoder = nn.Sequential(
        Latest(schema.outputs, hidden, context), Outputs(hidden, latent, layers, schema.task)
    )
    return _network(encoder, nn.Sequential(*_output_layers(latent, schema.outputs)))


def _network(encoder: nn.Module, classifier: nn.Module) -> nn.Module:
    return nn.Sequential(OrderedDict(encoder=encoder, classifier=classifier))


def _shallow_network(encoder: list[nn.Module], latent: int, outputs: int) -> nn.Module:
    return _network(nn.Sequential(*encoder), nn.Sequential(nn.ReLU(), nn.Linear(latent, outputs)))


def _dense_classifier(latent: int, hidden: int, outputs: int) -> nn.Sequential:
    around = Residual(nn.Linear(latent, hidden), nn.ReLU(), nn.Linear(hidden, latent))
    return nn.Sequential(around, *_output_layers(latent, outputs))


def _output_layers(features: int, outputs: int) -> list[nn.Module]:
    """Features of a fixed size keep one inner rate right throughout training.

    From zero, a user's first step writes its classes' mean features into the last layer.
    """
    return [nn.LayerNorm(features), _with_gain(nn.Linear(features, outputs), 0)]


def _with_gain(layer: nn.Linear | nn.Conv2d, gain: float) -> nn.Module:
    assert layer.bias is not None
    nn.init.normal_(layer.weight, std=gain / math.sqrt(layer.weight[0].numel()))
    nn.init.zeros_(layer.bias)
    return layer
