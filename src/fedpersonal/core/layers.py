"""The layers of our own networks that torch lacks."""

from torch import Tensor, nn


class Residual(nn.Sequential):
    """A path around the layers, without which a few steps on a few rows learn far less."""

    def forward(self, features: Tensor) -> Tensor:
        change: Tensor = super().forward(features)  # type: ignore[no-untyped-call]
        return features + change


class ChannelsLast(nn.Module):
    """The layout in which convolution and pooling are fastest."""

    def forward(self, images: Tensor) -> Tensor:
        # Spelt out, because vmap refuses `memory_format`.
        return images.permute(0, 2, 3, 1).contiguous().permute(0, 3, 1, 2)
