"""Models that answer from the nearest of the rows that they hold."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import one_hot

from fedpersonal.core.head import last_layer
from fedpersonal.core.inputs import call
from fedpersonal.errors import BadInputError
from fedpersonal.models.tables import Tables, smoothed_logits
from fedpersonal.schema import Schema, Task


def votes(distances: Tensor, labels: Tensor, classes: int, count: int, bandwidth: float) -> Tensor:
    near, rows = distances.topk(min(count, len(labels)), largest=False)
    weights = (-near / bandwidth).softmax(1)
    return weights.new_zeros(near.shape[0], classes).scatter_add(1, labels[rows], weights)


class NearestRows(Tables):
    """The mean answer of the nearest `keys`, for classes as logarithms. Without any, zeros."""

    traceable = True
    keys: Tensor
    answers: Tensor

    def __init__(self, schema: Schema, neighbours: int) -> None:
        if schema.task.reads_tokens:
            raise BadInputError("`nearest` cannot read tokens; their floor is `ngram`")
        super().__init__(keys=torch.float32, answers=torch.float32)
        self._schema, self._neighbours = schema, neighbours

    def forward(self, inputs: Tensor) -> Tensor:
        inputs, outputs = inputs.flatten(1).float(), self._schema.outputs
        if not len(self.keys):
            return inputs.new_zeros(inputs.shape[0], outputs)
        order = torch.cdist(inputs[:, : self.keys.shape[1]], self.keys).argsort(dim=1, stable=True)
        answers = self.answers[order[:, : self._neighbours]]
        if self._schema.task is Task.REGRESSION:
            return answers.mean(1).view(inputs.shape[0], outputs)
        return smoothed_logits(one_hot(answers, outputs).float().mean(1))


class WithNeighbours(Tables):
    """A network, mixed with a vote of the `keys` that are nearest to its features."""

    traceable = True
    keys: Tensor
    labels: Tensor
    share: Tensor

    def __init__(self, schema: Schema, network: nn.Module, nearest: int, bandwidth: float) -> None:
        if schema.task is Task.REGRESSION:
            raise BadInputError("`knn-per` votes on classes, and regression has none")
        super().__init__(keys=torch.float32, labels=torch.int64, share=torch.float32)
        self.network, self._vote = network, (schema.outputs, nearest, bandwidth)

    def forward(self, inputs: Any) -> Tensor:
        """Logarithms of probabilities."""
        _, features, logits = last_layer(self.network, lambda: call(self.network, inputs))
        if not len(self.keys):
            return logits
        voted = votes(torch.cdist(features.flatten(0, -2), self.keys), self.labels, *self._vote)
        return logits.softmax(-1).lerp(voted.view_as(logits), self.share).clamp(min=1e-30).log()
