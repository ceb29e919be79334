"""A network and its task, as functions of explicit weights.

One resident module serves every user: weights are passed in and never stored in it.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property

import torch
from torch import Tensor, nn
from torch.func import functional_call

from fedpersonal.learning.examples import Examples
from fedpersonal.schema import Task

Tensors = dict[str, Tensor]

SCORING_BATCH = 256


class Learner:
    """Reads the tensors of its own module from `weights`, and ignores any others."""

    def __init__(self, module: nn.Module, task: Task, prefix: str = "") -> None:
        if len(list(module.parameters())) < len(
            list(module.named_parameters(remove_duplicate=False))
        ):
            raise ValueError(f"{type(module).__name__} has tied weights, which are not supported")
        self.module = module.train()
        self.task = task
        self._local_names = {prefix + name: name for name in module.state_dict()}
        self.names = tuple(self._local_names)
        self.trainable = tuple(
            prefix + name for name, tensor in module.named_parameters() if tensor.requires_grad
        )
        self.buffers = tuple(name for name in self.names if name not in self.trainable)
        self._recurrent = any(isinstance(part, nn.RNNBase) for part in module.modules())

    @cached_property
    def encoder(self) -> "Learner":
        return self._part("encoder")

    @cached_property
    def classifier(self) -> "Learner":
        return self._part("classifier")

    def _part(self, name: str) -> "Learner":
        part = getattr(self.module, name, None)
        if not isinstance(part, nn.Module):
            raise ValueError(
                f"this method needs a network with `encoder` and `classifier` submodules, "
                f"and {type(self.module).__name__} has no `{name}`"
            )
        return Learner(part, self.task, f"{name}.")

    def __call__(self, weights: Tensors, inputs: Tensor) -> Tensor:
        own = {local: weights[name] for name, local in self._local_names.items()}
        outputs: Tensor = functional_call(self.module, own, (inputs,), tie_weights=False)
        return outputs

    def loss(self, weights: Tensors, batch: Examples) -> Tensor:
        outputs = self(weights, batch.inputs)
        if self.task is Task.REGRESSION:
            return nn.functional.mse_loss(outputs.view_as(batch.targets), batch.targets)
        return nn.functional.cross_entropy(outputs.flatten(0, -2), batch.targets.flatten())

    def encode(self, weights: Tensors, examples: Examples) -> Examples:
        """The same rows as the classifier sees them."""
        return Examples(self.encoder(weights, examples.inputs), examples.targets)

    def predict(self, weights: Tensors, inputs: Tensor) -> Tensor:
        self.module.eval()
        try:
            with torch.no_grad():
                return torch.cat([self(weights, part) for part in inputs.split(SCORING_BATCH)])
        finally:
            self.module.train()

    def score(self, weights: Tensors, examples: Examples) -> float:
        """The task's metric, as a mean over every target."""
        outputs, targets = self.predict(weights, examples.inputs), examples.targets
        if self.task is Task.REGRESSION:
            return float(nn.functional.mse_loss(outputs.view_as(targets), targets))
        # The argmax of NaNs is class 0, which a diverged model must not get credit for.
        right = (outputs.argmax(-1) == targets) & outputs.isfinite().all(-1)
        return int(right.sum()) / right.numel()

    def working_copy(self, weights: Tensors) -> Tensors:
        """Weights for one user to differentiate, with its own buffers, which change in place."""
        buffers = {name: weights[name].clone() for name in self.buffers}
        return as_leaves(weights | buffers, self.trainable)

    @contextmanager
    def twice_differentiable(self) -> Iterator[None]:
        """cuDNN's recurrent kernels have no second derivative, so go without them."""
        enabled = torch.backends.cudnn.enabled
        torch.backends.cudnn.enabled = enabled and not self._recurrent
        try:
            yield
        finally:
            torch.backends.cudnn.enabled = enabled


def as_leaves(weights: Tensors, names: Iterable[str]) -> Tensors:
    """The same values, with `names` cut from their history and ready to be differentiated."""
    return weights | {name: weights[name].detach().requires_grad_() for name in names}


def gradient(
    loss: Tensor, weights: Tensors, names: Iterable[str], *, create_graph: bool = False
) -> Tensors:
    names = tuple(names)
    gradients = torch.autograd.grad(
        loss, [weights[name] for name in names], create_graph=create_graph, materialize_grads=True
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
    total: Tensor = torch.nn.utils.get_total_norm(list(tensors.values()))
    return total


def clipped(slope: Tensors, limit: float | None) -> Tensors:
    if limit is None:
        return slope
    factor = (limit / norm(slope)).clamp(max=1)
    return {name: part * factor for name, part in slope.items()}


def all_finite(tensors: Tensors) -> bool:
    return all(bool(tensor.isfinite().all()) for tensor in tensors.values())
