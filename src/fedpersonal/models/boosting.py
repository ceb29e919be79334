"""Boosted trees that all users share, and one user's intercept."""

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from fedpersonal.errors import BadInputError
from fedpersonal.models.mixed import contrasts
from fedpersonal.models.tables import Tables
from fedpersonal.schema import Schema, Task


def leaves(inputs: Tensor, features: Tensor, thresholds: Tensor, depth: int) -> Tensor:
    """For each row and tree, the place of the node at this depth that the row reaches.

    A tree is complete. Node i has the children 2i + 1 and, over its threshold, 2i + 2.
    """
    first = torch.arange(len(features), device=inputs.device) * features.shape[1]
    nodes, features = first.new_zeros(inputs.shape[0], len(features)), features.long()
    for _ in range(depth):
        places = nodes + first
        nodes = 2 * nodes + 1 + (inputs.gather(1, features.take(places)) > thresholds.take(places))
    return nodes.sub_(2**depth - 1)


def tree_scores(inputs: Tensor, features: Tensor, thresholds: Tensor, values: Tensor) -> Tensor:
    """The sum over the trees, whose `values` have the axes tree, leaf and score."""
    trees, width, scores = values.shape
    if not trees:
        return inputs.new_zeros(inputs.shape[0], scores)
    found = leaves(inputs, features, thresholds, width.bit_length() - 1)
    places = found + width * torch.arange(trees, device=inputs.device)
    if torch.compiler.is_compiling():  # in ONNX, a bag would be a loop over the rows
        return values.flatten(0, 1)[places].sum(1)
    return embedding_bag(places, values.flatten(0, 1), mode="sum")


class BoostedTrees(Tables):
    """A row's scores are the shared `intercept`, the user's `effects`, and a leaf of each tree.

    The trees see the user's `profile` before the row's inputs, and so can tell users apart.
    They cannot follow a quantity out of the range that they saw, so its lags have `linear` weights.
    """

    features: Tensor
    thresholds: Tensor
    values: Tensor
    intercept: Tensor
    linear: Tensor
    effects: Tensor
    profile: Tensor

    def __init__(self, schema: Schema) -> None:
        if schema.task.reads_tokens:
            raise BadInputError("`boosting` cannot read tokens")
        values = "thresholds", "values", "intercept", "linear", "effects", "profile"
        super().__init__(features=torch.int32, **dict.fromkeys(values, torch.float32))
        self._schema, self._contrasts = schema, contrasts(schema)

    def forward(self, inputs: Tensor) -> Tensor:
        inputs = inputs.flatten(1).float()
        if not len(self.intercept):
            return inputs.new_zeros(inputs.shape[0], self._schema.outputs)
        scores = self.shared_scores(inputs, self.profile.expand(inputs.shape[0], -1)) + self.effects
        return (
            scores if self._schema.task is Task.REGRESSION else scores @ self._contrasts.to(scores)
        )

    def shared_scores(self, inputs: Tensor, profiles: Tensor) -> Tensor:
        dense = inputs[:, : self._schema.dense_width]
        trees = self.features, self.thresholds, self.values
        return tree_scores(torch.cat([profiles, dense], 1), *trees) + self.start(dense)

    def start(self, dense: Tensor) -> Tensor:
        return torch.addmm(self.intercept, dense, self.linear)
