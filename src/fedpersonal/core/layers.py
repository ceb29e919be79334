"""The layers of our own networks that torch lacks."""

from torch import Tensor, nn


class Residual(nn.Sequential):
    """A path around the layers, without which a few steps on a few rows learn far less."""

    def forward(self, features: Tensor) -> Tensor:
        change: Tensor = super().forward(features)  # type: ignore[no-untyped-call]
        return features + change


class ChannelsLast(nn.Module):
    def forward(self, images: Tensor) -> Tensor:
        return channels_last(images)


def channels_last(images: Tensor) -> Tensor:
    """The layout in which convolution and pooling are fastest."""
    # Spelt out, because vmap refuses `memory_format`.
    return images.movedim(-3, -1).contiguous().movedim(-1, -3)
