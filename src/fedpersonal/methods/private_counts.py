"""All users' n-gram counts under differential privacy, beside each user's own."""

from collections.abc import Iterator
from typing import Annotated, ClassVar

import torch
from pydantic import Field
from torch import Tensor

from fedpersonal.core.tensors import Tensors
from fedpersonal.errors import BadInputError
from fedpersonal.methods.base import Client, Method
from fedpersonal.methods.exchange import Cohort, Federation, bounded_task
from fedpersonal.methods.ngram import NGramCache
from fedpersonal.models.ngram import NGramModel, extend_hash
from fedpersonal.models.token_counts import context_hashes
from fedpersonal.privacy.settings import PrivacySettings
from fedpersonal.privacy.sums import Blocks
from fedpersonal.settings import Positive

MAX_LISTED = 2**18
# About so many runs that nobody has pass the threshold, for each length.
FALSE_RUNS = 5
MIN_DEVIATIONS = 2.0


class PrivateCounts(NGramCache):
    """`ngram-cache` with counts that all users share, from one noisy sum for each length of run.

    It needs `privacy.epsilon`. Without noise, `context-mixing` does better.
    """

    is_floor: ClassVar[bool] = False
    shrinks: ClassVar[bool] = True
    tuned: ClassVar[tuple[str, ...]] = ("smoothing", "cache_weight", "shared_weight")

    shared_order: Annotated[int, Field(ge=1, le=9)] = 3
    """The longest run of tokens in the shared counts."""
    shared_weight: Positive = 3.0
    """A shared run that just stands out from the noise counts like so many of the user's own."""
    own_counts: bool = True
    """Whether each user's model has its own counts. Without them it is one model for all."""
    after: str | None = None
    """The label of an earlier `private-counts`, whose counts then serve at no further cost."""

    @property
    def starts_from(self) -> str | None:
        return self.after

    def can_start_from(self, earlier: Method) -> bool:
        return isinstance(earlier, PrivateCounts)

    @property
    def privacy_weight(self) -> float:
        return float(not self.after)

    def why_no_epsilon(self, privacy: PrivacySettings) -> str | None:
        if privacy.unit == "row":
            return "a token is also the context of those after it, so it needs privacy.unit=user"
        return None

    def prepare(self, federation: Federation, shared: Tensors) -> Tensors:
        """A run is listed only if it was kept without its first token and without its last."""
        if not federation.budget:
            raise BadInputError("it needs `privacy.epsilon`; without that, use `context-mixing`")
        sums = federation.private_sums("counts", 1.0, self.shared_order)
        model = NGramModel(federation.schema, self.order)
        runs = torch.arange(federation.schema.outputs)[:, None]
        for length in range(self.shared_order):
            contexts = context_hashes(runs[:, :-1], [length])[:, 0]
            hashes, order = extend_hash(contexts, runs[:, -1]).sort()
            found = sums.next({"runs": hashes, "length": torch.tensor(length)}, len(runs))
            least = sums.deviation * _deviations(len(runs))
            kept, weights = order[found > least], found[found > least].float()
            # Users gave the roots of their counts.
            counts = self.shared_weight * (weights / least) ** 1.5
            # The model numbers a context's tokens from 1.
            model.add(context_hashes(runs[kept, :-1] + 1, [length])[:, 0], runs[kept, -1], counts)
            if not len(runs := _longer(runs[kept], weights)):
                break
        return dict(model.state_dict())

    @bounded_task("counts")
    def counts(self, cohort: Cohort) -> Iterator[Blocks]:
        """The roots of a user's counts of the listed runs, at a length of 1."""
        listed, length = cohort.shared["runs"], int(cohort.shared["length"])
        for rows in filter(len, cohort.train):
            runs = extend_hash(context_hashes(rows.inputs, [length])[:, 0], rows.targets)
            runs, times = runs.unique(return_counts=True)
            places = torch.searchsorted(listed, runs).clamp(max=len(listed) - 1)
            found = listed[places] == runs
            indices = torch.stack([torch.zeros_like(places), places])[:, found]
            roots = (times[found] / times[found].sum()).sqrt()
            yield [
                torch.sparse_coo_tensor(indices, roots, (1, len(listed)), check_invariants=False)
            ]

    def personalize(self, client: Client) -> Iterator[Tensors]:
        if not self.own_counts:
            yield {}
            return
        (own,) = super().personalize(client)
        model = NGramModel(client.schema, self.order).holding(own)
        model.add(**client.weights)
        yield model.state_dict()


def _deviations(listed: int) -> float:
    return max(
        -float(torch.special.ndtri(torch.tensor(min(FALSE_RUNS / listed, 0.5)))), MIN_DEVIATIONS
    )


def _longer(runs: Tensor, weights: Tensor) -> Tensor:
    """The runs that two of these make by overlapping. Of too many, those of the commonest."""
    runs, width = runs[weights.argsort(descending=True, stable=True)], runs.shape[1] - 1
    while True:
        prefixes, order = context_hashes(runs[:, :-1], [width])[:, 0].sort(stable=True)
        suffixes = context_hashes(runs[:, 1:], [width])[:, 0].contiguous()
        first = torch.searchsorted(prefixes, suffixes)
        sizes = torch.searchsorted(prefixes, suffixes, right=True) - first
        if sizes.sum() <= MAX_LISTED:
            break
        runs = runs[: len(runs) * 3 // 4]
    start = torch.repeat_interleave(sizes)
    end = order[torch.arange(len(start)) + (first + sizes - sizes.cumsum(0))[start]]
    return torch.cat([runs[start], runs[end, -1:]], 1)
