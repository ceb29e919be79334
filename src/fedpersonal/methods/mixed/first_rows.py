"""A quantity's rows without earlier labels, which may be far harder to predict than the others."""

import torch
from torch import Tensor

from fedpersonal.core.tensors import Tensors
from fedpersonal.methods.mixed.variances import mackay

# Up to so many times the others' noise, they count in full. Beyond it their weight falls fast, or
# they would decide their user's intercept, although the later rows need none.
NOISE_RATIO = 3.0


def first_sums(first: Tensor, errors: Tensor) -> Tensors:
    """The `errors` are those without the user's effects, as for a user who is not known."""
    return {
        "first rows": first.sum(),
        "first squares": (first * errors.square().mean(-1, True)).sum(),
    }


def first_noise(sums: Tensors, unit: float) -> Tensor:
    """Their mean squared error, with the quantity's variance counted as one more row."""
    return mackay(sums["first squares"], sums["first rows"], unit, 1).float().view(1)


def first_weight(noise: Tensor, of_first: Tensor) -> Tensor:
    return torch.clamp(NOISE_RATIO * noise / of_first, max=1).square()
