"""Clipping to a norm that follows the median, privately (Andrew et al. 2021).

A contribution is one vector of length at most 1: the update over the clipping norm and, where the
norm adapts, one more value that says whether the update was under it. So both get the same noise,
and the accountant sees a single Gaussian sum.
"""

import math
from dataclasses import dataclass

import torch

from fedpersonal.core.tensors import Tensors, norm, scaled

UNDER = "privacy/under the norm"
# Of a contribution's squared length, for that value. The update's noise grows by half of this.
COUNT_SHARE = 0.05
MIN_RATE, FIRST_RATE = 0.2, 2.0


@dataclass(frozen=True)
class Clip:
    """`spare` is a share of the squared length that the caller fills with something else."""

    norm: float
    adapts: bool = False
    spare: float = 0.0

    @property
    def scale(self) -> float:
        """What a contribution is multiplied by to give the clipped update."""
        return self.norm / math.sqrt(1 - self.spare - COUNT_SHARE * self.adapts)

    def contribution(self, update: Tensors) -> Tensors:
        length = norm(update) if update else torch.zeros(())
        own = scaled(update, self.norm / self.scale / length.clamp(min=self.norm))
        sign = torch.where(length <= self.norm, 1.0, -1.0)
        return own | {UNDER: math.sqrt(COUNT_SHARE) * sign} if self.adapts else own

    def next_norm(self, under: float, deviation: float, step: int) -> float:
        """From the mean of the contributions' `UNDER`, and the size of the noise on that mean.

        The first steps are long, since the first norm is a guess, and noisy ones are short.
        """
        excess, noise = (each / math.sqrt(COUNT_SHARE) / 2 for each in (under, deviation))
        rate = max(MIN_RATE, FIRST_RATE / math.sqrt(step)) / (1 + (4 * noise) ** 2)
        return self.norm * math.exp(-rate * min(max(excess, -0.5), 0.5))
