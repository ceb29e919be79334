"""Prior variances, learned by MacKay's rule."""

import torch
from torch import Tensor

# In units of a quantity's variance, or of logits.
MAX_VARIANCE = 30.0
# So many weights' worth of evidence pull a group's variance towards its kind's, and that towards a
# share of the first one. Without them, a variance that few users show could end at 0.
POOLING, PRIOR_STRENGTH, PRIOR_SHARE = 2.0, 0.3, 0.15
MIN_NOISE = 1e-5


def mackay(squares: Tensor, freedom: Tensor, usual: Tensor | float, strength: float) -> Tensor:
    """Squared weights over their degrees of freedom, pulled towards the `usual` variance."""
    return (squares + strength * usual) / (freedom + strength)


def learned_variances(
    squares: Tensor, freedom: Tensor, first: Tensor, kinds: Tensor, groups: Tensor, ordered: bool
) -> Tensor:
    """For each term and score. Scores share theirs, unless they are those of `ordered` classes."""

    def pooled(values: Tensor, by: Tensor) -> Tensor:
        values = values if ordered else values.sum(1, True).expand_as(values)
        return values.new_zeros(int(by.max()) + 1, values.shape[1]).index_add_(0, by, values)[by]

    usual = mackay(
        pooled(squares, kinds), pooled(freedom, kinds), PRIOR_SHARE * first, PRIOR_STRENGTH
    )
    return mackay(pooled(squares, groups), pooled(freedom, groups), usual, POOLING)


def learned_noise(loss: Tensor, noise: float, values: float, freedom: float, unit: float) -> float:
    """From the `loss` of so many `values` under the present noise."""
    return max(2 * noise * float(loss) / max(values - freedom, values / 10), MIN_NOISE * unit)


def capped(variances: Tensor, unit: float) -> Tensor:
    return torch.clamp(variances, max=MAX_VARIANCE * unit)
