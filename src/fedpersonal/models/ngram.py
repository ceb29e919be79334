"""Next tokens from interpolated counts, alone or mixed with a network."""

import copy
from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn

from fedpersonal.core.examples import Examples
from fedpersonal.core.inputs import call
from fedpersonal.errors import BadInputError
from fedpersonal.models.learning import MIN_CHANCE, in_turns, learning, token_count
from fedpersonal.models.tables import Tables
from fedpersonal.schema import Schema, Task

_MULTIPLIER = 0x5851F42D4C957F2D  # odd, so that hashing modulo 2^64 loses nothing in one step


def extend_hash(hashes: Tensor, tokens: Tensor) -> Tensor:
    """64 bits for a run of tokens, from those for all but its last."""
    mixed = (hashes + tokens + 1) * _MULTIPLIER
    return mixed ^ (mixed >> 29)


def check_last_token(schema: Schema, method: str) -> None:
    if schema.task is not Task.LAST_TOKEN or schema.fields:
        raise BadInputError(
            f"`{method}` predicts the one token that follows a row of plain tokens; "
            "for a built-in data set, give dataset.labels=last"
        )


class NGramModel(Tables):
    """Interpolated counts, from the empty context up to `order` - 1 tokens:

        p(token | context) = (count + s * kinds * p(token | shorter context)) / (total + s * kinds)

    `kinds` is the number of distinct tokens seen after the context, and s the `smoothing`. At
    s = 1 this is Witten and Bell's rule. A token of the input adds `cache_weight` / sqrt(its lag)
    to the counts after its own contexts, but nothing to `kinds`.
    """

    counts_tokens = True
    contexts: Tensor
    tokens: Tensor
    counts: Tensor

    def __init__(
        self, schema: Schema, order: int, smoothing: float = 1.0, cache_weight: float = 0.0
    ) -> None:
        if cache_weight:
            check_last_token(schema, "ngram-cache")
        if not schema.task.reads_tokens or schema.fields:
            raise BadInputError("`ngram` counts plain tokens, and this data has none")
        super().__init__(contexts=torch.int64, tokens=torch.int64, counts=torch.float32)
        self.vocabulary, self.width, self.order = schema.outputs, schema.outputs, order
        self.cache_weight = cache_weight
        self.smoothing, self.last_only = smoothing, schema.task is Task.LAST_TOKEN

    def count(self, rows: Examples, weight: float = 1.0) -> None:
        hashes = self._hashes(rows.inputs, last_only=rows.targets.dim() == 1)
        counts = torch.full((hashes.numel(),), float(weight), device=hashes.device)
        self.add(hashes.flatten(), rows.targets.expand_as(hashes).flatten(), counts)

    def add(self, contexts: Tensor, tokens: Tensor, counts: Tensor) -> Tensor:
        """Takes another's tables, as its `state_dict` names them. Returns each one's entry."""
        before = len(self.counts)
        contexts, tokens = torch.cat([self.contexts, contexts]), torch.cat([self.tokens, tokens])
        distinct, context = contexts.unique(return_inverse=True)
        pairs, pair = (context * self.width + tokens).unique(return_inverse=True)
        self.counts = counts.new_zeros(len(pairs)).index_add(
            0, pair, torch.cat([self.counts, counts])
        )
        self.contexts, self.tokens = distinct[pairs // self.width], pairs % self.width
        entries: Tensor = pair[before:]
        return entries

    def forward(self, inputs: Tensor) -> Tensor:
        """Logarithms of probabilities, which serve as logits."""
        return self._interpolated(inputs, lambda row, entry: self.counts[entry])

    def learning(self, rows: Examples) -> Iterator[Tensor]:
        """See `models.learning`."""
        hashes, known = self._hashes(rows.inputs, last_only=True), rows.targets >= 0
        contexts, tokens = hashes[:, known], rows.targets[known].expand(self.order, -1)
        # Its tables have an entry for all that will come, with the count that it had before.
        grown = copy.deepcopy(self)
        grown.width = token_count(rows, self.vocabulary)
        entries = grown.add(
            contexts.flatten(), tokens.flatten(), self.counts.new_zeros(tokens.numel())
        )
        times = known.nonzero()[:, 0].repeat(self.order)
        events = (entries * len(rows) + times).sort().values
        starts = torch.searchsorted(events, torch.arange(len(grown.counts)).to(events) * len(rows))
        for now in in_turns(rows):

            def counts(row: Tensor, entry: Tensor, now: Tensor = now) -> Tensor:
                since = torch.searchsorted(events, entry * len(rows) + now[row]) - starts[entry]
                return grown.counts[entry] + since

            yield grown._interpolated(rows.inputs[now], counts)

    def _interpolated(
        self, inputs: Tensor, counts_of: Callable[[Tensor, Tensor], Tensor]
    ) -> Tensor:
        """`counts_of` gives the count of some entries of the tables, each for one row."""
        hashes, cached = self._hashes(inputs, self.last_only), self._cached(inputs)
        shape, device = (hashes[0].numel(), self.width), hashes.device
        probability, left = torch.zeros(shape, device=device), torch.ones(shape[0], device=device)
        # From the longest context, each of which leaves a share to the shorter ones.
        for contexts in hashes.flatten(1).flip(0):
            first = torch.searchsorted(self.contexts, contexts)
            sizes = torch.searchsorted(self.contexts, contexts, right=True) - first
            row = torch.repeat_interleave(sizes)
            entry = torch.arange(len(row), device=device) + (first + sizes - sizes.cumsum(0))[row]
            counts, tokens = counts_of(row, entry), self.tokens[entry]
            kinds = torch.zeros_like(left).index_add(0, row, counts.sign())
            prior = self.smoothing * kinds.clamp(min=1)
            if cached:
                more = cached.pop()
                row, tokens, counts = map(torch.cat, zip((row, tokens, counts), more, strict=True))
            left = left / prior.index_add(0, row, counts)
            probability.view(-1).index_add_(0, row * self.width + tokens, left[row] * counts)
            left = left * prior
        probability[:, : self.vocabulary] += left[:, None] / self.vocabulary
        return probability.clamp(min=MIN_CHANCE).log().view(*hashes.shape[1:], -1)

    def _cached(self, inputs: Tensor) -> list[tuple[Tensor, Tensor, Tensor]]:
        """For each length of context, its followers in the window: rows, tokens and counts."""
        if not self.cache_weight:
            return []
        width, found = inputs.shape[1], []
        back = nn.functional.pad(inputs.flip(1), (0, self.order), value=-1)
        # Where token 0 is never a target, it stands for any that is unknown.
        row, lag = (back[:, :width] >= int((self.tokens > 0).all())).nonzero().T
        for length in range(self.order):
            found.append((row, back[row, lag], self.cache_weight * (lag + 1.0).rsqrt()))
            same = back[row, lag + length + 1] == back[row, length]
            row, lag = row[same], lag[same]
        return found

    def _hashes(self, inputs: Tensor, last_only: bool) -> Tensor:
        """For each length of context, a number for the context that ends at each position."""
        inputs = inputs[:, -self.order :] if last_only else inputs
        hashes = [torch.zeros_like(inputs)]
        for back in range(self.order - 1):
            earlier = nn.functional.pad(inputs + 1, (back, 0))[:, : inputs.shape[1]]
            hashes.append(extend_hash(hashes[-1], earlier))
        return torch.stack(hashes)[..., -1] if last_only else torch.stack(hashes)


class WithCounts(nn.Module):
    """Counts know a user's habits, and a shared network what follows a token new to the user."""

    def __init__(
        self, schema: Schema, network: nn.Module, order: int, smoothing: float, network_share: float
    ) -> None:
        super().__init__()
        self.network, self._share = network, network_share
        self.counts = NGramModel(schema, order, smoothing)

    def forward(self, inputs: Tensor) -> Tensor:
        return self._mixed(self.counts(inputs), call(self.network, inputs))

    def learning(self, rows: Examples) -> Iterator[Tensor]:
        """See `models.learning`."""
        frozen = learning(self.network, rows, self.counts.vocabulary)
        return map(self._mixed, self.counts.learning(rows), frozen)

    def _mixed(self, counted: Tensor, logits: Tensor) -> Tensor:
        return counted.exp().lerp(logits.softmax(-1), self._share).clamp(min=MIN_CHANCE).log()
