"""AdvPL under an epsilon: what the server charges, and what a user gives for it.

One row of a user is in three releases: the user's selector, its scores for the selectors of
others, and its noised copy. The node draws the noise of each once and keeps the answer, so a
question that is asked again tells nothing new.
"""

import hashlib
import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from fedpersonal.core.examples import Examples
from fedpersonal.core.seeding import derive_seed
from fedpersonal.core.tensors import Tensors
from fedpersonal.methods.advpl.selectors import Selector
from fedpersonal.methods.base import Client, UserStore
from fedpersonal.methods.exchange import NOISE_SEED, NOISED_ROWS, Call, Federation, Skip
from fedpersonal.privacy import local
from fedpersonal.privacy.clipping import Clip
from fedpersonal.privacy.dp_sgd import DPSGD
from fedpersonal.privacy.noise import Noise
from fedpersonal.privacy.settings import refusal
from fedpersonal.schema import Role, Schema

OFFER, SELECTOR, SCORES = "offer", "private selector", "private scores"
FIRST_NORM = 1.0


def check_rows(schema: Schema) -> None:
    if not schema.rows_are_apart:
        raise refusal(
            "one row of this data may be in the inputs of others, as a lag or a token of their "
            "context, so noise on each sample would not hide it; use a method that borrows nothing"
        )
    if schema.fields or schema.base or schema.dense_width < math.prod(schema.input_shape):
        raise refusal(
            "the noise on a sample is for one tensor of numbers or tokens, and these rows have "
            "ids, text or several inputs; use a method that borrows nothing"
        )


def open_offers(federation: Federation, share: float, selector_steps: int, askers: int) -> None:
    """Charges `share` of the method's budget, and tells each user how much noise that buys.

    `askers` is the most users who ask any one neighbour. A selector without steps reads no row.
    """
    budget = federation.budget
    assert budget
    privacy, wanted = budget.settings, {"samples": ("noised copies of rows", 1.0, 1)}
    if selector_steps:
        rate = privacy.sampling_rate or 1
        wanted["scores"] = "scores of rows", 1.0, max(askers, 1)
        wanted["selector"] = "gradients of rows for a selector", rate, selector_steps
    releases = {
        key: budget.plan(
            what, share / len(wanted), rate, steps, noised_by="nodes", sampled_by="nodes"
        )
        for key, (what, rate, steps) in wanted.items()
    }
    # Unseeded, only one attempt may hand out the terms. A node that has lost them then refuses.
    paid = [budget.spend(release, release.steps) for release in releases.values()]
    if not all(paid):
        return
    terms = {key: release.noise_multiplier for key, release in releases.items()}
    terms |= {"askers": askers, "rate": privacy.sampling_rate or 1, "norm": privacy.clip_norm or 0}
    payload = {key: torch.tensor(value, dtype=torch.float64) for key, value in terms.items()}
    seeds = {user: budget.seed(federation.seed, OFFER, user) for user in federation.users}
    calls = [
        Call(user, payload | ({NOISE_SEED: torch.tensor(seed)} if seed else {}))
        for user, seed in seeds.items()
    ]
    for call, result in zip(calls, federation.call(OFFER, calls), strict=True):
        if result.error and result.error not in (notes := federation.record(call.user).notes):
            notes.append(result.error)


def make_offer(client: Client, terms: Tensors, slots: int, input_norm: float | None) -> None:
    """Fills the user's slots, and keeps their noised copies for the server to fetch from."""
    store, rows, schema = _store(client), client.rows.all, client.schema
    check_rows(schema)
    if not (schema.task.reads_tokens or rows.inputs.is_floating_point()):
        raise refusal("the noise on a sample is for numbers or tokens, and these inputs are ids")
    if store.has(OFFER):
        return
    if client.role is Role.TRAINING:
        noise = _noise(terms, "samples")
        drawn = local.draw_slots(len(rows), slots, noise).to(rows.inputs.device)
        usual = math.sqrt(math.prod(schema.input_shape))
        encoding = local.RowEncoding(schema, input_norm or usual)
        encoded = encoding.encode(rows[drawn[drawn >= 0]])
        filled = {name: local.in_slots(values, drawn) for name, values in encoded.items()}
        copies = encoding.decode(noise.added(filled, float(terms["samples"])))
        store.put(NOISED_ROWS, {"inputs": copies.inputs, "targets": copies.targets})
        terms = terms | {"slots": drawn}
    store.put(OFFER, terms)


@dataclass(frozen=True)
class Offer:
    """A user's terms and slots, as `make_offer` left them on its node."""

    store: UserStore
    terms: Tensors

    @classmethod
    def of(cls, client: Client) -> "Offer":
        if not (store := _store(client)).has(OFFER):
            raise Skip("its node no longer has its noise, and new noise would cost more privacy")
        return cls(store, store.get(OFFER))

    def selector(self, selector: Selector, rows: Examples) -> Tensors:
        """However few the rows are, since a refusal would tell their number."""
        if not selector.private_steps:
            return {}
        if not self.store.has(SELECTOR):
            noise, norm = _noise(self.terms, SELECTOR), float(self.terms["norm"])
            multiplier, rate = float(self.terms["selector"]), float(self.terms["rate"])
            clip = Clip(norm or FIRST_NORM, adapts=not norm)
            # From a known seed, one more row would change how all after it are corrupted.
            torch.manual_seed(noise.seed())
            selector.fit_privately(rows, lambda steps: DPSGD(multiplier, rate, steps, clip, noise))
            self.store.put(SELECTOR, selector.shared_tensors())
        return self.store.get(SELECTOR)

    def scores(
        self, selector: Tensors, rows: Examples, score: Callable[[Examples], Tensor]
    ) -> Tensor:
        """One for each slot, for no more selectors than the budget has paid for."""
        slots = self.terms["slots"]
        if "scores" not in self.terms:
            return torch.ones(len(slots))
        given, key = self.store.get(SCORES) if self.store.has(SCORES) else {}, _digest(selector)
        if key not in given:
            if len(given) >= self.terms["askers"]:
                raise Skip("it has given all the scores that the budget paid for")
            own = local.bounded_scores(score(rows[slots[slots >= 0]])).to(slots.device)
            deviation, noise = float(self.terms["scores"]), _noise(self.terms, SCORES, key)
            noisy = noise.added({key: local.in_slots(own, slots)}, deviation)[key]
            given[key] = local.estimated_scores(noisy, deviation)
            self.store.put(SCORES, given)
        return given[key]


def _store(client: Client) -> UserStore:
    if client.store is None:
        raise Skip("this run has no `privacy.epsilon`")
    return client.store


def _noise(terms: Tensors, *purpose: str) -> Noise:
    return Noise(derive_seed(int(terms[NOISE_SEED]), *purpose) if NOISE_SEED in terms else None)


def _digest(tensors: Tensors) -> str:
    values = (tensors[name].cpu().numpy().tobytes() for name in sorted(tensors))
    return hashlib.sha256(b"".join(values)).hexdigest()
