"""One user's Gaussian process, under a kernel that all users share."""

import torch
from torch import Tensor

from fedpersonal.errors import BadInputError
from fedpersonal.models.tables import Tables
from fedpersonal.schema import Schema, Task

# Under the root of a distance, whose gradient at 0 would be infinite.
SMOOTHING = 1e-2


def kernel(first: Tensor, second: Tensor, scales: Tensor) -> Tensor:
    """The exponential kernel, with a scale for each input. Users may have a first axis."""
    first, second = first * scales, second * scales
    squares = first.square().sum(-1)[..., None] + second.square().sum(-1)[..., None, :]
    return torch.exp(-((squares - 2 * first @ second.mT).clamp(min=0) + SMOOTHING).sqrt())


class KernelModel(Tables):
    """The `mean`, plus `weights` times the kernel with the user's rows, which are the `keys`.

    For classes that estimates a one-hot label, and times `sharpness` gives the logits.
    """

    scales: Tensor
    mean: Tensor
    sharpness: Tensor
    keys: Tensor
    weights: Tensor

    def __init__(self, schema: Schema) -> None:
        if schema.task.reads_tokens:
            raise BadInputError("`gp` cannot read tokens")
        names = "scales", "mean", "sharpness", "keys", "weights"
        super().__init__(**dict.fromkeys(names, torch.float32))
        self._schema = schema

    def forward(self, inputs: Tensor) -> Tensor:
        inputs = inputs.flatten(1)[:, : self._schema.dense_width].float()
        if not len(self.mean):
            return inputs.new_zeros(inputs.shape[0], self._schema.outputs)
        found = self.mean.expand(inputs.shape[0], -1)
        if len(self.keys):
            # Near a key the squares cancel, and single precision would leave mostly rounding.
            similar = kernel(inputs.double(), self.keys.double(), self.scales.double())
            found = found + similar.float() @ self.weights
        return found if self._schema.task is Task.REGRESSION else found * self.sharpness
