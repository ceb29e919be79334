"""The FLOPs of a user's update, without slowing the update down to count them."""

from typing import Any
from weakref import WeakKeyDictionary

import torch

from fedpersonal.clients.method import ClientMethod
from fedpersonal.learning.examples import TrainRows
from fedpersonal.learning.flops import count_flops
from fedpersonal.learning.learner import Learner, Tensors

_PROBE_ROWS = 2  # BatchNorm needs two

_unit_costs: WeakKeyDictionary[Learner, dict[Any, tuple[int, int]]] = WeakKeyDictionary()


def update_flops(method: ClientMethod[Any], shared: Tensors, rows: TrainRows) -> int:
    """Two small updates, counted once, give the cost of a support row and of a query row."""
    known = _unit_costs.setdefault(method.learner, {})
    key = (method.settings.model_dump_json(), method.settings.phase(method.round))
    if key not in known:
        even, uneven = (_probe(method, shared, rows, factor * _PROBE_ROWS) for factor in (1, 2))
        per_support = (uneven - even) // _PROBE_ROWS
        known[key] = per_support, even // _PROBE_ROWS - per_support
    (per_support, per_query), (support, query) = known[key], method.rows_per_pass(rows)
    return per_support * support + per_query * query


def _probe(method: ClientMethod[Any], shared: Tensors, rows: TrainRows, support: int) -> int:
    repeated = rows.all[torch.arange(support + _PROBE_ROWS) % len(rows.all)]
    whole_batches = method.with_batch_size(len(repeated))
    weights = method.learner.working_copy(shared)
    return count_flops(
        lambda: whole_batches.update(weights, TrainRows(repeated, support), torch.Generator())
    )
