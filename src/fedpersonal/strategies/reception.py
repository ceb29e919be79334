"""Greeting nodes as they come, noticing when they leave, and waiting for them to return."""

import time
from collections import Counter
from collections.abc import Sequence
from logging import getLogger

from flwr.app import ConfigRecord, Message, RecordDict
from flwr.serverapp import Grid

from fedpersonal import protocol
from fedpersonal.errors import BadInputError, BadMessageError, RunFailedError
from fedpersonal.protocol import Greeting, RefusedError
from fedpersonal.strategies.replies import ABSENCES, answers
from fedpersonal.strategies.roster import Roster
from fedpersonal.strategies.schedule import Schedule

logger = getLogger("fedpersonal")

POLL_SECONDS = 0.2
GREETINGS_TRIED = 5
# A newcomer holds up a round while it is greeted.
NEWCOMER_SECONDS = 120

_HINTS = {
    "function registered": "; call fedpersonal.clients.serve on its ClientApp. Without it, "
    "only the rounds of FedAvgFT(ordinary_clients=True) work",
    "ArrayRecord": "; give privacy mods to `serve` as `privacy_mods`, not to the whole ClientApp",
}


class Reception:
    """`roster` is replaced whenever a node joins."""

    def __init__(self, grid: Grid, config: ConfigRecord, schedule: Schedule) -> None:
        self.grid, self.config, self._schedule = grid, config, schedule
        self._failures = Counter[int]()
        self._unseated: dict[int, Greeting] = {}
        self._left_at: dict[int, float] = {}
        self.roster = self._first_roster()

    def _first_roster(self) -> Roster:
        """Flower starts the server before its nodes, so ask until enough have answered."""
        greetings: dict[int, Greeting] = {}
        wait, problem = self._schedule.wait, ""
        deadline = time.monotonic() + wait
        while True:
            online = set(self.grid.get_node_ids())
            greetings = {node: greeting for node, greeting in greetings.items() if node in online}
            strangers = [n for n in online - set(greetings) if self._failures[n] < GREETINGS_TRIED]
            for node, answer in self._greet(strangers, deadline - time.monotonic()).items():
                if isinstance(answer, RefusedError):
                    raise BadInputError(str(answer))
                if isinstance(answer, Greeting):
                    greetings[node] = answer
                elif str(answer) not in ABSENCES:
                    problem = f"{answer} (node {node})" + next(
                        (v for k, v in _HINTS.items() if k in str(answer)), ""
                    )
            declared = max((g.partitions or 1 for g in greetings.values()), default=1)
            expected = self._schedule.min_nodes or declared
            if len(greetings) >= expected:
                return Roster(greetings)
            hopeless = all(
                self._failures[node] >= GREETINGS_TRIED for node in online - set(greetings)
            )
            if problem and hopeless and len(online) >= expected:
                raise RunFailedError(f"a node failed to start: {problem}")
            if time.monotonic() >= deadline:
                raise RunFailedError(
                    f"only {len(greetings)} of {expected} nodes answered within {wait:g} s"
                    + (f"; one failed: {problem}" if problem else "")
                )
            time.sleep(POLL_SECONDS)

    def _greet(self, nodes: list[int], timeout: float) -> dict[int, Greeting | BadMessageError]:
        content = RecordDict({protocol.CONFIG: self.config})
        sent = {node: Message(content, node, protocol.GREET) for node in sorted(nodes)}
        replies = self.grid.send_and_receive(list(sent.values()), timeout=timeout) if sent else []
        found: dict[int, Greeting | BadMessageError] = {}
        for node, answer in answers(sent, replies).items():
            try:
                if isinstance(answer, str):
                    raise BadMessageError(answer)
                found[node] = protocol.read_body(answer, Greeting)
            except BadMessageError as error:
                self._failures[node] += 1
                found[node] = error
        return found

    def refresh(self) -> Roster:
        online, now = set(self.grid.get_node_ids()), time.monotonic()
        away = set(self.roster.nodes) - online
        for node in sorted(away - set(self._left_at)):
            logger.warning("Node %s has left", node)
        for node in sorted(set(self._left_at) & online):
            logger.warning("Node %s is back", node)
        self._left_at = {node: self._left_at.get(node, now) for node in away}
        self.roster.away = away
        for node in set(self._failures) - online:  # mended and restarted, it gets another chance
            del self._failures[node]
        if newcomers := online - set(self.roster.nodes):
            self._admit(newcomers)
        self._left_at = {node: self._left_at[node] for node in self.roster.away}
        wait = self._schedule.wait
        self.roster.gone = {node for node, then in self._left_at.items() if now - then >= wait}
        return self.roster

    def _admit(self, nodes: set[int]) -> None:
        """A newcomer that does not fit is left out. It never ends the run."""
        strangers = [
            node for node in nodes - set(self._unseated) if self._failures[node] < GREETINGS_TRIED
        ]
        for node, answer in self._greet(strangers, NEWCOMER_SECONDS).items():
            if isinstance(answer, Greeting):
                self._unseated[node] = answer
            else:
                logger.warning("Node %s cannot join: %s", node, answer)
        # Tried again each time: a restarted node's old id takes a minute to go offline.
        for node in sorted(nodes & set(self._unseated)):
            try:
                roster = self.roster.joined_by(node, self._unseated[node])
            except BadInputError as error:
                if node in strangers:
                    logger.warning("Node %s cannot join: %s", node, error)
                continue
            roster.away = self.roster.away & set(roster.nodes)
            self.roster = roster
            del self._unseated[node]
            logger.warning("Node %s has joined", node)

    def await_users(self, users: Sequence[str], share: float = 1.0) -> Roster:
        """Until this share of the users is connected, or no absent node is waited for any more."""
        while True:
            roster = self.refresh()
            absent = [host for host in map(roster.host, users) if host in roster.away]
            enough = len(users) - len(absent) >= max(share * len(users), 1)
            if enough or roster.gone.issuperset(absent):
                return roster
            time.sleep(POLL_SECONDS)
