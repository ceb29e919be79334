"""A node: one resident network, and the users that it serves."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch
from flwr.app import RecordDict

from fedpersonal.clients.consent import Consent
from fedpersonal.datasets.users import User
from fedpersonal.learning.learner import Learner
from fedpersonal.learning.stacking_rule import Stacking
from fedpersonal.schema import Schema, UserInfo


@dataclass(frozen=True)
class Node:
    """A node that `serves_anyone` can load other nodes' users, and so share their work."""

    partition: int
    partitions: int
    users: Callable[[], Sequence[UserInfo]]
    load_user: Callable[[str], User]
    learner: Learner
    stacking: Stacking
    schema: Schema
    data_hash: str = ""
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    serves_anyone: bool = False
    consent: Consent = field(default_factory=Consent)
    state: RecordDict = field(default_factory=RecordDict)
