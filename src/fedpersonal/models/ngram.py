"""Next tokens from interpolated counts, alone or mixed with a network."""

import torch
from torch import Tensor, nn

from fedpersonal.core.examples import Examples
from fedpersonal.core.inputs import call
from fedpersonal.errors import BadInputError
from fedpersonal.models.tables import Tables
from fedpersonal.schema import Schema, Task

_MULTIPLIER = 0x5851F42D4C957F2D  # odd, so that hashing modulo 2^64 loses nothing in one step


def extend_hash(hashes: Tensor, tokens: Tensor) -> Tensor:
    """64 bits for a run of tokens, from those for all but its last."""
    mixed = (hashes + tokens + 1) * _MULTIPLIER
    return mixed ^ (mixed >> 29)


class NGramModel(Tables):
    """Interpolated counts, from the empty context up to `order` - 1 tokens:

        p(token | context) = (count + s * kinds * p(token | shorter context)) / (total + s * kinds)

    `kinds` is the number of distinct tokens seen after the context, and s the `smoothing`. At
    s = 1 this is Witten and Bell's rule.
    """

    contexts: Tensor
    tokens: Tensor
    counts: Tensor

    def __init__(self, schema: Schema, order: int, smoothing: float = 1.0) -> None:
        if not schema.task.reads_tokens or schema.fields:
            raise BadInputError("`ngram` counts plain tokens, and this data has none")
        super().__init__(contexts=torch.int64, tokens=torch.int64, counts=torch.float32)
        self.vocabulary, self.order = schema.outputs, order
        self.smoothing, self.last_only = smoothing, schema.task is Task.LAST_TOKEN

    def count(self, rows: Examples, weight: float = 1.0) -> None:
        hashes = self._hashes(rows.inputs, last_only=rows.targets.dim() == 1)
        counts = torch.full((hashes.numel(),), float(weight), device=hashes.device)
        self.add(hashes.flatten(), rows.targets.expand_as(hashes).flatten(), counts)

    def add(self, contexts: Tensor, tokens: Tensor, counts: Tensor) -> None:
        """Takes another's tables, as its `state_dict` names them."""
        contexts, tokens = torch.cat([self.contexts, contexts]), torch.cat([self.tokens, tokens])
        distinct, context = contexts.unique(return_inverse=True)
        pairs, pair = (context * self.vocabulary + tokens).unique(return_inverse=True)
        self.counts = counts.new_zeros(len(pairs)).index_add(
            0, pair, torch.cat([self.counts, counts])
        )
        self.contexts, self.tokens = distinct[pairs // self.vocabulary], pairs % self.vocabulary

    def forward(self, inputs: Tensor) -> Tensor:
        """Logarithms of probabilities, which serve as logits."""
        hashes = self._hashes(inputs, self.last_only)
        shape, device = (hashes[0].numel(), self.vocabulary), inputs.device
        probability, left = torch.zeros(shape, device=device), torch.ones(shape[0], device=device)
        # From the longest context, each of which leaves a share to the shorter ones.
        for contexts in hashes.flatten(1).flip(0):
            first = torch.searchsorted(self.contexts, contexts)
            kinds = torch.searchsorted(self.contexts, contexts, right=True) - first
            row = torch.repeat_interleave(kinds)
            entry = torch.arange(len(row), device=device) + (first + kinds - kinds.cumsum(0))[row]
            prior, counts = self.smoothing * kinds.clamp(min=1), self.counts[entry]
            left = left / prior.to(counts).index_add(0, row, counts)
            probability[row, self.tokens[entry]] += left[row] * counts
            left = left * prior
        probability += left[:, None] / self.vocabulary
        return probability.clamp(min=1e-30).log().view(*hashes.shape[1:], -1)

    def _hashes(self, inputs: Tensor, last_only: bool) -> Tensor:
        """For each length of context, a number for the context that ends at each position."""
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
        chances = (
            self.counts(inputs).exp().lerp(call(self.network, inputs).softmax(-1), self._share)
        )
        logits: Tensor = chances.clamp(min=1e-30).log()
        return logits
