"""One user's own linear model."""

import torch
from torch import Tensor

from fedpersonal.errors import BadInputError
from fedpersonal.models.mixed import contrasts, sparse_inputs
from fedpersonal.models.tables import Tables
from fedpersonal.schema import Schema, Task

# Ids and n-grams are hashed into this many inputs, since one user has few rows to tell them apart.
HASHED_INPUTS = 512


def hashed_places(numbers: Tensor) -> tuple[Tensor, Tensor]:
    """The input that each id or n-gram is added to, and its sign there."""
    mixed = numbers * 2654435761 >> 13
    return mixed % HASHED_INPUTS, 1 - 2 * (mixed // HASHED_INPUTS % 2)


def linear_inputs(schema: Schema, inputs: Tensor) -> Tensor:
    """The dense inputs, and the sparse ones hashed with random signs, to length 1 a column."""
    inputs = inputs.flatten(1).float()
    if schema.dense_width == inputs.shape[1]:
        return inputs
    rows, columns, numbers = sparse_inputs(schema, inputs)
    cells, (places, signs) = rows * len(schema.columns) + columns, hashed_places(numbers)
    places, values = rows * HASHED_INPUTS + places, signs * cells.bincount()[cells].rsqrt()
    hashed = inputs.new_zeros(len(inputs) * HASHED_INPUTS).index_add_(0, places, values)
    return torch.cat([inputs[:, : schema.dense_width], hashed.view(len(inputs), -1)], 1)


class Linear(Tables):
    """Without `weights`, it gives zeros."""

    weights: Tensor
    intercept: Tensor

    def __init__(self, schema: Schema) -> None:
        if schema.task.reads_tokens:
            raise BadInputError("`ridge` cannot read tokens; their floor is `ngram`")
        super().__init__(weights=torch.float32, intercept=torch.float32)
        self._schema, self._contrasts = schema, contrasts(schema)

    def terms(self, inputs: Tensor) -> Tensor:
        return linear_inputs(self._schema, inputs)

    def forward(self, inputs: Tensor) -> Tensor:
        if not len(self.weights):
            return torch.zeros(inputs.shape[0], self._schema.outputs, device=inputs.device)
        scores = (self.terms(inputs)[:, None] @ self.weights)[:, 0] + self.intercept
        return (
            scores if self._schema.task is Task.REGRESSION else scores @ self._contrasts.to(scores)
        )
