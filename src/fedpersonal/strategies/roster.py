"""Which node hosts which user, as the nodes themselves tell it."""

import time
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from flwr.app import ConfigRecord, Message, RecordDict
from flwr.serverapp import Grid

from fedpersonal import protocol
from fedpersonal.errors import BadInputError, RunFailedError
from fedpersonal.protocol import Greeting
from fedpersonal.schema import Role, UserInfo
from fedpersonal.seeding import derive_seed

POLL_SECONDS = 0.2


def sample_cohort(users: Sequence[str], size: int, seed: int, server_round: int) -> list[str]:
    random = np.random.default_rng(derive_seed(seed, "cohort", server_round))
    chosen = random.choice(len(users), min(size, len(users)), replace=False)
    return [users[position] for position in sorted(chosen.tolist())]


class Roster:
    def __init__(self, greetings: dict[int, Greeting]) -> None:
        in_order = sorted(greetings.items(), key=lambda item: item[1].partition)
        first = in_order[0][1]
        self.nodes = [node for node, _ in in_order]
        self.schema, self.data_hash = first.data_schema, first.data_hash
        self.trainable = sorted(first.trainable)
        self.latent_width = next((g.latent_width for _, g in in_order if g.latent_width), None)
        self.users: dict[Role, list[str]] = {role: [] for role in Role}
        self.sharing_nodes = {node for node, greeting in in_order if greeting.shares_samples}
        self.stacking = first.stacking
        self._interchangeable = all(greeting.serves_anyone for _, greeting in in_order)
        self._hosts: dict[str, int] = {}
        self._about: dict[str, UserInfo] = {}
        for position, (node, greeting) in enumerate(in_order):
            if (greeting.partition, greeting.partitions) != (position, len(in_order)):
                raise BadInputError(
                    "the nodes must agree on `num-partitions`, and have each `partition-id` once"
                )
            if (greeting.data_schema, greeting.data_hash) != (self.schema, self.data_hash):
                raise BadInputError(
                    f"partitions 0 and {position} have different copies of the data"
                )
            for user in greeting.users:
                if user.id in self._hosts:
                    raise BadInputError(f"two users are called {user.id!r}")
                self._hosts[user.id], self._about[user.id] = node, user
                self.users[user.role].append(user.id)
        for users in self.users.values():
            users.sort()
        # Without validation users, the training users' own validation rows serve.
        self.validators = self.users[Role.VALIDATION] or [
            user for user in self.users[Role.TRAINING] if self._about[user].validation_rows
        ]

    def host(self, user: str) -> int:
        return self._hosts[user]

    def about(self, user: str) -> UserInfo:
        return self._about[user]

    @classmethod
    def greet(cls, grid: Grid, config: ConfigRecord, timeout: float) -> "Roster":
        """Flower starts the server before its nodes, so ask until every partition has answered."""
        greetings: dict[int, Greeting] = {}
        deadline = time.monotonic() + timeout
        while True:
            messages = [
                Message(RecordDict({protocol.CONFIG: config}), node, protocol.GREET)
                for node in grid.get_node_ids()
                if node not in greetings
            ]
            left = deadline - time.monotonic()
            for reply in grid.send_and_receive(messages, timeout=left) if messages else ():
                if reply.has_error():
                    raise RunFailedError(f"a node failed to start: {reply.error.reason}")
                greetings[reply.metadata.src_node_id] = protocol.read_body(reply.content, Greeting)
            expected = max((greeting.partitions for greeting in greetings.values()), default=1)
            if len(greetings) >= expected:
                return cls(greetings)
            if time.monotonic() >= deadline:
                raise RunFailedError(
                    f"only {len(greetings)} of {expected} nodes answered within {timeout:g} s"
                )
            time.sleep(POLL_SECONDS)

    def cohort(self, size: int, seed: int, server_round: int) -> list[str]:
        """A round's training users: the same for every method, layout and order of joining."""
        return sample_cohort(self.users[Role.TRAINING], size, seed, server_round)

    def by_node(self, users: Sequence[str]) -> dict[int, list[str]]:
        """In partition order, which is the order of summing."""
        hosts = self._balanced(users) if self._interchangeable else self._hosts
        shares = defaultdict(list)
        for user in users:
            shares[hosts[user]].append(user)
        return {node: shares[node] for node in self.nodes if node in shares}

    def _balanced(self, users: Sequence[str]) -> dict[str, int]:
        """Largest first, each to a node with the least work: its own, if that is one."""
        loads, hosts = dict.fromkeys(self.nodes, 0), {}
        for user in sorted(users, key=lambda user: -self._about[user].train_rows):
            node = self._hosts[user]
            if loads[node]:
                node = min([node, *self.nodes], key=loads.__getitem__)
            hosts[user], loads[node] = node, loads[node] + max(self._about[user].train_rows, 1)
        return hosts
