"""The layers of our own networks that torch lacks."""

import torch
from torch import Tensor, nn
from torch.nn.functional import embedding

from fedpersonal.schema import Task


class Residual(nn.Sequential):
    """A path around the layers, without which a few steps on a few rows learn far less."""

    def forward(self, features: Tensor) -> Tensor:
        change: Tensor = super().forward(features)  # type: ignore[no-untyped-call]
        return features + change


class Outputs(nn.LSTM):
    """An LSTM that returns the outputs that the task needs, so that it fits in a Sequential."""

    def __init__(self, inputs: int, width: int, layers: int, task: Task) -> None:
        super().__init__(inputs, width, layers, batch_first=True)
        self._last_only = task is Task.LAST_TOKEN

    def forward(self, tokens: Tensor) -> Tensor:  # type: ignore[override]
        return self._needed(super().forward(tokens)[0])

    def with_weights(self, tokens: Tensor, *weights: Tensor) -> Tensor:
        start = tokens.new_zeros(self.num_layers, len(tokens), self.hidden_size)
        options = True, self.num_layers, 0.0, self.training, False, True
        return self._needed(torch.lstm(tokens, (start, start), weights, *options)[0])

    def _needed(self, outputs: Tensor) -> Tensor:
        return outputs[:, -1] if self._last_only else outputs


class Latest(nn.Embedding):
    """Embeds the last `context` tokens, or all."""

    def __init__(self, vocabulary: int, width: int, context: int | None) -> None:
        super().__init__(vocabulary, width)
        self._start = -context if context else 0

    def forward(self, tokens: Tensor) -> Tensor:
        return self.with_weights(tokens, self.weight)

    def with_weights(self, tokens: Tensor, weight: Tensor) -> Tensor:
        return embedding(tokens[:, self._start :], weight)


class ChannelsLast(nn.Module):
    def forward(self, images: Tensor) -> Tensor:
        return channels_last(images)


def channels_last(images: Tensor) -> Tensor:
    """The layout in which convolution and pooling are fastest."""
    # Spelt out, because vmap refuses `memory_format`.
    return images.movedim(-3, -1).contiguous().movedim(-1, -3)
