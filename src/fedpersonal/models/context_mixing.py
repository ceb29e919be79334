"""Next tokens from three kinds of counts, which a small network weighs.

The counts are of what followed the latest few tokens: in the user's history, among all users, and
within the input window. The network never sees which token it scores, only its counts. So one
network serves all users, and also tokens that were unknown when it was trained.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize, pad

from fedpersonal.core.examples import Examples
from fedpersonal.errors import BadInputError
from fedpersonal.models.learning import MIN_CHANCE, in_turns, token_count
from fedpersonal.models.ngram import check_last_token
from fedpersonal.models.tables import Tables
from fedpersonal.models.token_counts import (
    END_OF_TIME,
    LENGTHS,
    NO_TOKEN,
    SHARED_LENGTHS,
    Followers,
    History,
    SharedCounts,
    context_hashes,
)
from fedpersonal.schema import Schema

# Saved models depend on all in this file that makes the features, so a change needs a new version.
VERSION = 1
CANDIDATES, LAGS, DECAY = 12, 4, 0.7
FEATURES = 6 * len(LENGTHS) + 3 * len(SHARED_LENGTHS) + LAGS + 1
ROW_FEATURES = 2 * len(LENGTHS) + len(SHARED_LENGTHS)
SHARED_COLUMNS = [LENGTHS.index(length) for length in SHARED_LENGTHS]


class Candidates(NamedTuple):
    """The likeliest `tokens` for each row, where NO_TOKEN fills the places that are left.

    `cache` has a chance for each token of the input, the latest the most, or none if none is known.
    """

    tokens: Tensor
    features: Tensor
    row_features: Tensor
    cache: Tensor


def candidates(inputs: Tensor, own: Tensor, shared: Followers, totals: Tensor) -> Candidates:
    """`own` are a History's followers, and `totals` has a count for each token that can occur.

    Features are scaled to be of the order of 1.
    """
    window, matched = inputs.flip(1), _matched(inputs)
    by_age = DECAY ** torch.arange(own.shape[2], device=inputs.device)
    by_lag = torch.arange(1.0, window.shape[1] + 1, device=inputs.device) ** -2
    seen = shared.counts.sum(2, keepdim=True)

    # Each sighting votes for its token. The votes only say which tokens are scored. Column 0 is for
    # NO_TOKEN. Where token 0 is never a target, it stands for any that is unknown.
    votes = by_age.new_zeros(len(inputs), len(totals) + 1)
    votes.scatter_add_(1, own.flatten(1) + 1, (by_age / 5 + 0.03).expand_as(own).flatten(1))
    votes.scatter_add_(1, shared.tokens.flatten(1) + 1, (shared.counts / (seen + 1)).flatten(1))
    votes.scatter_add_(1, window + 1, matched / 5 + by_lag / 5 + 0.04)
    votes[:, : 1 if totals[0] else 2] = 0
    strength, tokens = votes.topk(count := min(CANDIDATES, len(totals)))
    tokens = tokens * (strength > 0)
    # The place after the candidates' takes all other tokens, and the next takes NO_TOKEN.
    places = torch.full_like(votes, count, dtype=torch.int8)
    places.scatter_(1, tokens, torch.arange(count).to(places).expand_as(tokens))
    places[:, 0] = count + 1

    def place_of(sightings: Tensor) -> Tensor:
        return places.gather(1, sightings.flatten(1) + 1).view_as(sightings).long()

    def tally(place: Tensor, weights: Tensor | float, size: int = count + 2) -> Tensor:
        each = torch.as_tensor(weights).to(votes).expand_as(place)
        return votes.new_zeros(*place.shape[:-1], size).scatter_add_(-1, place, each)

    def in_window(weights: Tensor | float) -> Tensor:
        """A match of one length is also one of every shorter length."""
        place = matched * (count + 2) + place_of(window)
        exact = tally(place, weights, len(LENGTHS) * (count + 2)).view(len(inputs), -1, count + 2)
        return exact.flip(1).cumsum(1).flip(1)

    def sums(tallies: Tensor) -> Tensor:
        return tallies[..., :-1].sum(2, keepdim=True)

    own_places, shared_places = place_of(own), place_of(shared.tokens)
    own_counts, counts = tally(own_places, 1), tally(shared_places, shared.counts)
    near, near_and_recent = in_window(1), in_window(by_lag)
    of_tokens = [
        own_counts.log1p(),
        own_counts / (sums(own_counts) + 1),
        tally(own_places, by_age) / 2,
        counts.log1p() / 3,
        counts / (seen + 1),
        tally(shared_places, shared.users).log1p() / 2,
        near.log1p(),
        near / (sums(near) + 1),
        near_and_recent / (sums(near_and_recent) + 1e-9),
        tally(place_of(pad(window, (0, LAGS), value=NO_TOKEN)[:, :LAGS, None]), 1),
        pad(strength + 0.01, (0, 2), value=1)[:, None].log() / 2,
    ]
    of_row = [sums(own_counts).log1p() / 2, seen.log1p() / 5, sums(near).log1p() / 2]
    features = torch.cat(of_tokens, 1)[..., :count].mT
    cache = by_lag.flip(0) ** 0.25 * ((inputs > 0) | (totals[0] > 0))
    return Candidates(tokens - 1, features, torch.cat(of_row, 1)[..., 0], normalize(cache, p=1))


def _matched(inputs: Tensor) -> Tensor:
    """For each token of the window, latest first: the place in LENGTHS of the longest context
    that it shares with the next token."""
    width, longest = inputs.shape[1], LENGTHS[-1]
    back = pad(inputs.flip(1).int(), (0, longest), value=-1).T.contiguous()
    differs, shorter = torch.zeros_like(back[:width]), torch.zeros_like(back[:width])
    for length in range(1, longest + 1):
        differs |= back[length : length + width] ^ back[length - 1]
        if length in LENGTHS:
            shorter += differs.sign().abs_()
    return len(LENGTHS) - 1 - shorter.T.long()


class Mixer(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.of_token = nn.Linear(FEATURES + 1, width, bias=False)
        self.of_row = nn.Linear(ROW_FEATURES + 1, width)
        self.hidden, self.score = nn.Linear(width, width), nn.Linear(width, 1)
        self.of_cache = nn.Linear(ROW_FEATURES + 1, 1)

    def forward(self, found: Candidates, frequency: Tensor, learns: Tensor) -> Tensor:
        """The chance of each candidate, of a draw from the cache, and of one by frequency.

        `frequency` has the candidates'. `learns` says whose history reaches up to the row.
        """
        of_token = torch.cat([found.features, frequency[..., None].log() / 3 + 2], 2)
        of_row = torch.cat([found.row_features, learns[:, None]], 1)
        first = (self.of_token(of_token) + self.of_row(of_row)[:, None]).relu()
        scores = self.score(first + self.hidden(first).relu())[..., 0]
        scores = torch.cat([scores, self.of_cache(of_row) - 1], 1)
        empty = torch.cat([found.tokens < 0, ~found.cache.any(1, keepdim=True)], 1)
        return pad(scores.masked_fill(empty, -torch.inf), (0, 1)).softmax(1)


class ContextMixer(Tables):
    """Holds a History under `own_` and SharedCounts under `shared_`, beside its `mixer`."""

    counts_tokens = True

    def __init__(self, schema: Schema, width: int, version: int = VERSION) -> None:
        if version != VERSION:
            raise BadInputError(f"this model has format version {version}; upgrade fedpersonal")
        check_last_token(schema, "context-mixing")
        super().__init__(
            **{f"own_{name}": torch.int64 for name in History._fields},
            **{f"shared_{name}": torch.int64 for name in SharedCounts._fields},
        )
        self.vocabulary, self.mixer = schema.outputs, Mixer(width)

    @property
    def _history(self) -> History:
        return History(*(getattr(self, f"own_{name}") for name in History._fields))

    @property
    def _shared(self) -> SharedCounts:
        shared = SharedCounts(*(getattr(self, f"shared_{name}") for name in SharedCounts._fields))
        return shared._replace(totals=pad(shared.totals, (0, self.vocabulary - len(shared.totals))))

    def forward(self, inputs: Tensor) -> Tensor:
        """Logarithms of probabilities, which serve as logits."""
        now = torch.full_like(inputs[:, 0], END_OF_TIME)
        return self._answer(inputs, self._history, now, now.new_zeros(1, 0), learns=False)

    def learning(self, rows: Examples) -> Iterator[Tensor]:
        """See `models.learning`."""
        history, start = self._history.extended(rows), len(self._history.tokens)
        width, times = token_count(rows, self.vocabulary), in_turns(rows)
        first_seen = torch.full((width,), len(rows), device=rows.inputs.device)
        first_seen.scatter_reduce_(0, rows.targets.clamp(min=0), torch.cat(times), "amin")
        for now in times:
            met = first_seen[self.vocabulary :] < now[:, None]
            yield self._answer(rows.inputs[now], history, start + now, met, learns=True)

    def _answer(
        self, inputs: Tensor, history: History, now: Tensor, met: Tensor, learns: bool
    ) -> Tensor:
        """`met` says for each row which of the tokens beyond the vocabulary have occurred."""
        shared, contexts = self._shared, context_hashes(inputs)
        frequency = shared.frequency(totals := pad(shared.totals, (0, met.shape[1])))
        own, others = history.followers(contexts, now), contexts[:, SHARED_COLUMNS]
        found = candidates(inputs, own, shared.followers(others), totals)
        chances: Tensor = self.mixer(found, frequency[found.tokens], torch.full_like(now, learns))
        total = 1 + met.sum(1, keepdim=True) * shared.frequency(totals.new_zeros(()))
        every = chances[:, -1:] / total * frequency
        every[:, self.vocabulary :] *= met
        every.scatter_add_(1, found.tokens.clamp(min=0), chances[:, :-2])
        every.scatter_add_(1, inputs, chances[:, -2:-1] * found.cache)
        return every.clamp_(min=MIN_CHANCE).log_()
