"""Which node hosts which user, as the nodes themselves tell it."""

import math
from collections import defaultdict
from collections.abc import Sequence

from fedpersonal.core.seeding import sample_cohort
from fedpersonal.errors import BadInputError
from fedpersonal.protocol import Registration
from fedpersonal.schema import NOBODY, Role, UserInfo


def in_batches(users: Sequence[str], size: int) -> list[list[str]]:
    return [list(users[at : at + size]) for at in range(0, len(users), size)]


def _place(registration: Registration) -> tuple[float, list[str]]:
    """Who a node is, whatever id Flower gave it this time. It is also the order of summing."""
    if registration.partition is None:
        return math.inf, sorted(user.id for user in registration.users)
    return registration.partition, []


class UserDirectory:
    """`away` are the nodes that are not connected now, and `gone` those no longer waited for."""

    def __init__(self, registrations: dict[int, Registration]) -> None:
        self.registrations = dict(sorted(registrations.items(), key=lambda item: _place(item[1])))
        self.nodes, everyone = list(self.registrations), list(self.registrations.values())
        first = everyone[0]
        self.schema, self.data_hash = first.data_schema, first.data_hash
        self.network, self.stacking = first.network, first.stacking
        self.stacking_methods = first.stacking_methods
        self.frozen_hashes = {
            name: {registration.frozen_hashes.get(name) for registration in everyone}
            for name in first.frozen_hashes
        }
        self.keeps_models = any(registration.keeps_models for registration in everyone)
        self.has_privacy_mods = any(registration.has_privacy_mods for registration in everyone)
        self.simulated = all(registration.simulated for registration in everyone)
        self.interchangeable = all(registration.serves_anyone for registration in everyone)
        self.away, self.gone = set[int](), set[int]()
        self._numbered = first.numbered or NOBODY
        self._hosts: dict[str, int] = {}
        self._infos: dict[str, UserInfo] = {}
        _check_agreement(everyone)
        listed: dict[Role, list[str]] = {role: [] for role in Role}
        for node, registration in self.registrations.items():
            for user in registration.users:
                if user.id in self._hosts or user.id in self._numbered:
                    raise BadInputError(f"two users are called {user.id!r}")
                self._hosts[user.id], self._infos[user.id] = node, user
                listed[user.role].append(user.id)
        self.users: dict[Role, Sequence[str]] = {role: sorted(listed[role]) for role in Role}
        checked = [user for user in self.users[Role.TRAINING] if self._infos[user].validation_rows]
        if self._numbered:
            self.users[Role.TRAINING] = self._numbered
        # Without validation users, the training users' own validation rows serve.
        self.validated_users = self.users[Role.VALIDATION] or (
            self._numbered if self._numbered.validation_rows else checked
        )

    def joined_by(self, node: int, registration: Registration) -> "UserDirectory":
        """A node that returns under a new id takes its old place."""
        old = {
            other
            for other in self.away
            if _place(self.registrations[other]) == _place(registration)
        }
        staying = {other: g for other, g in self.registrations.items() if other not in old}
        _check_agreement([self.registrations[self.nodes[0]], registration], distinct=False)
        return UserDirectory(staying | {node: registration})

    def host(self, user: str) -> int:
        number = None if user in self._hosts else self._numbered.number(user)
        return self._hosts[user] if number is None else self.nodes[number % len(self.nodes)]

    def info(self, user: str) -> UserInfo:
        return self._infos.get(user) or self._numbered.info(user)

    def cohort(self, size: int, seed: int, server_round: int) -> list[str]:
        """A round's training users: the same for every method, layout and order of joining."""
        users = self.users[Role.TRAINING]
        if self.gone and not self.interchangeable:
            users = [user for user in users if self.host(user) not in self.gone] or users
        return sample_cohort(users, size, seed, server_round)

    def by_node(self, users: Sequence[str], at_home: bool = False) -> dict[int, list[int]]:
        """Positions in `users`, in the order of summing. Users with state stay `at_home`."""
        present = [node for node in self.nodes if node not in self.away]
        movable = self.interchangeable and present and not at_home
        hosts = self._balanced(users, present) if movable else {u: self.host(u) for u in users}
        shares = defaultdict(list)
        for position, user in enumerate(users):
            shares[hosts[user]].append(position)
        return {node: shares[node] for node in self.nodes if node in shares}

    def interleaved(self, users: Sequence[str]) -> list[str]:
        """Each node's first user, then each one's second, so that any stretch keeps all busy."""
        turns = {
            user.id: (turn, place)
            for place, node in enumerate(self.nodes)
            for role in Role
            for turn, user in enumerate(u for u in self.registrations[node].users if u.role is role)
        }
        # Lazy users take turns by their numbers.
        return sorted(users, key=lambda user: turns.get(user, (0, 0)))

    def _balanced(self, users: Sequence[str], nodes: list[int]) -> dict[str, int]:
        """Largest first, each to a node with the least work: its own, if that is one."""
        loads, hosts = dict.fromkeys(nodes, 0), {}
        rows = {user: self.info(user).train_rows for user in users}
        for user in sorted(users, key=lambda user: -rows[user]):
            node = self.host(user)
            if loads.get(node, 1):
                node = min([node, *nodes] if node in loads else nodes, key=loads.__getitem__)
            hosts[user], loads[node] = node, loads[node] + max(rows[user], 1)
        return hosts


def _check_agreement(registrations: list[Registration], distinct: bool = True) -> None:
    first, numbers = (
        registrations[0],
        [g.partition for g in registrations if g.partition is not None],
    )
    repeated = distinct and len(set(numbers)) < len(numbers)
    if repeated or any(
        registration.partitions != first.partitions for registration in registrations
    ):
        raise BadInputError(
            "the nodes must agree on `num-partitions`, and have each `partition-id` once"
        )
    for registration in registrations:
        pair = "two nodes"
        if registration.partition is not None:
            pair = f"partitions {first.partition} and {registration.partition}"
        if (registration.data_hash, registration.numbered) != (first.data_hash, first.numbered):
            raise BadInputError(f"{pair} have different copies of the data")
        if not registration.data_schema.agrees_with(first.data_schema):
            raise BadInputError(
                f"{pair} differ in their rows: {first.data_schema} and {registration.data_schema}"
            )
        if sorted(registration.network.trainable) != sorted(first.network.trainable):
            raise BadInputError(f"{pair} have different networks")
