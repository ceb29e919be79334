"""A node: one resident network, and the users that it serves."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from flwr.app import RecordDict

from fedpersonal.clients.consent import Consent
from fedpersonal.core.network import Network
from fedpersonal.core.stacking import Stacking
from fedpersonal.datasets.users import User
from fedpersonal.schema import NOBODY, NumberedUsers, Schema, UserInfo


@dataclass(frozen=True)
class Node:
    """A node that `serves_anyone` can load other nodes' users, and so share their work.

    `network_arguments` say how to build the network again, where we can. A node with a `folder`
    keeps its users' state and models there, and any other in Flower's `state`, or in its `scratch`
    folder, which lasts as long as the command. `numbered` are the whole federation's lazy users.
    """

    partition: int | None
    partitions: int | None
    users: Callable[[], Sequence[UserInfo]]
    load_user: Callable[[str], User]
    network: Network
    stacking: Stacking
    schema: Schema
    data_hash: str = ""
    network_arguments: dict[str, Any] | None = None
    serves_anyone: bool = False
    numbered: NumberedUsers = NOBODY
    # Told which users are about to be loaded.
    prefetch: Callable[[Sequence[str]], None] = lambda users: None
    failure_rate: float = 0.0
    has_privacy_mods: bool = False
    simulated: bool = False
    consent: Consent = field(default_factory=Consent)
    folder: Path | None = None
    scratch: Path | None = None
    state: RecordDict = field(default_factory=RecordDict)

    @property
    def device(self) -> torch.device:
        return self.network.example.device
