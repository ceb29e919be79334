"""A request whose replies the server gets only as their sum."""

import secrets
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from logging import getLogger

import torch
from flwr.app import ConfigRecord, Message, RecordDict

from fedpersonal import protocol
from fedpersonal.core.seeding import derive_seed
from fedpersonal.core.tensors import Tensors
from fedpersonal.errors import (
    ABANDONED,
    ABSENCES,
    BadInputError,
    BadMessageError,
    MethodFailedError,
    RunFailedError,
)
from fedpersonal.methods.exchange import Call, Result
from fedpersonal.privacy.settings import PrivacySettings
from fedpersonal.schema import Role
from fedpersonal.secure_sums import wire
from fedpersonal.secure_sums.messages import MAX_NODES, Answer, Step, Unmask
from fedpersonal.secure_sums.ring import Vector
from fedpersonal.secure_sums.server import Coordinator, TooFewNodesError
from fedpersonal.secure_sums.summands import summand
from fedpersonal.secure_sums.wire import Invitation, Offer, SumReply, SumRequest
from fedpersonal.strategies.directory import UserDirectory
from fedpersonal.strategies.dispatch import Answers, Dispatch
from fedpersonal.strategies.registration import Nodes

logger = getLogger("fedpersonal")

MALFORMED = "its answer in a secure sum is malformed"


def check_nodes(privacy: PrivacySettings, nodes: int) -> None:
    if privacy.secure_sums and not privacy.fewest_nodes <= nodes <= MAX_NODES:
        raise BadInputError(
            f"privacy.secure_sums: these settings need from {privacy.fewest_nodes} to {MAX_NODES} "
            f"nodes, and this run has {nodes}"
        )


def usual_nodes(privacy: PrivacySettings, workers: int) -> int:
    """Of a simulation: enough that one may drop out."""
    return min(max(workers, privacy.fewest_nodes + 1), MAX_NODES)


def on_enough_nodes(
    users: Sequence[str], asked: Iterable[int], directory: UserDirectory, fewest: int, seed: int
) -> list[str]:
    """With a training user of each further node that a sum needs beside those that are `asked`."""
    asked = set(asked)
    if len(asked) >= fewest:
        return list(users)
    others = sorted(set(directory.users[Role.TRAINING]) - set(users))
    found: dict[int, str] = {}
    for user in sorted(others, key=lambda user: derive_seed(seed, "further", users[0], user)):
        if (node := directory.host(user)) not in asked | directory.away:
            found.setdefault(node, user)
    return [*users, *list(found.values())[: fewest - len(asked)]]


class SecureDispatch(Dispatch):
    """`collect` takes the later steps itself. A round then looks as if one node had answered.

    The users of a node that does not count get an error.
    """

    def __init__(
        self,
        request: protocol.Request,
        calls: Mapping[int, Sequence[Call]],
        shared: Tensors,
        config: ConfigRecord,
        nodes: Nodes,
        timeout: float,
    ) -> None:
        directory, privacy = nodes.directory, request.privacy
        check_nodes(privacy, len(directory.nodes))
        self._nodes, self._timeout = nodes, timeout
        self._kind = summand(request, shared, directory.network.buffers)
        if self._kind.noise and request.task == protocol.TRAIN:
            # Or the size of the noise would tell how many nodes had a user in the sample.
            calls = {node: calls.get(node, []) for node in directory.nodes}
        count = max(len(calls), privacy.fewest_nodes)
        fewest = privacy.fewest_nodes
        if self._kind.noise:  # each share is sized for so many nodes
            fewest = count if self._kind.needs_every_node else privacy.threshold_for(count)
        self._invitation = Invitation(id=secrets.token_hex(16), nodes=count, fewest=fewest)
        self._offers: dict[int, Offer] = {}
        self._answered, self._unmasking = set[int](), False
        self._reasons: dict[int, str] = {}
        config = protocol.write(self._invitation, config=config).config_records[protocol.CONFIG]
        super().__init__(request, calls, shared, config, directory)

    def collect(self, replies: Iterable[Message]) -> dict[str, Result]:
        super().collect(replies)
        counted, update = self._sum() if self._offers else ([], {})
        for node in self._offers.keys() - counted:
            failed = Result(error=self._reasons.get(node, ABANDONED))
            self.results[node] = [r if r.error or r.note else failed for r in self.results[node]]
        pairs = [p for n, own in self.calls.items() for p in zip(own, self.results[n], strict=True)]
        self.updates = {}
        if counted and self.request.task == protocol.TRAIN:
            self.calls = {counted[0]: [call for call, _ in pairs]}
            self.results = {counted[0]: [result for _, result in pairs]}
            self.updates = {counted[0]: update}
        return {call.user: result for call, result in pairs}

    def _read(self, node: int, content: RecordDict) -> list[Result]:
        results = super()._read(node, content)
        if protocol.holds(content, Offer):
            self._offers[node] = protocol.read_body(content, Offer)
        elif any(result.weight or result.scores or result.tensors for result in results):
            raise BadMessageError("it takes no part in the secure sum")
        self._answered.add(node)
        return results

    def _sum(self) -> tuple[list[int], Tensors]:
        """The nodes that count, and a round's update."""
        layouts = Counter(tuple(offer.layout.items()) for offer in self._offers.values())
        layout = dict(layouts.most_common(1)[0][0])
        unlike = [node for node, offer in self._offers.items() if offer.layout != layout]
        self._reasons |= dict.fromkeys(unlike, "its tensors are not like the other nodes'")
        self._members = [node for node in self._offers if node not in unlike]
        silent = [node for node in self.calls if node not in self._answered]
        absent = [n for n in silent if any(r.error in ABSENCES for r in self.results[n])]
        threshold = self.request.privacy.threshold_for(len(self._offers) + len(silent))
        whole = len(self._members) + len(absent) if self._kind.needs_every_node else 0
        keys = [self._offers[node].keys for node in self._members]
        server = Coordinator(keys, threshold, self._ask, max(whole, self._invitation.fewest))
        ring = self._kind.ring
        try:
            vector = server.sum(ring.words, sum(wire.sizes(layout)))
        except (TooFewNodesError, BadMessageError) as error:
            self._abandon(error, hopeless=0 < whole < threshold)
            return [], {}
        finally:
            self._reasons |= {self._members[place]: MALFORMED for place in server.malformed}
        counted = [self._members[place] for place in server.survivors]
        total = wire.unflattened(ring.decode(vector), layout)
        types = {name: getattr(torch, dtype) for name, (dtype, _) in layout.items()}
        results = [result for node in counted for result in self.results[node]]
        return counted, self._kind.restore(total, types, results)

    def _abandon(self, error: Exception, hopeless: bool) -> None:
        label, task = self.request.method.label, self.request.task
        cause = f"{label}: the secure sum for `{task}` is abandoned: {error}"
        if hopeless:
            raise MethodFailedError(f"{cause}, since the others have nothing to add")
        # A late answer could still unmask it, so asking again would be a second release.
        if self._unmasking and self._kind.noise and self._kind.needs_every_node:
            raise RunFailedError(cause)
        logger.warning("%s", cause)

    def _ask(self, steps: Mapping[int, Step]) -> dict[int, tuple[Answer, Vector | None]]:
        request, sent = self.request, {}
        for place, step in steps.items():
            self._unmasking |= isinstance(step, Unmask)
            body = SumRequest(run=request.run, id=self._invitation.id, step=step)
            content, node = protocol.write(body, config=self._nodes.config), self._members[place]
            sent[node] = Message(content, node, wire.MESSAGE_TYPE, group_id=str(request.round))
            self.sent_bytes += protocol.message_bytes(content)
        answers, found = Answers(sent, self._nodes.send([*sent.values()], self._timeout)), {}
        for place in steps:
            try:
                content = answers.content(node := self._members[place])
                self.received_bytes += protocol.message_bytes(content)
                answer = protocol.read_body(content, SumReply).answer
                found[place] = answer, wire.read_vector(content)
            except BadMessageError as error:
                self._reasons[node] = str(error)
        return found
