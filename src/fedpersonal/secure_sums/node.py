"""A node's side of one sum."""

import numpy as np
from cryptography.exceptions import InvalidTag
from pydantic import Field

from fedpersonal.errors import BadMessageError
from fedpersonal.secure_sums import keys
from fedpersonal.secure_sums.messages import Answer, Mask, Model, PublicKeys, Share, Step, Unmask
from fedpersonal.secure_sums.ring import Vector, added

_ORDER = type(None), Share, Mask, Unmask


class Participant(Model):
    """All that a node must remember between the steps. It is secret."""

    for_shares: bytes = Field(default_factory=keys.new_seed, repr=False)
    for_masks: bytes = Field(default_factory=keys.new_seed, repr=False)
    own_seed: bytes = Field(default_factory=keys.new_seed, repr=False)
    peers: list[PublicKeys] = []
    place: int = 0
    threshold: int = 0
    # By owner, this node's share of `own_seed` and then that of `for_masks`.
    held: dict[int, bytes] = Field(default={}, repr=False)
    last_step: Step | None = None
    last_answer: Answer = Answer()

    def public_keys(self) -> PublicKeys:
        return PublicKeys(
            for_shares=keys.public_key(self.for_shares), for_masks=keys.public_key(self.for_masks)
        )

    def answer(self, step: Step) -> Answer:
        """A step that comes again gets the same answer. Two different ones could unmask a node."""
        if step == self.last_step:
            return self.last_answer
        if _ORDER.index(type(step)) != _ORDER.index(type(self.last_step)) + 1:
            raise BadMessageError(f"the step `{step.step}` of a secure sum is out of turn")
        match step:
            case Share():
                answer = self._share(step)
            case Mask():
                answer = self._receive(step)
            case Unmask():
                answer = self._reveal(step)
        self.last_step, self.last_answer = step, answer
        return answer

    def masked(self, vector: Vector) -> Vector:
        """After `Mask`. It gains a 1 at the end, by whose sum the server checks the unmasking."""
        if not isinstance(self.last_step, Mask):
            raise BadMessageError("a vector is masked only in the step `mask`")
        vector = np.hstack([vector, np.eye(len(vector), 1, dtype=np.uint64)])
        vector = added(vector, keys.own_mask(self.own_seed, vector))
        for other in self.held.keys() - {self.place}:
            key, first = self.peers[other].for_masks, self.place < other
            vector = added(vector, keys.pair_mask(self.for_masks, key, first, vector))
        return vector

    def _share(self, step: Share) -> Answer:
        every = [key for own in step.keys for key in (own.for_shares, own.for_masks)]
        if self.public_keys() not in step.keys or len(set(every)) < len(every):
            raise BadMessageError("a secure sum's keys must differ, and include this node's")
        self.peers, self.threshold = step.keys, step.threshold
        self.place = step.keys.index(self.public_keys())
        self._check_enough(set(range(len(step.keys))))
        of_own, of_key = (
            keys.split(seed, step.threshold, len(step.keys))
            for seed in (self.own_seed, self.for_masks)
        )
        shares = {place: of_own[place] + of_key[place] for place in range(len(step.keys))}
        self.held = {self.place: shares.pop(self.place)}
        return Answer(
            sealed={
                other: keys.seal(self.for_shares, self.peers[other].for_shares, own)
                for other, own in shares.items()
            }
        )

    def _receive(self, step: Mask) -> Answer:
        self._check_enough({self.place, *step.sealed})
        try:
            self.held |= {
                other: keys.unseal(self.for_shares, self.peers[other].for_shares, sealed)
                for other, sealed in step.sealed.items()
            }
        except InvalidTag:
            raise BadMessageError("a share of a secure sum is damaged") from None
        return Answer()

    def _reveal(self, step: Unmask) -> Answer:
        """Never both seeds of one node, so a vector that arrives late stays masked."""
        survivors, half = set(step.survivors), keys.SEED_BYTES
        self._check_enough(survivors)
        if not survivors <= self.held.keys():
            raise BadMessageError("a survivor of a secure sum has shared nothing with this node")
        revealed = {
            owner: both[:half] if owner in survivors else both[half:]
            for owner, both in self.held.items()
        }
        self.for_shares, self.for_masks, self.own_seed, self.held = b"", b"", b"", {}
        return Answer(revealed=revealed)

    def _check_enough(self, places: set[int]) -> None:
        known = places <= set(range(len(self.peers)))
        if not (known and self.place in places and len(places) >= self.threshold):
            raise BadMessageError(
                f"a secure sum needs this node and {self.threshold - 1} of the others with keys"
            )
