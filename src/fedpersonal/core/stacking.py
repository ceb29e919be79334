"""When users are stacked, and with whom. The rule looks at shapes, never at a clock."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from fedpersonal.core.learner import Learner, gradient
from fedpersonal.core.stacks import StackedLearner, stack_weights

_DENSE = nn.Linear, nn.Embedding, nn.LayerNorm, nn.Flatten, nn.Identity
_ACTIVATIONS = nn.ReLU, nn.LeakyReLU, nn.GELU, nn.SiLU, nn.ELU, nn.Tanh, nn.Sigmoid
# A CPU is kept busy by one user's convolutions, and gains nothing from a stack of them.
_CONVOLUTIONAL = nn.Conv1d, nn.Conv2d, nn.MaxPool1d, nn.MaxPool2d, nn.AvgPool2d, nn.GroupNorm

# Of a whole stack. On a CPU, a stack that outgrows the cache is slower than its users in turn.
MAX_WEIGHTS = {"cpu": 2**19, "cuda": 2**25}
MAX_ROWS = 2**14
MIN_USERS = 3
# The largest user of a stack has at most this many times the rows of the smallest.
SIZE_RATIO = 2


@dataclass(frozen=True)
class Stacking:
    """`learner` is None where users go one by one. `rule` says which, and why."""

    learner: StackedLearner | None
    most_users: int
    rule: str

    @classmethod
    def one_by_one(cls, reason: str) -> "Stacking":
        return cls(None, 1, f"one by one: {reason}")

    @classmethod
    def choose(cls, learner: Learner, inputs: Tensor, device_type: str) -> "Stacking":
        """`inputs` are any rows that the network can read."""
        module = learner.module
        allowed = (*_DENSE, *_ACTIVATIONS, *(_CONVOLUTIONAL if device_type == "cuda" else ()))
        for layer in module.modules():
            is_leaf = next(layer.children(), None) is None
            stock = type(layer).__module__.startswith("torch.nn.") or list(layer.parameters())
            if is_leaf and stock and not isinstance(layer, allowed):
                return cls.one_by_one(f"the network has a {type(layer).__name__.lstrip('_')}")
        if list(module.buffers()):
            return cls.one_by_one("the network has buffers")
        weights = sum(tensor.numel() for tensor in module.parameters())
        most_users = MAX_WEIGHTS[device_type] // max(weights, 1)
        if most_users < MIN_USERS:
            return cls.one_by_one(f"the network has {weights:,} weights")
        stacked = StackedLearner(module, learner.task)
        if not _can_run(stacked, inputs):
            return cls.one_by_one("torch.vmap cannot run the network")
        rule = f"stacked: {MIN_USERS} to {most_users} users, of sizes within {SIZE_RATIO} times"
        return cls(stacked, most_users, rule)

    def groups(self, sizes: Sequence[int]) -> list[list[int]]:
        """Positions in `sizes` that go together."""
        if self.learner is None:
            return [[position] for position in range(len(sizes))]
        groups: list[list[int]] = []
        for position in sorted(range(len(sizes)), key=sizes.__getitem__):
            size, last = sizes[position], groups[-1] if groups else []
            room = len(last) < self.most_users and (len(last) + 1) * size <= MAX_ROWS
            if last and room and 0 < size <= SIZE_RATIO * sizes[last[0]]:
                last.append(position)
            else:
                groups.append([position])
        few = [[position] for group in groups if len(group) < MIN_USERS for position in group]
        return few + [group for group in groups if len(group) >= MIN_USERS]


def _can_run(learner: StackedLearner, inputs: Tensor) -> bool:
    """A module's own code may draw random numbers or branch on values, which vmap refuses."""
    weights = learner.working_copy(stack_weights(learner.module.state_dict(), 2))
    try:
        gradient(learner(weights, torch.stack([inputs, inputs])), weights, learner.trainable)
    except (RuntimeError, NotImplementedError):
        return False
    return True
