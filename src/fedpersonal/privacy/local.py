"""Local differential privacy: noise on single rows and scores, which their owner adds.

Any two rows, or a row and a blank, have encodings at most 1 apart. So noise of deviation z on an
encoding is a Gaussian mechanism with the multiplier z, and the accountant composes it with others.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from fedpersonal.core.examples import Examples
from fedpersonal.core.tensors import Tensors
from fedpersonal.privacy.noise import Noise
from fedpersonal.schema import Schema, Task

# Of a standardized target.
TARGET_NORM = 2.0
# Of a score that is equally likely anywhere from 0 to 1.
SCORE_VARIANCE = 1 / 12
# Two points of a ball with this radius are at most half of the squared distance apart.
_RADIUS = 1 / math.sqrt(8)


def draw_slots(rows: int, slots: int, noise: Noise) -> Tensor:
    """For each slot, a different row's position at random, or -1 for a blank if rows are too few.

    So the number of answers does not show that of the rows, and one more row changes one slot.
    """
    drawn = noise.uniform(max(rows, slots)).argsort()[:slots]
    return drawn.where(drawn < rows, -1)


def in_slots(values: Tensor, slots: Tensor) -> Tensor:
    """`values` are those of the slots that hold a row. A blank's are zeros."""
    filled = values.new_zeros(len(slots), *values.shape[1:])
    filled[slots >= 0] = values
    return filled


def bounded_scores(scores: Tensor) -> Tensor:
    return scores.nan_to_num(0).clamp(0, 1)


def estimated_scores(noisy: Tensor, deviation: float) -> Tensor:
    """The best linear estimate, so that thresholds still speak of scores from 0 to 1."""
    trust = SCORE_VARIANCE / (SCORE_VARIANCE + deviation**2)
    return (0.5 + trust * (noisy - 0.5)).clamp(0, 1)


@dataclass(frozen=True)
class RowEncoding:
    """Tokens and classes are one-hot, and numbers are clipped: the inputs to `input_norm`.

    A row's tokens share the squared distance equally, and so do another row's inputs and target.
    """

    schema: Schema
    input_norm: float

    def encode(self, rows: Examples) -> Tensors:
        task, classes = self.schema.task, self.schema.outputs
        if task.reads_tokens:
            last = rows.targets if task is Task.LAST_TOKEN else rows.targets[:, -1]
            tokens = torch.cat([rows.inputs, last[:, None]], 1)
            return {"tokens": one_hot(tokens, classes) / math.sqrt(2 * tokens.shape[1])}
        inputs = _in_ball(rows.inputs, self.input_norm) * (_RADIUS / self.input_norm)
        if task is Task.REGRESSION:
            targets = _in_ball(rows.targets, TARGET_NORM) * (_RADIUS / TARGET_NORM)
            return {"inputs": inputs, "targets": targets}
        return {"inputs": inputs, "targets": one_hot(rows.targets, classes) / 2}

    def decode(self, noisy: Tensors) -> Examples:
        """The nearest rows that are valid."""
        task = self.schema.task
        if task.reads_tokens:
            tokens = noisy["tokens"].argmax(2)
            targets = tokens[:, -1] if task is Task.LAST_TOKEN else tokens[:, 1:]
            return Examples(tokens[:, :-1], targets).clone()
        inputs = _in_ball(noisy["inputs"], _RADIUS) * (self.input_norm / _RADIUS)
        if task is Task.REGRESSION:
            return Examples(inputs, _in_ball(noisy["targets"], _RADIUS) * (TARGET_NORM / _RADIUS))
        return Examples(inputs, noisy["targets"].argmax(1))


def _in_ball(values: Tensor, radius: float) -> Tensor:
    flat = values.nan_to_num(0, 0, 0).reshape(len(values), math.prod(values.shape[1:]))
    lengths: Tensor = flat.norm(dim=1, keepdim=True)
    return (flat * (radius / lengths.clamp(min=radius))).view(values.shape)
