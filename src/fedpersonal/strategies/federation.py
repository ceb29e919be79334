"""All that the server asks of its nodes, in as few messages as the size limit allows."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import zip_longest
from logging import getLogger
from pathlib import Path
from typing import Any

from flwr.app import ConfigRecord, Message
from flwr.serverapp import Grid

from fedpersonal import protocol
from fedpersonal.core.tensors import Tensors, packed_bytes, summed
from fedpersonal.errors import ABSENCES, BadInputError, RunFailedError, all_failed
from fedpersonal.frozen import Frozen
from fedpersonal.methods.base import Method
from fedpersonal.methods.exchange import COHORT, Call, Result, UserRecord
from fedpersonal.metrics import metrics_for
from fedpersonal.privacy.aggregators import Gaussian
from fedpersonal.privacy.budget import Budget
from fedpersonal.privacy.settings import refusal
from fedpersonal.schema import Role, Schema, UserInfo
from fedpersonal.secure_sums.summands import check_request, is_summed
from fedpersonal.strategies.directory import UserDirectory
from fedpersonal.strategies.dispatch import Dispatch
from fedpersonal.strategies.private_sums import NoisySums
from fedpersonal.strategies.registration import Nodes
from fedpersonal.strategies.samples import relay
from fedpersonal.strategies.schedule import Schedule
from fedpersonal.strategies.secure_sums import SecureDispatch, on_enough_nodes

logger = getLogger("fedpersonal")

# Allowances for what is not a tensor: a message's settings, and a call with its result.
MESSAGE_BYTES, CALL_BYTES = 2000, 500
# The tasks that run no network, and so need none of its frozen tensors.
_WITHOUT_NETWORK = protocol.FETCH, protocol.DELIVER, protocol.FORGET, protocol.BACKUP, protocol.HELD


@dataclass
class Progress:
    """What an exchange has moved so far. Checkpoints hold it under these names."""

    sent_bytes: int = 0
    received_bytes: int = 0
    accounts: dict[str, UserRecord] = field(default_factory=dict)
    samples: int = 0
    sums: int = 0


def _at_home(method: Method) -> bool:
    return method.keeps_state or not method.by_epochs


class GridFederation:
    """The Federation of a Flower Grid. `ledger[giver, receiver]` counts the samples that moved.

    `options` go into every request. `stacked` and `stack_error` tell what became of stacks.
    """

    def __init__(
        self, grid: Grid, config: ConfigRecord, method: Method, schedule: Schedule
    ) -> None:
        self.nodes, self.method, self._schedule = Nodes(grid, config, schedule), method, schedule
        self.metrics = metrics_for(self.schema.task, schedule.metrics)
        self.frozen, self.timeout = Frozen(), 3600.0
        self.options: dict[str, Any] = {}
        self.progress, self.ledger = Progress(), Counter[tuple[str, str]]()
        # Told of each lot of samples as soon as it has left its owners.
        self.on_fetch: Callable[[Counter[tuple[str, str]]], None] = lambda moved: None
        self.stacked, self.stack_error = False, ""
        self._left_out = set[str]()
        self._budget: Budget | None = None
        # Where noisy sums are kept for a run that resumes.
        self.sums_folder: Path | None = None

    @property
    def budget(self) -> Budget | None:
        return self._budget and replace(self._budget, simulated=self.directory.simulated)

    @budget.setter
    def budget(self, budget: Budget | None) -> None:
        self._budget = budget

    @property
    def directory(self) -> UserDirectory:
        return self.nodes.directory

    @property
    def schema(self) -> Schema:
        return self.directory.schema

    @property
    def seed(self) -> int:
        return self._schedule.seed

    @property
    def training_users(self) -> Sequence[str]:
        return self.directory.users[Role.TRAINING]

    @property
    def users(self) -> list[str]:
        return [user for role in Role for user in self.directory.users[role]]

    @property
    def refits(self) -> bool:
        return self._schedule.refit

    def info(self, user: str) -> UserInfo:
        return self.directory.info(user)

    def consents(self, user: str) -> bool:
        return self.directory.registrations[self.directory.host(user)].shares_samples

    def record(self, user: str) -> UserRecord:
        return self.progress.accounts.setdefault(user, UserRecord())

    def aggregate(
        self,
        task: str,
        shared: Tensors | None = None,
        refit: bool = False,
        users: Sequence[str] | None = None,
    ) -> Tensors:
        """A user who fails is left out. Without a node the sums would change their meaning."""
        if self._budget:
            raise refusal(f"the sum `{task}` has no bound, and would get no noise")
        users = self._widened(users or self.training_users, self.method)
        return self._sum(task, shared, users, refit=refit)

    def private_sums(self, task: str, share: float = 1.0, steps: int = 1) -> NoisySums:
        if not (budget := self.budget):
            raise BadInputError("it needs `privacy.epsilon`")

        def ask(shared: Tensors, gaussian: Gaussian) -> Tensors:
            return self._sum(task, shared, self.training_users, aggregator=gaussian)

        nodes = len(set(map(self.directory.host, self.training_users)))
        return NoisySums(budget, task, share, steps, self.seed, nodes, ask, self.sums_folder)

    def _sum(
        self, task: str, shared: Tensors | None, users: Sequence[str], **options: Any
    ) -> Tensors:
        label = self.method.label
        self.progress.sums += 1
        results = self.call(
            COHORT + task, list(map(Call, users)), shared, step=self.progress.sums, **options
        )
        failed = {user: own.error for user, own in zip(users, results, strict=True) if own.error}
        if len(failed) == len(users):
            raise all_failed(label, failed)
        for user, reason in failed.items():
            if reason in ABSENCES:
                raise RunFailedError(f"{label}: it needs every user, and {user}: {reason}")
            if user not in self._left_out:
                logger.warning("%s: left out %s: %s", label, user, reason)
        self._left_out.update(failed)
        return summed(result.tensors for result in results if result.tensors)

    def relay(self, wanted: Mapping[str, Mapping[str, Sequence[int]]]) -> None:
        def on_fetch(moved: Counter[tuple[str, str]]) -> None:
            self.ledger += moved
            self.progress.samples += moved.total()
            self.on_fetch(moved)

        relay(self, wanted, self.method.max_message_bytes - MESSAGE_BYTES - CALL_BYTES, on_fetch)

    def dispatch(
        self,
        task: str,
        users: Sequence[str],
        shared: Tensors,
        config: ConfigRecord,
        **options: Any,
    ) -> Dispatch:
        """For Flower's own loop, which sends the messages and hands the replies to `collect`."""
        request, config = self._request(task, options), self.nodes.marked(config)
        users = self._widened(users, request.method) if task == protocol.TRAIN else users
        calls = list(map(Call, users))
        shares = {n: [calls[at] for at in own] for n, own in self._shares(request, calls).items()}
        sent = self._sent(request, shared)
        if is_summed(request) and (calls or task == protocol.TRAIN):
            return SecureDispatch(request, shares, sent, config, self.nodes, self.timeout)
        return Dispatch(request, shares, sent, config, self.directory)

    def collect(self, dispatch: Dispatch, replies: Iterable[Message]) -> dict[str, Result]:
        results = dispatch.collect(replies)
        self.stacked |= any(result.stacked for result in results.values())
        if dispatch.stack_error and not self.stack_error:
            self.stack_error = dispatch.stack_error
            logger.warning(
                "%s: a stack of users failed, so they went one by one: %s",
                self.method.label,
                self.stack_error,
            )
        return results

    def call(
        self, task: str, calls: Sequence[Call], shared: Tensors | None = None, **options: Any
    ) -> list[Result]:
        """Outside the rounds nobody can stand in, so an absent node is awaited and asked again."""
        records, users = self.progress.accounts, {call.user for call in calls}
        waiting = [] if task in _WITHOUT_NETWORK else users & records.keys()
        parts = {user: records[user].parts for user in sorted(waiting) if records[user].parts}
        request = self._request(task, options | {"parts": parts})
        sent = self._sent(request, shared or {})
        self._check_room(request, packed_bytes(sent))
        results = self._attempt(request, calls, sent) if calls else {}
        if again := [at for at, result in results.items() if result.error in ABSENCES]:
            second = self._attempt(request, [calls[at] for at in again], sent)
            results |= {again[at]: result for at, result in second.items()}
        for user in parts:
            records[user].parts = 0
        return [results[at] for at in range(len(calls))]

    def _request(self, task: str, options: dict[str, Any]) -> protocol.Request:
        schedule = self._schedule
        usual = {
            "run": schedule.run_id,
            "method": self.method,
            "seed": schedule.seed,
            "aggregator": schedule.aggregator,
            "privacy": schedule.privacy,
            "metrics": [metric.name for metric in self.metrics],
            "refit": schedule.refit and task != protocol.TRAIN and not options.get("validating"),
        }
        keys = usual | self.options | options
        if schedule.privacy.secure_sums and isinstance(noise := keys["aggregator"], Gaussian):
            keys["aggregator"] = noise.model_copy(update={"masked": True})
        check_request(request := protocol.Request(task=task, **keys))
        return request

    def _widened(self, users: Sequence[str], method: Method) -> Sequence[str]:
        """A secure sum needs users on several nodes, unless its noise hides them."""
        privacy, directory = self._schedule.privacy, self.directory
        if not privacy.secure_sums or privacy.epsilon:
            return users
        asked = directory.by_node(users, _at_home(method))
        return on_enough_nodes(users, asked, directory, privacy.fewest_nodes, self.seed)

    def _sent(self, request: protocol.Request, shared: Tensors) -> Tensors:
        """A frozen tensor goes along only if some node's differs from the server's."""
        needed = request.method.uses_network and request.task not in _WITHOUT_NETWORK
        if not needed or request.private:
            return shared
        return shared | self.frozen.unlike(self.directory.frozen_hashes)

    def _shares(self, request: protocol.Request, calls: Sequence[Call]) -> dict[int, list[int]]:
        return self.directory.by_node([call.user for call in calls], _at_home(request.method))

    def _attempt(
        self, request: protocol.Request, calls: Sequence[Call], shared: Tensors
    ) -> dict[int, Result]:
        """A node has one message in flight at a time, and none after one that it missed."""
        directory = self.nodes.await_users([call.user for call in calls])
        queues = [
            [(node, chunk) for chunk in self._chunks(request, calls, own, packed_bytes(shared))]
            for node, own in self._shares(request, calls).items()
        ]
        secure = is_summed(request) and request.task.startswith(COHORT)
        if secure and any(len(own) > 1 for own in queues):  # it takes one message for each node
            most = max(sum(len(chunk) for _, chunk in own) for own in queues)
            self._check_room(request, packed_bytes(shared) + (most - 1) * CALL_BYTES)
        results: dict[int, Result] = {}
        silent: dict[int, Result] = {}
        for wave in zip_longest(*queues):
            chunks = dict(filter(None, wave))
            shares = {n: [calls[at] for at in own] for n, own in chunks.items() if n not in silent}
            if secure:
                given = request, shares, shared, self.nodes.config
                dispatch: Dispatch = SecureDispatch(*given, self.nodes, self.timeout)
            else:
                dispatch = Dispatch(request, shares, shared, self.nodes.config, directory)
            self.collect(dispatch, self.nodes.send(dispatch.messages, self.timeout))
            self.progress.sent_bytes += dispatch.sent_bytes
            self.progress.received_bytes += dispatch.received_bytes
            silent |= {n: own[0] for n, own in dispatch.results.items() if own[0].error in ABSENCES}
            for node, chunk in chunks.items():
                own = dispatch.results.get(node) or [silent[node]] * len(chunk)
                results.update(zip(chunk, own, strict=True))
        return dict(sorted(results.items()))

    def _chunks(
        self, request: protocol.Request, calls: Sequence[Call], positions: list[int], shared: int
    ) -> list[list[int]]:
        """The request and its reply are counted together, so each is under the limit."""
        room = request.method.max_message_bytes - MESSAGE_BYTES - shared
        chunks: list[list[int]] = []
        left, inside = 0.0, set[int]()
        for position in positions:
            _, payload, reply_bytes, _ = calls[position]
            alone = reply_bytes + packed_bytes(payload or {})
            self._check_room(request, shared + alone)
            size = CALL_BYTES + (reply_bytes if id(payload) in inside else alone)
            if size > left:
                chunks.append([])
                left, inside, size = room, set(), CALL_BYTES + alone
            chunks[-1].append(position)
            inside.add(id(payload))
            left -= size
        return chunks

    def _check_room(self, request: protocol.Request, size: int) -> None:
        if (needed := size + MESSAGE_BYTES + CALL_BYTES) > request.method.max_message_bytes:
            raise BadInputError(
                f"methods.{self.method.label}.message_bytes: one model or selector needs "
                f"{needed}; raise it"
            )
