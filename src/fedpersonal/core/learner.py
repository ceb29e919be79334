"""A network with its task: losses and predictions as functions of explicit weights."""

import copy
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from functools import cached_property
from typing import Any, ClassVar, Self, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from fedpersonal.core.examples import Examples
from fedpersonal.core.head import last_layer
from fedpersonal.core.inputs import SCORING_BATCH, evaluating
from fedpersonal.core.network import Network, Part
from fedpersonal.core.second_order import twice_differentiable
from fedpersonal.core.sequential import Direct, Dropout
from fedpersonal.core.tensors import Tensors, as_leaves, norm, scaled
from fedpersonal.schema import Task

F = TypeVar("F", bound=Callable[..., Any])
# The target of a sequence's position that has none. Torch's cross-entropy passes over it.
PADDING = -100


class Learner:
    """Reads its network's tensors from `weights`, and ignores any others.

    `trainable` names those that SGD moves.
    """

    row_axis: ClassVar[int] = 0

    def __init__(self, network: Network, task: Task) -> None:
        self.network, self.task, self.trainable = network, task, network.trainable
        self._forward: Callable[[Tensors, Tensor], Tensor] = network
        self._part: Part = "whole"
        self._recurrent = any(isinstance(layer, nn.RNNBase) for layer in network.layers)
        self._convolutional = any(isinstance(layer, nn.Conv2d) for layer in network.layers)

    @cached_property
    def encoder(self) -> Self:
        """From inputs to the features that enter the head."""
        head = self.network.head_names
        encoder = self.training_only(name for name in self.network.trainable if name not in head)
        encoder._forward, encoder._part = self.network.encode, "encoder"
        return encoder

    @cached_property
    def head(self) -> Self:
        """From those features to the outputs."""
        names = self.network.head_names
        head = self.training_only(name for name in self.network.trainable if name in names)
        head._forward, head._part = self.network.classify, "head"
        return head

    def training_only(self, names: Iterable[str]) -> Self:
        narrowed = copy.copy(self)
        narrowed.trainable = tuple(names)
        return narrowed

    def per_user(self, function: F) -> F:
        """A function of one user's tensors, made to take those of a stack where this is one."""
        return function

    def __call__(self, weights: Tensors, inputs: Tensor, rows: Examples | None = None) -> Tensor:
        """`rows` are those that the inputs are of. A stack's dropout needs to know its padding."""
        if direct := self._direct:
            # Someone's head or method may `view` the features, which channels-last would refuse.
            return direct(weights, self._cast(inputs), self._dropout(rows)).contiguous()
        own = {name: weights[name] for name in self.network.names}
        return self.per_user(self._forward)(own, inputs)

    def last_layer(self, weights: Tensors, rows: Examples) -> tuple[str, Tensor, Tensor]:
        """The prefix of the last dense layer's names, what enters that layer, and the outputs."""
        if (direct := self._direct) and direct.last_prefix is not None:
            *first, last = direct.steps
            features = Direct(first)(weights, self._cast(rows.inputs), self._dropout(rows))
            return direct.last_prefix, features, last(weights, features, None)
        module, own = self.network.module, {name: weights[name] for name in self.network.names}
        return last_layer(module, self._forward, own, rows.inputs, per_user=self.per_user)

    @property
    def _direct(self) -> Direct | None:
        return self.network.direct(self._part, stacked=self.row_axis > 0)

    def _cast(self, inputs: Tensor) -> Tensor:
        return inputs.to(self.network.dtype) if inputs.is_floating_point() else inputs

    def _dropout(self, rows: Examples | None) -> Dropout | None:
        return None

    def loss(self, weights: Tensors, batch: Examples) -> Tensor:
        """The mean cross-entropy, or for regression the mean squared error."""
        mean = batch.mean(losses(self.task, self(weights, batch.inputs, batch), batch.targets))
        if self.task is not Task.NEXT_TOKEN:
            return mean
        return mean / (1 - batch.mean((batch.targets == PADDING).to(mean.dtype))).clamp(min=1e-6)

    def encode(self, weights: Tensors, examples: Examples) -> Examples:
        """The same rows as the head sees them."""
        return examples.with_inputs(self.encoder(weights, examples.inputs, examples))

    def predict(self, weights: Tensors, inputs: Tensor) -> Tensor:
        with torch.no_grad(), evaluating(self.network.layers):
            parts = inputs.split(SCORING_BATCH, self.row_axis)
            return torch.cat([self(weights, part) for part in parts], self.row_axis)

    def working_copy(self, weights: Tensors) -> Tensors:
        """Weights for one user to differentiate, with its own buffers, which change in place."""
        buffers = {name: weights[name].clone() for name in self.network.buffers if name in weights}
        return as_leaves(weights | buffers, (name for name in self.trainable if name in weights))

    def clipped(self, gradient: Tensors, limit: float | None) -> Tensors:
        if limit is None:
            return gradient
        return self.per_user(lambda own: scaled(own, (limit / norm(own)).clamp(max=1)))(gradient)

    def twice_differentiable(self) -> AbstractContextManager[Any]:
        # vmap cannot run our kernels for images.
        return twice_differentiable(self._recurrent, self._convolutional and not self.row_axis)


def losses(task: Task, outputs: Tensor, targets: Tensor) -> Tensor:
    """One for each target."""
    if task is Task.REGRESSION:
        return (outputs.view_as(targets) - targets).square()
    logits = at_targets(outputs, targets).flatten(0, -2)
    return cross_entropy(logits, targets.flatten(), reduction="none").view_as(targets)


def at_targets(outputs: Tensor, targets: Tensor) -> Tensor:
    """A sequence's last position alone, where that alone has a target."""
    return outputs[..., -1, :] if outputs.dim() == targets.dim() + 2 else outputs
