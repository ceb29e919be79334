"""Registering nodes as they come, noticing when they leave, and waiting for them to return."""

import time
from collections import Counter
from collections.abc import Iterable, Sequence
from logging import getLogger

from flwr.app import ConfigRecord, Message, RecordDict
from flwr.serverapp import Grid

from fedpersonal import protocol
from fedpersonal.errors import ABSENCES, BadInputError, BadMessageError, RunFailedError
from fedpersonal.protocol import RefusedError, Registration
from fedpersonal.strategies.directory import UserDirectory
from fedpersonal.strategies.dispatch import Answers
from fedpersonal.strategies.schedule import Schedule

logger = getLogger("fedpersonal")

POLL_SECONDS = 0.2
MAX_ATTEMPTS = 5
# A newcomer holds up a round while it registers.
NEWCOMER_SECONDS = 120

_HINTS = {
    "function registered": "; call fedpersonal.clients.serve on its ClientApp. Without it, "
    "only the rounds of FedAvgFT(ordinary_clients=True) work",
    "ArrayRecord": "; give privacy mods to `serve` as `privacy_mods`, not to the whole ClientApp",
}


class Nodes:
    """`directory` is replaced whenever a node joins."""

    def __init__(self, grid: Grid, config: ConfigRecord, schedule: Schedule) -> None:
        self.grid, self._schedule = grid, schedule
        self.config = self.marked(config)
        self._failures = Counter[int]()
        self._pending: dict[int, Registration] = {}
        self._left_at: dict[int, float] = {}
        self.directory = self._first_directory()

    def marked(self, config: ConfigRecord) -> ConfigRecord:
        """A node may load its data for any message, and must know before to withhold errors."""
        private = {protocol.HAS_EPSILON: True} if self._schedule.privacy.epsilon else {}
        return ConfigRecord({**config, **private})

    def send(self, messages: list[Message], timeout: float) -> Iterable[Message]:
        return self.grid.send_and_receive(messages, timeout=timeout) if messages else []

    def _first_directory(self) -> UserDirectory:
        """Flower starts the server before its nodes, so ask until enough have answered."""
        registrations: dict[int, Registration] = {}
        wait, problem = self._schedule.wait, ""
        deadline = time.monotonic() + wait
        while True:
            online = set(self.grid.get_node_ids())
            registrations = {
                node: registration for node, registration in registrations.items() if node in online
            }
            unknown = [n for n in online - set(registrations) if self._failures[n] < MAX_ATTEMPTS]
            for node, answer in self._register(unknown, deadline - time.monotonic()).items():
                if isinstance(answer, RefusedError):
                    raise BadInputError(str(answer))
                if isinstance(answer, Registration):
                    registrations[node] = answer
                elif str(answer) not in ABSENCES:
                    problem = f"{answer} (node {node})" + next(
                        (v for k, v in _HINTS.items() if k in str(answer)), ""
                    )
            declared = max((g.partitions or 1 for g in registrations.values()), default=1)
            expected = self._schedule.min_nodes or declared
            if len(registrations) >= expected:
                return UserDirectory(registrations)
            hopeless = all(
                self._failures[node] >= MAX_ATTEMPTS for node in online - set(registrations)
            )
            if problem and hopeless and len(online) >= expected:
                raise RunFailedError(f"a node failed to start: {problem}")
            if time.monotonic() >= deadline:
                raise RunFailedError(
                    f"only {len(registrations)} of {expected} nodes answered within {wait:g} s"
                    + (f"; one failed: {problem}" if problem else "")
                )
            time.sleep(POLL_SECONDS)

    def _register(
        self, nodes: list[int], timeout: float
    ) -> dict[int, Registration | BadMessageError]:
        content = RecordDict({protocol.CONFIG: ConfigRecord({**self.config})})
        sent = {node: Message(content, node, protocol.REGISTER) for node in sorted(nodes)}
        answers = Answers(sent, self.send(list(sent.values()), timeout))
        found: dict[int, Registration | BadMessageError] = {}
        for node in answers:
            try:
                found[node] = protocol.read_body(answers.content(node), Registration)
            except BadMessageError as error:
                self._failures[node] += 1
                found[node] = error
        return found

    def refresh(self) -> UserDirectory:
        online, now = set(self.grid.get_node_ids()), time.monotonic()
        away = set(self.directory.nodes) - online
        for node in sorted(away - set(self._left_at)):
            logger.warning("Node %s has left", node)
        for node in sorted(set(self._left_at) & online):
            logger.warning("Node %s is back", node)
        self._left_at = {node: self._left_at.get(node, now) for node in away}
        self.directory.away = away
        for node in set(self._failures) - online:  # mended and restarted, it gets another chance
            del self._failures[node]
        if newcomers := online - set(self.directory.nodes):
            self._admit(newcomers)
        self._left_at = {node: self._left_at[node] for node in self.directory.away}
        wait = self._schedule.wait
        self.directory.gone = {node for node, then in self._left_at.items() if now - then >= wait}
        return self.directory

    def _admit(self, nodes: set[int]) -> None:
        """A newcomer that does not fit is left out. It never ends the run."""
        unknown = [
            node for node in nodes - set(self._pending) if self._failures[node] < MAX_ATTEMPTS
        ]
        for node, answer in self._register(unknown, NEWCOMER_SECONDS).items():
            if isinstance(answer, Registration):
                self._pending[node] = answer
            else:
                logger.warning("Node %s cannot join: %s", node, answer)
        # Tried again each time: a restarted node's old id takes a minute to go offline.
        for node in sorted(nodes & set(self._pending)):
            try:
                directory = self.directory.joined_by(node, self._pending[node])
            except BadInputError as error:
                if node in unknown:
                    logger.warning("Node %s cannot join: %s", node, error)
                continue
            directory.away = self.directory.away & set(directory.nodes)
            self.directory = directory
            del self._pending[node]
            logger.warning("Node %s has joined", node)

    def await_users(self, users: Sequence[str], share: float = 1.0) -> UserDirectory:
        """Until this share of the users is connected, or no absent node is waited for any more."""
        while True:
            directory = self.refresh()
            absent = [host for host in map(directory.host, users) if host in directory.away]
            enough = len(users) - len(absent) >= max(share * len(users), 1)
            if enough or directory.gone.issuperset(absent):
                return directory
            time.sleep(POLL_SECONDS)
