"""A node's side of AdvPL's phases. Only `test` reads a test row, and only `fetch` sends a row."""

import math
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from flwr.app import RecordDict
from torch import nn

from fedpersonal import errands, protocol
from fedpersonal.clients.consent import NO_EXPORT
from fedpersonal.clients.groups import seed_globally
from fedpersonal.clients.node import Node
from fedpersonal.clients.store import Store
from fedpersonal.config.registry import METHODS
from fedpersonal.core.examples import Examples
from fedpersonal.core.learner import Tensors, all_finite, score, with_prefix
from fedpersonal.core.personal import predict
from fedpersonal.core.seeding import derive_seed
from fedpersonal.errands import Errand, Errands, Receipt, Receipts
from fedpersonal.models.selectors import Selector
from fedpersonal.protocol import NO_ROWS
from fedpersonal.schema import Role

MIN_SELECTOR_ROWS = 4
NO_CONSENT = "its node does not allow sharing"

Outcome = tuple[Receipt, Tensors]


class ErrandWork:
    """One message's errands. Each handler takes an errand and what it encloses."""

    def __init__(self, node: Node, content: RecordDict) -> None:
        self._node, self._request = node, protocol.read_body(content, Errands)
        method = self._request.method
        tensors = protocol.read_tensors(content)
        self._enclosed = protocol.by_number({k: t.to(node.device) for k, t in tensors.items()})
        self._method: Any = METHODS[method.name].load("clients")(
            method, node.learner.module, node.schema
        )
        self._store = Store(node, self._request)
        self._user = cache(lambda name: node.load_user(name).to(node.device))
        self._roles = {user.id: user.role for user in node.users()}
        self._selectors: dict[int | None, Selector] = {}

    def answer(self, handler: Callable[["ErrandWork", Errand, Tensors], Outcome]) -> RecordDict:
        receipts, device = [], self._node.device
        tensors: Tensors = {}
        with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
            for position, errand in enumerate(self._request.errands):
                try:
                    if errand.user not in self._roles:
                        raise LookupError("this node does not host it")
                    receipt, own = handler(self, errand, self._enclosed.get(errand.enclosure, {}))
                except Exception as error:
                    receipt, own = Receipt(error=f"{type(error).__name__}: {error}"), {}
                receipts.append(receipt)
                tensors |= with_prefix(f"{position}/", {k: t.clone() for k, t in own.items()})
        return protocol.write(Receipts(receipts=receipts), protocol.pack(tensors))

    def describe(self, errand: Errand, shared: Tensors) -> Outcome:
        own, validation = self._own_rows(errand.user)
        if not self._node.consent.given:
            return Receipt(note=NO_CONSENT), {}
        if len(own) < MIN_SELECTOR_ROWS:
            return Receipt(note="too few rows to learn a selector from"), {}
        self._seed("selector", errand.user)
        selector = self._method.fitted_selector(shared, own, validation)
        profile = with_prefix(errands.PROFILE, _finite(selector.profile()))
        return Receipt(), profile | {errands.OWN_SCORES: _scores(selector, validation)}

    def score(self, errand: Errand, profile: Tensors) -> Outcome:
        rows = self._user(errand.user).train.all
        if reason := self._why_no_offer(errand.user):
            return Receipt(note=reason), {}
        if errand.enclosure not in self._selectors:
            selector = self._method.selector().to(self._node.device)
            selector.load_profile(profile)
            self._selectors = {errand.enclosure: selector}
        return Receipt(), _finite({"scores": _scores(self._selectors[errand.enclosure], rows)})

    def fetch(self, errand: Errand, _: Tensors) -> Outcome:
        if reason := self._why_no_offer(errand.user):
            return Receipt(note=reason), {}
        rows = self._user(errand.user).train.all[torch.tensor(errand.rows, dtype=torch.long)]
        rows = rows[self._node.consent.release(rows).nonzero()[:, 0]]
        note = "its node has reached its cap" if len(rows) < len(errand.rows) else ""
        return Receipt(note=note), {"inputs": rows.inputs, "targets": rows.targets}

    def deliver(self, errand: Errand, samples: Tensors) -> Outcome:
        self._store.put(f"samples {errand.parts}", errand.user, samples)
        return Receipt(), {}

    def pool(self, errand: Errand, shared: Tensors) -> Outcome:
        """On delivered rows alone: the keeper's own come that way too, under its cap."""
        rows = self._borrowed(errand)
        if rows is None:
            return Receipt(note="no sample came"), {}
        self._seed("pool", errand.user)
        pooled = _finite(self._method.pool(shared, rows))
        self._give_back(errand)
        return Receipt(), pooled

    def personalize(self, errand: Errand, shared: Tensors) -> Outcome:
        (own, validation), borrowed = self._own_rows(errand.user), self._borrowed(errand)

        def trained(own: Examples, validation: Examples) -> Tensors:
            self._seed("personal", errand.user)
            return (
                _finite(self._method.train(shared, own, validation, borrowed)) if len(own) else {}
            )

        kept = trained(own, validation)
        value = self._score(self._method.model(shared, kept), validation)
        if self._request.refit and self._method.refits and len(validation):
            kept = trained(Examples.joined([own, validation]), validation[:0])
        self._store.put("model", errand.user, kept)
        if self._node.folder:
            self._store.keep_model(errand.user, self._method.model(shared, kept).state_dict())
        self._give_back(errand)
        note = "" if len(own) else "it has no train rows, so it keeps the model that it was sent"
        return Receipt(note=note, score=value, examples=len(validation)), {}

    def test(self, errand: Errand, shared: Tensors) -> Outcome:
        rows = self._user(errand.user).held_out
        value = self._score(self._kept_model(errand, shared), rows)
        return Receipt(note="" if len(rows) else NO_ROWS, score=value, examples=len(rows)), {}

    def export(self, errand: Errand, shared: Tensors) -> Outcome:
        if not self._node.consent.exports:
            raise PermissionError(NO_EXPORT)
        return Receipt(), self._kept_model(errand, shared).state_dict()

    def forget(self, errand: Errand, _: Tensors) -> Outcome:
        self._store.remove("model", errand.user)
        return Receipt(), {}

    def _why_no_offer(self, user: str) -> str:
        if not self._node.consent.given:
            return NO_CONSENT
        if self._roles[user] is not Role.TRAINING:
            return "only training users offer rows"
        return "" if len(self._user(user).train.all) else "it has no train rows"

    def _own_rows(self, name: str) -> tuple[Examples, Examples]:
        user = self._user(name)
        return user.train.all, user.train.all[:0] if user.validation is None else user.validation

    def _borrowed(self, errand: Errand) -> Examples | None:
        parts = [
            Examples(**self._store.get(f"samples {part}", errand.user))
            for part in range(errand.parts)
        ]
        return Examples.joined(parts).to(self._node.device) if parts else None

    def _give_back(self, errand: Errand) -> None:
        """Others' samples stay no longer than they are needed."""
        for part in range(errand.parts):
            self._store.remove(f"samples {part}", errand.user)

    def _kept_model(self, errand: Errand, shared: Tensors) -> nn.Module:
        kept = self._store.get("model", errand.user)
        model: nn.Module = self._method.model(
            shared, {k: t.to(self._node.device) for k, t in kept.items()}
        )
        return model

    def _score(self, model: nn.Module, rows: Examples) -> float | None:
        if not len(rows):
            return None
        value = score(self._node.schema.task, predict(model, rows.inputs), rows.targets)
        if not math.isfinite(value):
            raise FloatingPointError("its score is not finite; try a lower rate")
        return value * self._node.schema.unit

    def _seed(self, purpose: str, user: str) -> None:
        seed_globally(derive_seed(self._request.seed, purpose, user), self._node.device)


def _scores(selector: Selector, rows: Examples) -> torch.Tensor:
    with torch.no_grad():
        scores: torch.Tensor = selector.eval()(rows) if len(rows) else torch.empty(0, 2)
    return scores.float()


def _finite(tensors: Tensors) -> Tensors:
    if not all_finite(tensors):
        raise FloatingPointError("its result is not finite; try a lower rate")
    return tensors


def _answer(handler: Any, node: Node, content: RecordDict) -> RecordDict:
    return ErrandWork(node, content).answer(handler)


HANDLERS = {
    message_type: partial(_answer, handler)
    for message_type, handler in {
        errands.DESCRIBE: ErrandWork.describe,
        errands.SCORE: ErrandWork.score,
        errands.FETCH: ErrandWork.fetch,
        errands.DELIVER: ErrandWork.deliver,
        errands.POOL: ErrandWork.pool,
        errands.PERSONALIZE: ErrandWork.personalize,
        errands.TEST: ErrandWork.test,
        errands.EXPORT: ErrandWork.export,
        errands.FORGET: ErrandWork.forget,
    }.items()
}
