"""Which interactions a mixed model takes on: products of two main terms."""

import torch
from scipy.special import chdtri
from torch import Tensor

from fedpersonal.core.tensors import Tensors

# A node's estimate of a gain is too low, since it cannot allow for the other terms.
PROPOSED_SHARE = 0.3


def threshold(main_terms: int, scores: int) -> float:
    """The gain in deviance that hardly one of all products would reach by chance."""
    return float(chdtri(scores, min(1 / main_terms**2, 0.01)))


def propose(
    sums: Tensors, known: Tensor, columns: Tensor, count: int, precision: float, needed: float
) -> Tensor:
    """The most promising pairs of main terms that are not `known`, one for each pair of columns."""
    gains = sums["product gradients"].square().sum(0) / (sums["product curvature"] + precision)
    gains = gains.triu().masked_fill(columns[:, None] == columns, 0)
    gains[0] = gains[known[:, 0], known[:, 1]] = 0
    best, column = gains.flatten().topk(min(50 * count, gains.numel())), columns.tolist()
    found: dict[frozenset[int], tuple[int, int]] = {}
    for place in best.indices[best.values > PROPOSED_SHARE * needed].tolist():
        pair = divmod(place, len(column))
        found.setdefault(frozenset(column[term] for term in pair), pair)
    return torch.tensor(list(found.values())[:count], dtype=torch.int64).view(-1, 2)


def select(hessians: Tensor, gradients: Tensor, new: int, count: int, needed: float) -> list[int]:
    """Forward selection among the last `new` terms, by what each gains beside all before it.

    The `hessians` include the priors. `gradients` has the axes block, term and score.
    """
    old = hessians.shape[1] - new
    cross = hessians[:, :old, old:]
    solved = torch.cholesky_solve(cross, torch.linalg.cholesky(hessians[:, :old, :old]))
    left = hessians[:, old:, old:] - cross.mT @ solved
    gradients, chosen = gradients[:, old:] - solved.mT @ gradients[:, :old], list[int]()
    while len(chosen) < min(count, new):
        diagonal = left.diagonal(0, 1, 2).clamp(min=1e-12)
        gains = (gradients.square().sum(2) / diagonal).sum(0)
        gains[chosen] = 0
        if gains[best := int(gains.argmax())] < needed:
            break
        shares = left[:, :, best, None] / diagonal[:, best, None, None]
        gradients = gradients - shares * gradients[:, best, None]
        left = left - shares * left[:, best, None]
        chosen.append(best)
    return [old + each for each in chosen]
