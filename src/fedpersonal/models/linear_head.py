"""A classifier of one layer, whose weights come from a closed form."""

import torch
from torch import Tensor

from fedpersonal.errors import BadInputError
from fedpersonal.models.tables import Tables
from fedpersonal.schema import Schema, Task


def dense_inputs(schema: Schema, inputs: Tensor) -> Tensor:
    return inputs.flatten(1)[:, : schema.dense_width]


class LinearHead(Tables):
    """`weights` has a row for each class. Without them, it gives zeros."""

    weights: Tensor
    intercept: Tensor

    def __init__(self, schema: Schema) -> None:
        if schema.task is not Task.CLASSIFICATION or not schema.dense_width:
            raise BadInputError(
                "`lda` and `class-means` need classes and dense inputs; use `mixed` and `ridge`"
            )
        super().__init__(weights=torch.float32, intercept=torch.float32)
        self._schema = schema

    def forward(self, inputs: Tensor) -> Tensor:
        if not len(self.weights):
            return torch.zeros(inputs.shape[0], self._schema.outputs, device=inputs.device)
        return dense_inputs(self._schema, inputs).float() @ self.weights.T + self.intercept
