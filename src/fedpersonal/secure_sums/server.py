"""The server's side of one sum."""

from collections.abc import Callable, Collection, Mapping, Sequence

import numpy as np

from fedpersonal.errors import BadMessageError
from fedpersonal.secure_sums import keys
from fedpersonal.secure_sums.messages import Answer, Mask, PublicKeys, Share, Step, Unmask
from fedpersonal.secure_sums.ring import Vector, added, negated

# Sends each node its step. Those that answer the step `mask` give their vector too.
Ask = Callable[[Mapping[int, Step]], Mapping[int, tuple[Answer, Vector | None]]]


class TooFewNodesError(Exception):
    """The sum is abandoned, and nothing of it can be unmasked."""


class Coordinator:
    """`survivors` are the places of the nodes that are still in the sum, and then of those who
    count. `malformed` are those of the nodes that were dropped for their answer.

    The sum is over at least `fewest` nodes, which is the threshold or more.
    """

    def __init__(
        self, public_keys: Sequence[PublicKeys], threshold: int, ask: Ask, fewest: int = 0
    ) -> None:
        self._keys, self._threshold, self._ask = list(public_keys), threshold, ask
        self._fewest = max(threshold, fewest)
        self.survivors, self.malformed = list(range(len(public_keys))), set[int]()

    def sum(self, words: int, length: int) -> Vector:
        self._require(self.survivors, self._fewest)
        sealed = self._share()
        total = self._mask(sealed, (words, length + 1))
        total = self._unmask(total, sorted(sealed))
        if total[:, -1].tolist() != [len(self.survivors), 0][:words]:
            raise BadMessageError("the masks of a secure sum do not cancel: a message was damaged")
        return total[:, :-1]

    def _share(self) -> dict[int, dict[int, bytes]]:
        everyone, step = set(self.survivors), Share(keys=self._keys, threshold=self._threshold)
        answers = self._answers(
            dict.fromkeys(self.survivors, step),
            lambda place, answer, _: answer.sealed.keys() == everyone - {place},
        )
        self.survivors = sorted(answers)
        self._require(self.survivors, self._fewest)
        return {place: answer.sealed for place, (answer, _) in answers.items()}

    def _mask(self, sealed: dict[int, dict[int, bytes]], shape: tuple[int, int]) -> Vector:
        steps = {
            place: Mask(
                sealed={other: own[place] for other, own in sealed.items() if other != place}
            )
            for place in self.survivors
        }
        answers = self._answers(steps, lambda _, __, own: own is not None and own.shape == shape)
        self.survivors = sorted(answers)
        self._require(self.survivors, self._fewest)
        total = np.zeros(shape, np.uint64)
        for _, vector in answers.values():
            assert vector is not None
            total = added(total, vector)
        return total

    def _unmask(self, total: Vector, sharers: list[int]) -> Vector:
        answers = self._answers(
            dict.fromkeys(self.survivors, Unmask(survivors=self.survivors)),
            lambda _, answer, __: sorted(answer.revealed) == sharers,
        )
        self._require(answers, self._threshold)
        holders = sorted(answers)[: self._threshold]
        for owner in sharers:
            seed = keys.combine({place: answers[place][0].revealed[owner] for place in holders})
            if owner in self.survivors:
                total = added(total, negated(keys.own_mask(seed, total)))
                continue
            # What the missing node would have added cancels what the others added for it.
            for other in self.survivors:
                key = self._keys[other].for_masks
                total = added(total, keys.pair_mask(seed, key, owner < other, total))
        return total

    def _answers(
        self, steps: Mapping[int, Step], is_sound: Callable[[int, Answer, Vector | None], bool]
    ) -> dict[int, tuple[Answer, Vector | None]]:
        answers = self._ask(steps)
        self.malformed |= {place for place, own in answers.items() if not is_sound(place, *own)}
        return {place: own for place, own in answers.items() if place not in self.malformed}

    @staticmethod
    def _require(places: Collection[int], needed: int) -> None:
        if len(places) < needed:
            raise TooFewNodesError(f"{len(places)} of the {needed} nodes that it needs are left")
