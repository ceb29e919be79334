"""When users are stacked, and with whom. The rule looks at shapes, never at a clock."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import nn

from fedpersonal.core.learner import Learner
from fedpersonal.core.sequential import ACTIVATIONS
from fedpersonal.core.stacks import StackedLearner, stack_weights
from fedpersonal.core.tensors import gradient

_DENSE = nn.Linear, nn.Embedding, nn.LayerNorm, nn.Flatten, nn.Identity
# A CPU is kept busy by one user's convolutions, and gains nothing from a stack of them.
_CONVOLUTIONAL = nn.Conv1d, nn.Conv2d, nn.MaxPool1d, nn.MaxPool2d, nn.AvgPool2d, nn.GroupNorm

# Of a whole stack. On a CPU, a stack that outgrows the cache is slower than its users in turn.
MAX_WEIGHTS = {"cpu": 2**19, "cuda": 2**25}
MAX_ROWS = 2**14
MIN_USERS = 3
# The largest user of a stack has at most this many times the rows of the smallest.
SIZE_RATIO = 2
# The methods whose stacks have been run on a GPU. Others stack there only if they are told to.
TRIED_ON_A_GPU = "fedavg-ft", "fedmaml", "fedper-meta", "afml"
UNTRIED = "this method's stacks are untried on a GPU, and `runtime.stack_users` is not `always`"


@dataclass(frozen=True)
class Stacking:
    """`max_users` is 1 where users go one by one. `rule` says which they do, and why.

    `methods` names those that may stack, where not all may.
    """

    max_users: int
    rule: str
    methods: tuple[str, ...] = ()

    @classmethod
    def one_by_one(cls, reason: str) -> "Stacking":
        return cls(1, f"one by one: {reason}")

    @classmethod
    def choose(cls, learner: Learner, device_type: str, always: bool = False) -> "Stacking":
        network = learner.network
        allowed: tuple[type, ...] = (*_DENSE, *ACTIVATIONS)
        if device_type == "cuda":
            allowed += _CONVOLUTIONAL
        if direct := network.direct("whole", stacked=True):  # vmap has no draws for each user
            allowed += (nn.Dropout,)
        for layer in network.layers:
            is_leaf = next(layer.children(), None) is None
            stock = type(layer).__module__.startswith("torch.nn.") or list(layer.parameters())
            if is_leaf and stock and not isinstance(layer, allowed):
                return cls.one_by_one(f"the network has a {type(layer).__name__.lstrip('_')}")
        if list(network.module.buffers()):
            return cls.one_by_one("the network has buffers")
        weights = sum(tensor.numel() for tensor in network.weights().values())
        max_users = MAX_WEIGHTS[device_type] // max(weights, 1)
        if max_users < MIN_USERS:
            return cls.one_by_one(f"the network has {weights:,} weights")
        if not direct and not _can_run(StackedLearner(network, learner.task)):
            return cls.one_by_one("torch.vmap cannot run the network")
        sizes = f"if their sizes are within {SIZE_RATIO} times"
        rule = f"stacked: {MIN_USERS} to {max_users} users may join, {sizes}"
        return cls(max_users, rule, TRIED_ON_A_GPU if device_type == "cuda" and not always else ())

    def of_method(self, name: str) -> "Stacking":
        if self.methods and name not in self.methods:
            return self.one_by_one(UNTRIED)
        return self

    def groups(self, sizes: Sequence[int]) -> list[list[int]]:
        """Positions in `sizes` that go together."""
        if self.max_users == 1:
            return [[position] for position in range(len(sizes))]
        groups: list[list[int]] = []
        for position in sorted(range(len(sizes)), key=sizes.__getitem__):
            size, last = sizes[position], groups[-1] if groups else []
            room = len(last) < self.max_users and (len(last) + 1) * size <= MAX_ROWS
            if last and room and 0 < size <= SIZE_RATIO * sizes[last[0]]:
                last.append(position)
            else:
                groups.append([position])
        few = [[position] for group in groups if len(group) < MIN_USERS for position in group]
        return few + [group for group in groups if len(group) >= MIN_USERS]


def _can_run(learner: StackedLearner) -> bool:
    """A module's own code may draw random numbers or branch on values, which vmap refuses."""
    weights = learner.working_copy(stack_weights(learner.network.weights(), 2))
    inputs = torch.stack([learner.network.example] * 2)
    try:
        gradient(learner(weights, inputs), weights, learner.trainable)
    except (RuntimeError, NotImplementedError):
        return False
    return True
