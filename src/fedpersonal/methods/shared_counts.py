"""All users' n-gram counts, from sums alone.

The server lists the runs of tokens that could be common, and the users' counts of them are summed.
A run can be common only if it is without its first token and without its last, so each length's
list follows from the sums for the length before, as in the Apriori algorithm.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fedpersonal.core.examples import Examples
from fedpersonal.core.tensors import Tensors
from fedpersonal.models.ngram import extend_hash
from fedpersonal.models.token_counts import COMMONEST, SHARED_LENGTHS, SharedCounts, context_hashes

# For each length. They bound a message and a model, however large the data is.
MAX_LISTED, MAX_KEPT = 2**20, 2**16


class _Runs(NamedTuple):
    """Of one length. `prefix` and `suffix` are places among the runs that are a token shorter."""

    hashes: Tensor
    first: Tensor
    last: Tensor
    prefix: Tensor
    suffix: Tensor
    counts: Tensor


def count_runs(users: Sequence[Examples], asked: Tensors) -> Tensors:
    """On a node: how often each of the listed runs ends a row, and for how many users it does."""
    listed, length = asked["runs"], int(asked["length"])
    counts, holders = torch.zeros(2, len(listed), dtype=torch.int32, device=listed.device)
    for rows in users:
        runs = extend_hash(context_hashes(rows.inputs, [length])[:, 0], rows.targets)
        runs, times = runs.unique(return_counts=True)
        places = torch.searchsorted(listed, runs).clamp(max=len(listed) - 1)
        found = listed[places] == runs
        counts[places[found]] += times[found].int()
        holders[places[found]] += 1
    return {"counts": counts, "users": holders.clone()}


def shared_counts(
    vocabulary: int, min_count: int, sums: Callable[[Tensors], Tensors]
) -> SharedCounts:
    """`sums` is `count_runs` over all users.

    A run's count is kept less what it must exceed to be kept. So taking rows out of the counts
    leaves just what counting without those rows would give, which training relies on.
    """

    def count(contexts: Tensor, tokens: Tensor, length: int) -> tuple[Tensor, Tensor]:
        runs, order = extend_hash(contexts, tokens).sort()
        found = sums({"runs": runs, "length": torch.tensor(length)})
        counts, users = (
            torch.empty_like(own := found[name].cpu()).index_put_((order,), own)
            for name in ("counts", "users")
        )
        return counts, users

    tokens, empty = torch.arange(vocabulary), torch.zeros(vocabulary, dtype=torch.int64)
    totals, _ = count(empty, tokens, 0)
    singles = _Runs(extend_hash(empty, tokens), tokens, tokens, empty, empty, totals)
    runs = _Runs(*(each[totals >= min_count] for each in singles))
    entries = [(empty[:0], totals[:0], totals[:0], totals[:0])]
    for length in range(1, max(SHARED_LENGTHS) + 1):
        start, end = _overlapping(runs)
        if not len(start):
            break
        counts, users = count(runs.hashes[start], runs.last[end], length)
        too_rare = max(min_count - 1, _largest_left_out(counts))
        start, end, users, counts = (own[counts > too_rare] for own in (start, end, users, counts))
        if length in SHARED_LENGTHS:
            entries.append((runs.hashes[start], runs.last[end].int(), counts - too_rare, users))
        hashes = extend_hash(runs.hashes[end], runs.first[start])
        runs = _Runs(hashes, runs.first[start], runs.last[end], start, end, counts)
    contexts, tokens, counts, users = map(torch.cat, zip(*entries, strict=True))
    order = _by_group(contexts, counts)
    rank = torch.arange(len(order)) - torch.searchsorted(contexts[order], contexts[order])
    kept = order[rank < COMMONEST]
    return SharedCounts(contexts[kept], tokens[kept], counts[kept], users[kept], totals)


def _largest_left_out(counts: Tensor) -> int:
    return int(counts.kthvalue(len(counts) - MAX_KEPT).values) if len(counts) > MAX_KEPT else 0


def _by_group(groups: Tensor, counts: Tensor) -> Tensor:
    """The order by group, and in each the commonest first."""
    order = counts.argsort(descending=True, stable=True)
    return order[groups[order].argsort(stable=True)]


def _overlapping(runs: _Runs) -> tuple[Tensor, Tensor]:
    """The pairs of runs that make one a token longer. Of too many, those expected most often."""
    order, counts = _by_group(runs.prefix, runs.counts), runs.counts.double()
    shares = counts / runs.prefix.bincount(counts)[runs.prefix]
    # Each group has the span from its number to the next, where the commonest run comes first.
    keys = (runs.prefix + 1 - shares)[order]
    firsts, expected = torch.searchsorted(runs.prefix[order], runs.suffix), 1e-6
    while True:
        ends = torch.searchsorted(keys, runs.suffix + 1 - (expected / counts).clamp(1e-9))
        sizes = (ends - firsts).clamp(min=0)
        if sizes.sum() <= MAX_LISTED:
            break
        expected *= 2
    start = torch.repeat_interleave(sizes)
    return start, order[torch.arange(len(start)) + (firsts + sizes - sizes.cumsum(0))[start]]
