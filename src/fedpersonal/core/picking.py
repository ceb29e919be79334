"""Choosing samples from their scores alone."""

from typing import Literal

import torch
from torch import Tensor

# A `diverse` pick draws a sample in proportion to ending^2 / sqrt(copies).
ENDING_POWER, COPIES_POWER = 2, 0.5
# Endings whose logits differ by less count as one.
SAME_LOGIT = 1e-4
_TINY = 1e-9


def pick(
    scores: Tensor,
    eligible: Tensor,
    budget: int,
    rule: Literal["diverse", "top", "random"],
    generator: torch.Generator,
) -> Tensor:
    """Positions, in order. `scores` has a row for each sample: its likeness and its ending's.

    The top of a ranking is many copies of what the user has most of already. Copies have equal
    scores, so they can be thinned out without being seen.
    """
    likeness, ending = scores.double().clamp(_TINY, 1 - _TINY).unbind(1)
    chance = torch.empty_like(likeness).exponential_(generator=generator).log().neg()
    if rule == "top":
        keys = likeness
    elif rule == "random":
        keys = chance
    else:
        _, kind, copies = (
            (ending.logit() / SAME_LOGIT).round().unique(return_inverse=True, return_counts=True)
        )
        keys = chance + ENDING_POWER * ending.log() - COPIES_POWER * copies[kind].log()
    # Shuffled first, so that ties favour no owner.
    order = chance.argsort()
    order = order[keys[order].argsort(descending=True, stable=True)]
    return order[eligible[order]][:budget].sort().values


def area_under_curve(own: Tensor, others: Tensor) -> float:
    """The chance that one of `own` scores higher than one of `others`. A tie counts half."""
    ordered, own = others.sort().values, own.contiguous()
    below = torch.searchsorted(ordered, own) + torch.searchsorted(ordered, own, right=True)
    return float(below.double().mean()) / (2 * len(others))
