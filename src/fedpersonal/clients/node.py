"""A node: one resident network, and the users that it serves."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch

from fedpersonal.datasets.users import User
from fedpersonal.learning.learner import Learner
from fedpersonal.schema import Schema, UserInfo


@dataclass(frozen=True)
class Node:
    partition: int
    partitions: int
    users: list[UserInfo]
    load_user: Callable[[str], User]
    learner: Learner
    schema: Schema
    data_hash: str = ""
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
