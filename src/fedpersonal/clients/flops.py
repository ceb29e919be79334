"""The FLOPs of a user's update, without slowing the update down to count them."""

from collections.abc import Callable
from contextlib import suppress
from weakref import WeakKeyDictionary

import torch
from torch import nn

from fedpersonal.clients.store import Store
from fedpersonal.core.examples import TrainRows
from fedpersonal.core.flops import count_flops
from fedpersonal.methods.base import Client, Method

_PROBE_ROWS = 2  # BatchNorm needs two

_unit_costs: WeakKeyDictionary[nn.Module, dict[tuple[str, str], list[int]]] = WeakKeyDictionary()


class UpdateCost:
    """Three small updates, counted once, give a fixed cost and that of each kind of row.

    `client` makes a lone user's Client for any rows.
    """

    def __init__(
        self,
        method: Method,
        module: nn.Module,
        server_round: int,
        client: Callable[[TrainRows], Client],
        store: Callable[[], Store],
    ) -> None:
        self._method, self._round, self._client, self._store = method, server_round, client, store
        self._known = _unit_costs.setdefault(module, {})
        self._key = method.model_dump_json(), method.phase(server_round)

    def __call__(self, rows: TrainRows) -> int:
        if self._key not in self._known:
            self._known[self._key] = self._stored_costs(rows)
        per_support, per_query, fixed = self._known[self._key]
        support, query = self._method.rows_per_pass(rows, self._round)
        return max(per_support * support + per_query * query + fixed, 0)

    def _stored_costs(self, rows: TrainRows) -> list[int]:
        """Counting takes seconds, and a real node has a new process for every message."""
        store, phase = self._store(), self._key[1]
        with suppress(LookupError):
            return store.get("flops", phase)["costs"].tolist()
        few, many, costs = _PROBE_ROWS, 2 * _PROBE_ROWS, [0, 0, 0]
        with suppress(Exception):  # an update that needs more rows shows no FLOPs, but still trains
            base = self._probe(rows, few, few)
            per_support = (self._probe(rows, many, few) - base) // few
            per_query = (self._probe(rows, few, many) - base) // few
            costs = [per_support, per_query, base - few * (per_support + per_query)]
        store.put("flops", phase, {"costs": torch.tensor(costs)})
        return costs

    def _probe(self, rows: TrainRows, support: int, query: int) -> int:
        repeated = rows.all[torch.arange(support + query) % len(rows.all)]
        method = self._method.model_copy(update={"batch_size": len(repeated)})
        client = self._client(TrainRows(repeated, support))
        return count_flops(lambda: method.client_update(client))
