"""The FLOPs of a user's update, without slowing the update down to count them."""

from typing import Any
from weakref import WeakKeyDictionary

import torch

from fedpersonal.clients.method import ClientMethod
from fedpersonal.learning.examples import TrainRows
from fedpersonal.learning.flops import count_flops
from fedpersonal.learning.learner import Learner, Tensors

_PROBE_ROWS = 2  # BatchNorm needs two

_unit_costs: WeakKeyDictionary[Learner, dict[Any, tuple[int, int, int]]] = WeakKeyDictionary()


class UpdateCost:
    """Three small updates, counted once, give a fixed cost and that of each kind of row."""

    def __init__(self, method: ClientMethod[Any], shared: Tensors) -> None:
        self._method, self._shared = method, shared
        self._known = _unit_costs.setdefault(method.learner, {})
        self._key = method.settings.model_dump_json(), method.settings.phase(method.round)

    def __call__(self, rows: TrainRows) -> int:
        if self._key not in self._known:
            few, many = _PROBE_ROWS, 2 * _PROBE_ROWS
            base = self._probe(rows, few, few)
            per_support = (self._probe(rows, many, few) - base) // few
            per_query = (self._probe(rows, few, many) - base) // few
            self._known[self._key] = per_support, per_query, base - few * (per_support + per_query)
        per_support, per_query, fixed = self._known[self._key]
        support, query = self._method.rows_per_pass(rows)
        return per_support * support + per_query * query + fixed

    def _probe(self, rows: TrainRows, support: int, query: int) -> int:
        device = next(iter(self._shared.values())).device
        repeated = rows.all[torch.arange(support + query) % len(rows.all)].to(device)
        method = self._method.with_batch_size(len(repeated))
        weights = method.learner.working_copy(self._shared)
        return count_flops(
            lambda: method.update(weights, TrainRows(repeated, support), torch.Generator())
        )
