"""The FLOPs of a user's update, without slowing the update down to count them."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any
from weakref import WeakKeyDictionary

import torch

from fedpersonal.clients.method import ClientMethod
from fedpersonal.clients.store import Store
from fedpersonal.core.examples import TrainRows
from fedpersonal.core.flops import count_flops
from fedpersonal.core.learner import Learner, Tensors

_PROBE_ROWS = 2  # BatchNorm needs two

_unit_costs: WeakKeyDictionary[Learner, dict[Any, list[int]]] = WeakKeyDictionary()


class UpdateCost:
    """Three small updates, counted once, give a fixed cost and that of each kind of row."""

    def __init__(
        self, method: ClientMethod[Any], shared: Tensors, store: Callable[[], Store]
    ) -> None:
        self._method, self._shared, self._store = method, shared, store
        self._known = _unit_costs.setdefault(method.learner, {})
        self._key = method.settings.model_dump_json(), method.settings.phase(method.round)

    def __call__(self, rows: TrainRows) -> int:
        if self._key not in self._known:
            self._known[self._key] = self._stored_costs(rows)
        per_support, per_query, fixed = self._known[self._key]
        support, query = self._method.rows_per_pass(rows)
        return per_support * support + per_query * query + fixed

    def _stored_costs(self, rows: TrainRows) -> list[int]:
        """Counting takes seconds, and a real node has a new process for every message."""
        store, phase = self._store(), self._key[1]
        with suppress(LookupError):
            return store.get("flops", phase)["costs"].tolist()
        few, many = _PROBE_ROWS, 2 * _PROBE_ROWS
        base = self._probe(rows, few, few)
        per_support = (self._probe(rows, many, few) - base) // few
        per_query = (self._probe(rows, few, many) - base) // few
        costs = [per_support, per_query, base - few * (per_support + per_query)]
        store.put("flops", phase, {"costs": torch.tensor(costs)})
        return costs

    def _probe(self, rows: TrainRows, support: int, query: int) -> int:
        device = next(iter(self._shared.values())).device
        repeated = rows.all[torch.arange(support + query) % len(rows.all)].to(device)
        method = self._method.with_batch_size(len(repeated))
        weights = method.learner.working_copy(self._shared)
        return count_flops(
            lambda: method.update(weights, TrainRows(repeated, support), torch.Generator())
        )
