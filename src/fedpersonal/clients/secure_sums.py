"""A node's part in secure sums: it holds back what it would have sent, and then sends it masked."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import cast

import torch
from flwr.app import Array, ArrayRecord, RecordDict

from fedpersonal import protocol
from fedpersonal.clients.node import Node
from fedpersonal.core.seeding import derive_seed
from fedpersonal.errors import BadInputError, BadMessageError, describe
from fedpersonal.methods.exchange import Result
from fedpersonal.privacy.aggregators import Gaussian
from fedpersonal.privacy.noise import Noise
from fedpersonal.protocol import Refusal, Reply, Request
from fedpersonal.secure_sums import ring, wire
from fedpersonal.secure_sums.messages import Mask, Model, Unmask
from fedpersonal.secure_sums.node import Participant
from fedpersonal.secure_sums.ring import Ring, Vector
from fedpersonal.secure_sums.summands import check_request, is_summed, summand
from fedpersonal.secure_sums.wire import Invitation, Offer, SumReply, SumRequest
from fedpersonal.storage import digest, replace_file

LOST = "its node has lost its part of the secure sum"
_STATE = "fedpersonal secure sum"


def conceal(node: Node, request: Request, asked: RecordDict, answer: RecordDict) -> RecordDict:
    """What leaves the node in place of its plain `answer` to the request in `asked`."""
    check_request(request)
    if not is_summed(request):
        return answer
    reply = protocol.read_body(answer, Reply)
    kind = summand(request, protocol.read_tensors(asked), node.network.buffers)
    results = [kind.told(result) for result in reply.results]
    part, offer = kind.part(reply.results, protocol.read_tensors(answer)), None
    # Without an invitation the server wants no sum, and gets no figure.
    if part and protocol.holds(asked, Invitation):
        invitation = protocol.read_body(asked, Invitation)
        if invitation.fewest < request.privacy.fewest_nodes:
            raise BadInputError("the server asks for a sum over fewer nodes than `privacy` allows")
        try:
            vector = kind.ring.encode(wire.flattened(part), invitation.nodes)
        except OverflowError as error:
            results = [own if own.note else Result(error=describe(error)) for own in results]
        else:
            if kind.noise:
                noise = noise_share(node, request, kind.noise, invitation, kind.ring, vector)
                vector = ring.added(vector, noise)
            keys = _Vault(node, request.run).begin(invitation, vector).public_keys()
            body = Offer.model_validate({"keys": keys, "layout": wire.layout_of(part)})
            offer = protocol.write(body).config_records[protocol.CONFIG]
    return protocol.write(reply.model_copy(update={"results": results}), protocol.pack({}), offer)


def noise_share(
    node: Node, request: Request, noise: Gaussian, invitation: Invitation, ring: Ring, like: Vector
) -> Vector:
    """Enough even if only the fewest nodes are left, and the colluders take theirs out again."""
    length, honest = like.shape[1], invitation.fewest - (request.privacy.colluders or 0)
    # Each node's rounding moves each value by half a step at most, with a user and without.
    sensitivity = noise.sensitivity + invitation.nodes * ring.step * math.sqrt(length)
    deviation = noise.noise_multiplier * sensitivity / math.sqrt(honest)
    seeded = node.simulated and noise.seed is not None
    source = Noise(derive_seed(noise.seed or 0, "share", _name(node)) if seeded else None)
    drawn = source.added({"": torch.zeros(length, dtype=torch.float64)}, deviation)
    return ring.encode(drawn[""].numpy(), invitation.nodes)


def answer_step(node: Node, asked: RecordDict) -> RecordDict:
    try:
        request = protocol.read_body(asked, SumRequest)
        vault, step = _Vault(node, request.run), request.step
        kept, vector = vault.load()
        if not kept or kept.invitation.id != request.id:
            raise BadMessageError(LOST)
        if isinstance(step, Unmask) and len(set(step.survivors)) < kept.invitation.fewest:
            raise BadMessageError("fewer nodes are left in the secure sum than the server promised")
        answer = kept.participant.answer(step)
    except BadMessageError as error:
        return protocol.write(Refusal(reason=str(error)))
    vault.save(kept, b"" if isinstance(step, Unmask) else vector)
    arrays = None
    if isinstance(step, Mask):
        arrays = wire.pack(kept.participant.masked(ring.from_bytes(vector, kept.words)))
    return protocol.write(SumReply(answer=answer), arrays)


class _Kept(Model):
    invitation: Invitation
    words: int
    participant: Participant


@dataclass(frozen=True)
class _Vault:
    """The secrets and the vector of a node's latest sum: in a file that only its owner can read,
    so that a node that is restarted can go on, or else in Flower's state."""

    node: Node
    run: str

    def begin(self, invitation: Invitation, vector: Vector) -> Participant:
        """A request that comes again must not get a second vector under the same masks."""
        kept, _ = self.load()
        if not kept or kept.invitation != invitation:
            kept = _Kept(invitation=invitation, words=len(vector), participant=Participant())
            self.save(kept, ring.to_bytes(vector))
        return kept.participant

    def save(self, kept: _Kept, vector: bytes) -> None:
        data = kept.model_dump_json().encode() + b"\n" + vector
        if self._path:
            replace_file(self._path, data, private=True)
        else:
            array = Array(dtype="uint8", shape=(len(data),), stype="bytes", data=data)
            self.node.state[_STATE] = ArrayRecord({"kept": array})

    def load(self) -> tuple[_Kept | None, bytes]:
        if self._path and self._path.exists():
            data = self._path.read_bytes()
        elif _STATE in self.node.state:
            data = cast(ArrayRecord, self.node.state[_STATE])["kept"].data
        else:
            return None, b""
        text, _, vector = data.partition(b"\n")
        return _Kept.model_validate_json(text), vector

    @property
    def _path(self) -> Path | None:
        # Simulated nodes may share a folder.
        name = digest(f"{self.run.partition('/')[0]} {_name(self.node)}")
        return self.node.folder and self.node.folder / "state" / f"secure-sum-{name}.v1"


def _name(node: Node) -> str:
    return str(node.users()[0].id if node.partition is None else node.partition)
