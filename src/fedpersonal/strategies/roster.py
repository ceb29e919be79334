"""Which node hosts which user, as the nodes themselves tell it."""

import math
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from fedpersonal.config.methods import MethodSettings
from fedpersonal.core.seeding import derive_seed
from fedpersonal.errors import BadInputError
from fedpersonal.protocol import Greeting
from fedpersonal.schema import Role, UserInfo


def sample_cohort(users: Sequence[str], size: int, seed: int, server_round: int) -> list[str]:
    random = np.random.default_rng(derive_seed(seed, "cohort", server_round))
    chosen = random.choice(len(users), min(size, len(users)), replace=False)
    return [users[position] for position in sorted(chosen.tolist())]


def in_batches(users: Sequence[str], size: int) -> list[list[str]]:
    return [list(users[at : at + size]) for at in range(0, len(users), size)]


def _place(greeting: Greeting) -> tuple[float, list[str]]:
    """Who a node is, whatever id Flower gave it this time. It is also the order of summing."""
    if greeting.partition is None:
        return math.inf, sorted(user.id for user in greeting.users)
    return greeting.partition, []


class Roster:
    """`away` are the nodes that are not connected now, and `gone` those no longer waited for."""

    def __init__(self, greetings: dict[int, Greeting]) -> None:
        self.greetings = dict(sorted(greetings.items(), key=lambda item: _place(item[1])))
        self.nodes, everyone = list(self.greetings), list(self.greetings.values())
        first = everyone[0]
        self.schema, self.data_hash = first.data_schema, first.data_hash
        self.trainable, self.stacking = sorted(first.trainable), first.stacking
        self.latent_width = next((g.latent_width for g in everyone if g.latent_width), None)
        self.sharing_nodes = {node for node, g in self.greetings.items() if g.shares_samples}
        self.keeps_models = any(greeting.keeps_models for greeting in everyone)
        self.has_privacy_mods = any(greeting.has_privacy_mods for greeting in everyone)
        self.interchangeable = all(greeting.serves_anyone for greeting in everyone)
        self.away, self.gone = set[int](), set[int]()
        self.users: dict[Role, list[str]] = {role: [] for role in Role}
        self._hosts: dict[str, int] = {}
        self._about: dict[str, UserInfo] = {}
        _check_agreement(everyone)
        for node, greeting in self.greetings.items():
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

    def joined_by(self, node: int, greeting: Greeting) -> "Roster":
        """A node that returns under a new id takes its old place."""
        old = {other for other in self.away if _place(self.greetings[other]) == _place(greeting)}
        staying = {other: g for other, g in self.greetings.items() if other not in old}
        _check_agreement([self.greetings[self.nodes[0]], greeting], distinct=False)
        return Roster(staying | {node: greeting})

    def check_network(self, method: MethodSettings) -> None:
        if method.needs_parts and self.latent_width is None:
            raise BadInputError(
                f"`{method.label}` needs a network with `encoder` and `classifier` submodules, "
                "whose forward is exactly classifier(encoder(x))"
            )

    def host(self, user: str) -> int:
        return self._hosts[user]

    def about(self, user: str) -> UserInfo:
        return self._about[user]

    def cohort(self, size: int, seed: int, server_round: int) -> list[str]:
        """A round's training users: the same for every method, layout and order of joining."""
        users = self.users[Role.TRAINING]
        if self.gone and not self.interchangeable:
            users = [user for user in users if self._hosts[user] not in self.gone] or users
        return sample_cohort(users, size, seed, server_round)

    def by_node(self, users: Sequence[str], at_home: bool = False) -> dict[int, list[str]]:
        """In partition order, which is the order of summing. Users with state stay `at_home`."""
        present = [node for node in self.nodes if node not in self.away]
        movable = self.interchangeable and present and not at_home
        hosts = self._balanced(users, present) if movable else self._hosts
        shares = defaultdict(list)
        for user in users:
            shares[hosts[user]].append(user)
        return {node: shares[node] for node in self.nodes if node in shares}

    def _balanced(self, users: Sequence[str], nodes: list[int]) -> dict[str, int]:
        """Largest first, each to a node with the least work: its own, if that is one."""
        loads, hosts = dict.fromkeys(nodes, 0), {}
        for user in sorted(users, key=lambda user: -self._about[user].train_rows):
            node = self._hosts[user]
            if loads.get(node, 1):
                node = min([node, *nodes] if node in loads else nodes, key=loads.__getitem__)
            hosts[user], loads[node] = node, loads[node] + max(self._about[user].train_rows, 1)
        return hosts


def _check_agreement(greetings: list[Greeting], distinct: bool = True) -> None:
    first, numbers = greetings[0], [g.partition for g in greetings if g.partition is not None]
    repeated = distinct and len(set(numbers)) < len(numbers)
    if repeated or any(greeting.partitions != first.partitions for greeting in greetings):
        raise BadInputError(
            "the nodes must agree on `num-partitions`, and have each `partition-id` once"
        )
    for greeting in greetings:
        pair = "two nodes"
        if greeting.partition is not None:
            pair = f"partitions {first.partition} and {greeting.partition}"
        if greeting.data_hash != first.data_hash:
            raise BadInputError(f"{pair} have different copies of the data")
        if greeting.data_schema != first.data_schema:
            raise BadInputError(
                f"{pair} differ in their rows: {first.data_schema} and {greeting.data_schema}"
            )
        if sorted(greeting.trainable) != sorted(first.trainable):
            raise BadInputError(f"{pair} have different networks")
