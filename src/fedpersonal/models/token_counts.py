"""What followed a context: in one user's history, and among all users."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from fedpersonal.core.examples import Examples
from fedpersonal.errors import BadInputError
from fedpersonal.models.ngram import extend_hash

# Saved models depend on these. The first two are the lengths of the contexts that are looked up.
LENGTHS = 0, 1, 2, 3, 4, 6, 9, 16
SHARED_LENGTHS = 1, 2, 3, 4, 6, 9
# How many of a context's followers are read: of the user's own, and of all users'.
LATEST, COMMONEST = 24, 12
END_OF_TIME = 2**26 - 1
NO_TOKEN = -1


def context_hashes(inputs: Tensor, lengths: Sequence[int] = LENGTHS) -> Tensor:
    """For each row and length, of the row's last tokens. Token 0 stands before the window."""
    hashes = [inputs.new_zeros(len(inputs))]
    latest = inputs[:, max(inputs.shape[1] - max(lengths), 0) :].flip(1)
    for tokens in pad(latest, (0, max(lengths) - latest.shape[1])).T.contiguous():
        hashes.append(extend_hash(hashes[-1], tokens))
    return torch.stack([hashes[length] for length in lengths], 1)


def timed(hashes: Tensor, times: Tensor | int) -> Tensor:
    """Keys that sort by hash and then by time, so that one search finds what came before."""
    return hashes & ~END_OF_TIME | times


def sorted_keys(parts: Iterable[Tensor]) -> Tensor:
    keys = torch.cat([part.flatten() for part in parts])
    # NumPy sorts integers several times as fast as torch.
    return torch.from_numpy(np.sort(keys.cpu().numpy())).to(keys.device)


class History(NamedTuple):
    """A user's `tokens` in order, and a sorted key for each context that each of them followed."""

    keys: Tensor
    tokens: Tensor

    @classmethod
    def of(cls, rows: Examples) -> Self:
        return cls(rows.targets[:0], rows.targets[:0]).extended(rows)

    def extended(self, rows: Examples) -> Self:
        tokens = torch.cat([self.tokens, rows.targets.clamp(min=NO_TOKEN)])
        if len(tokens) > END_OF_TIME:
            raise BadInputError(f"a user's history can hold {END_OF_TIME:,} tokens")
        times = torch.arange(len(self.tokens), len(tokens), device=tokens.device)
        keys = timed(context_hashes(rows.inputs), times[:, None])
        return self._replace(keys=sorted_keys([self.keys, keys]), tokens=tokens)

    def followers(self, contexts: Tensor, now: Tensor) -> Tensor:
        """The tokens after each context before each row's `now`, the latest first."""
        if not len(self.keys):
            return torch.full_like(contexts[..., None], NO_TOKEN)
        end = torch.searchsorted(self.keys, timed(contexts, now[:, None]))
        places = end[..., None] - torch.arange(1, LATEST + 1, device=end.device)
        keys = self.keys.take(places.clamp(min=0))
        found = (keys >= timed(contexts, 0)[..., None]) & (places >= 0)
        return self.tokens.take(keys & END_OF_TIME).where(found, NO_TOKEN)


class Followers(NamedTuple):
    """For each row and context, some `tokens`, how often each followed, and for how many users."""

    tokens: Tensor
    counts: Tensor
    users: Tensor

    def only(self, kept: Tensor) -> "Followers":
        return Followers(self.tokens.where(kept, NO_TOKEN), self.counts * kept, self.users * kept)


class SharedCounts(NamedTuple):
    """Sums over all users. `totals` has each token's count.

    The others have an entry for each context and follower, by context and the commonest first.
    """

    contexts: Tensor
    tokens: Tensor
    counts: Tensor
    users: Tensor
    totals: Tensor

    def followers(self, contexts: Tensor) -> Followers:
        if not len(self.contexts):
            none = contexts.new_zeros(*contexts.shape, 1)
            return Followers(none + NO_TOKEN, none.float(), none.float())
        first = torch.searchsorted(self.contexts, contexts)
        places = first[..., None] + torch.arange(COMMONEST, device=first.device)
        inside = places.clamp(max=len(self.contexts) - 1)
        found = (self.contexts.take(inside) == contexts[..., None]) & (places == inside)
        tokens, counts, users = (own.take(inside) for own in self[1:4])
        return Followers(tokens.long(), counts.float(), users.float()).only(found)

    def frequency(self, counts: Tensor) -> Tensor:
        """A token's share of all, from its count, by Laplace's rule."""
        return (counts + 1) / (self.totals.sum() + len(self.totals))
