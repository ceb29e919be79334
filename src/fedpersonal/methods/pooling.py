"""Baselines that pool all train rows, through the same messages and consent as any borrowing."""

from typing import ClassVar

from fedpersonal.core.examples import Examples
from fedpersonal.core.tensors import Tensors, check_like
from fedpersonal.errors import ABSENCES, MethodFailedError, RunFailedError
from fedpersonal.methods.base import Client
from fedpersonal.methods.exchange import Call, ExchangeMethod, Federation, Skip, task


class Pooling(ExchangeMethod):
    """The first training user with consent receives the pool, and trains the model for all."""

    shares_samples: ClassVar[bool] = True

    def train_pooled(self, client: Client, rows: Examples) -> Tensors:
        raise NotImplementedError

    def prepare(self, federation: Federation, shared: Tensors) -> Tensors:
        everyone = federation.training_users
        host = next(filter(federation.consents, everyone), None)
        if host is None:
            raise MethodFailedError(f"{self.label}: no node allows sharing samples")
        federation.call("pool", [], shared)  # no row moves if no message could hold the model
        federation.relay({host: {u: range(federation.info(u).train_rows) for u in everyone}})
        check = (lambda pooled: check_like(pooled, shared)) if shared else None
        (result,) = federation.call("pool", [Call(host, check=check)], shared)
        if reason := result.error or result.note:
            kind = RunFailedError if reason in ABSENCES else MethodFailedError
            raise kind(f"{self.label}: {host} trained no model: {reason}")
        return result.tensors

    @task("pool")
    def pool(self, client: Client, payload: Tensors) -> Tensors:
        """On delivered rows alone: the host's own come that way too, under its node's cap."""
        if client.borrowed is None:
            raise Skip("no sample came")
        return self.train_pooled(client, client.borrowed)
