"""A network and its task, as functions of explicit weights.

One resident module serves every user: weights are passed in and never stored in it.
"""

import copy
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from typing import Any, ClassVar, Self, TypeVar

import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.nn.functional import cross_entropy
from torch.nn.modules.batchnorm import _BatchNorm

from fedpersonal.core.examples import Examples
from fedpersonal.core.second_order import TwiceDifferentiable
from fedpersonal.errors import BadInputError
from fedpersonal.schema import Task

Tensors = dict[str, Tensor]
F = TypeVar("F", bound=Callable[..., Any])

SCORING_BATCH = 256


class Learner:
    """Reads the tensors of its own module from `weights`, and ignores any others."""

    row_axis: ClassVar[int] = 0

    def __init__(self, module: nn.Module, task: Task, prefix: str = "") -> None:
        if len(list(module.parameters())) < len(
            list(module.named_parameters(remove_duplicate=False))
        ):
            raise BadInputError(
                f"{type(module).__name__} has tied weights, which are not supported"
            )
        self.module = module.train()
        self.task, self.prefix = task, prefix
        self._local_names = {prefix + name: name for name in module.state_dict()}
        self.names = tuple(self._local_names)
        self.trainable = tuple(
            prefix + name for name, tensor in module.named_parameters() if tensor.requires_grad
        )
        self.buffers = tuple(name for name in self.names if name not in self.trainable)
        self._batch_norms = [part for part in module.modules() if isinstance(part, _BatchNorm)]
        self._recurrent = any(isinstance(part, nn.RNNBase) for part in module.modules())

    @cached_property
    def encoder(self) -> Self:
        return self._part("encoder")

    @cached_property
    def classifier(self) -> Self:
        return self._part("classifier")

    def _part(self, name: str) -> Self:
        part = getattr(self.module, name, None)
        if not isinstance(part, nn.Module):
            raise ValueError(
                f"this method needs a network with `encoder` and `classifier` submodules, "
                f"and {type(self.module).__name__} has no `{name}`"
            )
        return type(self)(part, self.task, f"{name}.")

    def latent_width(self, inputs: Tensor) -> int | None:
        """None unless the network is exactly its `classifier` after its `encoder`."""
        weights = self.module.state_dict()
        try:
            latents = self.encoder.predict(weights, inputs)
            in_parts, whole = (
                self.classifier.predict(weights, latents),
                self.predict(weights, inputs),
            )
            same = in_parts.shape == whole.shape and in_parts.allclose(
                whole, atol=1e-5, equal_nan=True
            )
        except Exception:  # someone's own `encoder` may be anything
            return None
        return latents.shape[-1] if same else None

    def training_only(self, names: Iterable[str]) -> Self:
        """The whole network, of which SGD moves only these tensors."""
        narrowed = copy.copy(self)
        narrowed.trainable = tuple(names)
        return narrowed

    def per_user(self, function: F) -> F:
        """A function of one user's tensors, made to take those that this learner takes."""
        return function

    def __call__(self, weights: Tensors, inputs: Tensor) -> Tensor:
        own = {local: weights[name] for name, local in self._local_names.items()}
        return self.per_user(self._forward)(own, inputs)

    def _forward(self, own: Tensors, inputs: Tensor) -> Tensor:
        # A lone row has no variance, so BatchNorm takes its running statistics for it.
        paused = [part for part in self._batch_norms if part.training and len(inputs) == 1]
        try:
            for part in paused:
                part.eval()
            outputs: Tensor = functional_call(self.module, own, (inputs,), tie_weights=False)
        finally:
            for part in paused:
                part.train()
        return outputs

    def loss(self, weights: Tensors, batch: Examples) -> Tensor:
        return batch.mean(losses(self.task, self(weights, batch.inputs), batch.targets))

    def encode(self, weights: Tensors, examples: Examples) -> Examples:
        """The same rows as the classifier sees them."""
        return examples.with_inputs(self.encoder(weights, examples.inputs))

    def predict(self, weights: Tensors, inputs: Tensor) -> Tensor:
        self.module.eval()
        try:
            with torch.no_grad():
                parts = inputs.split(SCORING_BATCH, self.row_axis)
                return torch.cat([self(weights, part) for part in parts], self.row_axis)
        finally:
            self.module.train()

    def scores(self, weights: Tensors, examples: Examples) -> list[float]:
        """The task's metric for each user, as a mean over its every target."""
        answered = examples.with_inputs(self.predict(weights, examples.inputs))
        return [score(self.task, user.inputs, user.targets) for user in answered.by_user()]

    def working_copy(self, weights: Tensors) -> Tensors:
        """Weights for one user to differentiate, with its own buffers, which change in place."""
        buffers = {name: weights[name].clone() for name in self.buffers}
        return as_leaves(weights | buffers, self.trainable)

    def clipped(self, slope: Tensors, limit: float | None) -> Tensors:
        if limit is None:
            return slope
        return self.per_user(lambda own: scaled(own, (limit / norm(own)).clamp(max=1)))(slope)

    def twice_differentiable(self) -> AbstractContextManager[Any]:
        return TwiceDifferentiable() if self._recurrent else nullcontext()


def losses(task: Task, outputs: Tensor, targets: Tensor) -> Tensor:
    """One for each target."""
    if task is Task.REGRESSION:
        return (outputs.view_as(targets) - targets).square()
    logits = at_targets(outputs, targets).flatten(0, -2)
    return cross_entropy(logits, targets.flatten(), reduction="none").view_as(targets)


def at_targets(outputs: Tensor, targets: Tensor) -> Tensor:
    """A sequence's last position alone, where that alone has a target."""
    return outputs[..., -1, :] if outputs.dim() == targets.dim() + 2 else outputs


def score(task: Task, outputs: Tensor, targets: Tensor) -> float:
    if task is Task.REGRESSION:
        return float(losses(task, outputs, targets).mean())
    outputs = at_targets(outputs, targets)
    # The argmax of NaNs is class 0, which a diverged model must not get credit for.
    right = (outputs.argmax(-1) == targets) & outputs.isfinite().all(-1)
    return int(right.sum()) / right.numel()


def as_leaves(weights: Tensors, names: Iterable[str]) -> Tensors:
    """The same values, with `names` cut from their history and ready to be differentiated."""
    return weights | {name: weights[name].detach().requires_grad_() for name in names}


def gradient(
    loss: Tensor, weights: Tensors, names: Iterable[str], *, create_graph: bool = False
) -> Tensors:
    """Of the sum, which in a stack gives each user the gradient of its own loss."""
    names = tuple(names)
    leaves = [weights[name] for name in names]
    gradients = torch.autograd.grad(
        loss.sum(), leaves, create_graph=create_graph, materialize_grads=True
    )
    return dict(zip(names, gradients, strict=True))


def descend(weights: Tensors, direction: Tensors, rate: float | Tensors) -> Tensors:
    """w - rate * direction, with one rate for all or one for each element."""
    if isinstance(rate, dict):
        return weights | {name: weights[name] - rate[name] * d for name, d in direction.items()}
    return weights | {name: weights[name].add(d, alpha=-rate) for name, d in direction.items()}


def with_prefix(prefix: str, tensors: Tensors) -> Tensors:
    return {prefix + name: tensor for name, tensor in tensors.items()}


def under_prefix(prefix: str, tensors: Tensors) -> Tensors:
    return {name.removeprefix(prefix): t for name, t in tensors.items() if name.startswith(prefix)}


def norm(tensors: Tensors) -> Tensor:
    lengths = [torch.linalg.vector_norm(tensor) for tensor in tensors.values()]
    total: Tensor = torch.linalg.vector_norm(torch.stack(lengths))
    return total


def scaled(tensors: Tensors, factor: Tensor) -> Tensors:
    return {name: tensor * factor for name, tensor in tensors.items()}


def all_finite(tensors: Tensors) -> bool:
    """A NaN or an infinity shows in a tensor's extremes, which are quicker to find."""
    measured = (t.detach() for t in tensors.values() if t.is_floating_point() and t.numel())
    extremes = [extreme for tensor in measured for extreme in tensor.aminmax()]
    return not extremes or bool(torch.stack(extremes).isfinite().all())
