"""Models that learn from each token after predicting it.

A model that can has a method `learning(rows)`. It yields the logits for the rows in their order,
SCORING_BATCH at a time, each as if all earlier rows had been counted. The model stays as it was.
The rows may have tokens beyond the vocabulary, and the logits then have a column for each of those.
A target below 0 is not known, and teaches nothing.
"""

from collections.abc import Iterator

import torch
from torch import Tensor, nn

from fedpersonal.core.examples import Examples
from fedpersonal.core.inputs import SCORING_BATCH, predict

MIN_CHANCE = 1e-30


def can_learn(model: nn.Module) -> bool:
    """A model of several parts can if one of them has counts."""
    return any(getattr(part, "counts_tokens", False) for part in model.modules())


@torch.no_grad()
def learning(model: nn.Module, rows: Examples, vocabulary: int) -> Iterator[Tensor]:
    """For any model. One that cannot learn stays frozen, and gives no new token any chance."""
    if hasattr(model, "learning"):
        yield from model.learning(rows)  # type: ignore[operator]
        return
    new = token_count(rows, vocabulary) - vocabulary
    for inputs in rows.inputs.split(SCORING_BATCH):
        logits = predict(model, inputs * (inputs < vocabulary))
        yield nn.functional.pad(logits, (0, new), value=-torch.inf)


def in_turns(rows: Examples) -> tuple[Tensor, ...]:
    """The rows' positions, a batch at a time."""
    return tuple(torch.arange(len(rows), device=rows.inputs.device).split(SCORING_BATCH))


def token_count(rows: Examples, vocabulary: int) -> int:
    """With those beyond the vocabulary."""
    return max(vocabulary, int(rows.inputs.max()) + 1, int(rows.targets.max()) + 1)
