"""Decision trees as tensors, so that a forest is saved and run as any other model is."""

import torch
from torch import Tensor

from fedpersonal.errors import BadInputError
from fedpersonal.models.tables import Tables, smoothed_logits
from fedpersonal.schema import Schema, Task

# Of the trees' answers that are held at once.
MAX_VALUES = 2**22


class Trees(Tables):
    """A row goes to `children_of[node, 1]` if its `feature[node]` is over `threshold[node]`.

    A leaf is its own child, and gives `answers[answer[node]]`: a value, or each class's share.
    """

    roots: Tensor
    children_of: Tensor
    feature: Tensor
    threshold: Tensor
    answer: Tensor
    answers: Tensor

    def __init__(self, schema: Schema) -> None:
        if schema.task.reads_tokens:
            raise BadInputError("`forest` cannot read tokens")
        whole = dict.fromkeys(["roots", "children_of", "feature", "answer"], torch.int32)
        super().__init__(**whole, threshold=torch.float32, answers=torch.float32)
        self.outputs, self.classifies = schema.outputs, schema.task is not Task.REGRESSION

    def forward(self, inputs: Tensor) -> Tensor:
        """The mean over the trees, for classes as logarithms. Without trees, zeros."""
        inputs = inputs.flatten(1).float()
        if not len(self.roots):
            return inputs.new_zeros(inputs.shape[0], self.outputs)
        mean = self.mean_answers(inputs, self.roots.expand(inputs.shape[0], -1))
        return smoothed_logits(mean) if self.classifies else mean

    def mean_answers(self, inputs: Tensor, nodes: Tensor) -> Tensor:
        while not torch.equal(lower := self.step(inputs, nodes), nodes):
            nodes = lower
        parts = self.answer[nodes].split(MAX_VALUES // (len(self.roots) * self.outputs) + 1)
        return torch.cat([self.answers[part].mean(1) for part in parts])

    def step(self, inputs: Tensor, nodes: Tensor) -> Tensor:
        over = inputs.gather(1, self.feature[nodes].long()) > self.threshold[nodes]
        return self.children_of[nodes, over.long()]
