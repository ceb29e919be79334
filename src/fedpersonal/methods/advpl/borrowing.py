"""The exchange in which users borrow samples, whatever selector scores them."""

from collections import Counter
from collections.abc import Hashable, Sequence
from functools import partial
from typing import Annotated, Any, ClassVar, Literal

import torch
from pydantic import Field, field_validator
from torch import Tensor

from fedpersonal.core.examples import Examples
from fedpersonal.core.seeding import derive_seed, sample_cohort
from fedpersonal.core.tensors import Tensors, check_like, packed_bytes, under_prefix, with_prefix
from fedpersonal.errors import BadInputError
from fedpersonal.methods.advpl import offers
from fedpersonal.methods.advpl.cache import cached
from fedpersonal.methods.advpl.selectors import Selector, pick, usefulness
from fedpersonal.methods.advpl.stages import PL
from fedpersonal.methods.advpl.trainer import Adversary, Trainer
from fedpersonal.methods.base import Client
from fedpersonal.methods.exchange import (
    Call,
    Federation,
    Result,
    Skip,
    task,
)
from fedpersonal.metrics import area_under_curve
from fedpersonal.privacy.settings import PrivacySettings
from fedpersonal.schema import Role, Schema
from fedpersonal.settings import Count, Positive, Share

MIN_SELECTOR_ROWS = 4
DEFAULT_OFFERED_ROWS = 100
# The prefixes of a selector's tensors, and of those of its user's model where that goes with it.
SELECTOR, MODEL = "selector/", "model/"

Pick = Literal["diverse", "top", "random"]
OpenShare = Annotated[float, Field(gt=0, lt=1)]
# The hash of a method's settings names a node's state, so a key that is not set must not show.
_OMITTED = Field(exclude_if=lambda value: value is None)


class Borrowing(PL):
    """The server sees selectors and scores, and of the samples only those that it picks."""

    shares_samples: ClassVar[bool] = True
    is_floor: ClassVar[bool] = False
    # Whether borrowed rows are a task with a head of its own.
    second_head: ClassVar[bool] = False

    budget: Count = 1000
    """The most samples that a user borrows."""
    threshold: Share = 0.0
    """The paper's tau: a sample's similarity must be above it."""
    band: Annotated[list[Share], Field(min_length=2, max_length=2)] | None = None
    """A sample's similarity must also lie within `[lowest, highest]`."""
    neighbours: Any = "all"
    """Who is asked: `all` training users, so many drawn for each user, or a list of ids."""
    pick: Pick = "top"
    """How samples are picked by their scores: the `top` ones, at `random`, or at random in a way
    that favours high scores and `diverse` samples."""
    own_share: OpenShare = 0.3
    """The share of the user's own rows in each batch of the main stage."""
    offered_rows: Annotated[Count | None, _OMITTED] = None
    """With `privacy.epsilon`, how many rows each neighbour scores and offers; 100 by default."""
    input_norm: Annotated[Positive | None, _OMITTED] = None
    """With `privacy.epsilon`, the length to which a sample's inputs are clipped before their
    noise. By default it is the root of their number."""

    def new_selector(self, schema: Schema) -> Selector:
        raise NotImplementedError

    @property
    def selector_key(self) -> Hashable:
        """Trials with the same key share their selectors and scores. Cheap ones have none."""
        return None

    def new_adversary(self) -> Adversary | None:
        return None

    @property
    def sends_model(self) -> bool:
        return False

    @property
    def slots(self) -> int:
        return self.offered_rows or DEFAULT_OFFERED_ROWS

    @property
    def privacy_weight(self) -> float:
        return 1.0

    @property
    def rounds_share(self) -> float:
        return 0.5 if self.start else 0.0

    def why_no_epsilon(self, privacy: PrivacySettings) -> str | None:
        if privacy.unit != "row":
            return (
                "each selector and sample comes from one user, so noise that hid whole users would "
                "leave nothing of it; set `privacy.unit: row` to protect single rows"
            )
        if self.sends_model:
            return "`usefulness` sends a model that was trained without noise; remove it"
        return None

    # On the nodes

    @task("selector")
    def fit_selector(self, client: Client, payload: Tensors) -> Tensors:
        """Step 1. The scores of the user's validation rows show how well the selector works."""
        own = client.rows.all
        if len(own) < MIN_SELECTOR_ROWS:
            raise Skip("too few rows to learn a selector from")

        def fit() -> Tensors:
            selector = self._selector(client, {})
            selector.fit(_compared(client.schema, own))
            scores = _scores(selector, client, validation)
            return with_prefix(SELECTOR, selector.shared_tensors()) | {"scores": scores}

        validation = client.validation or own[:0]
        rows = own.inputs, own.targets, validation.inputs, validation.targets
        sent = cached(client.learner.network, self.selector_key, rows, fit)
        if self.sends_model:
            sent |= with_prefix(MODEL, next(self.personalize(client)))
        return sent | {"scores": _useful(sent["scores"], client, sent, validation)}

    @task("scores")
    def score_rows(self, client: Client, payload: Tensors) -> Tensors:
        """Step 2."""
        rows = client.rows.all
        if client.role is not Role.TRAINING:
            raise Skip("only training users offer rows")
        if not rows:
            raise Skip("it has no train rows")

        def score() -> Tensors:
            return {"scores": _scores(self._selector(client, payload), client, rows)}

        inputs = rows.inputs, rows.targets, *under_prefix(SELECTOR, payload).values()
        scores = cached(client.learner.network, self.selector_key, inputs, score, draws=False)[
            "scores"
        ]
        return {"scores": _useful(scores, client, payload, rows)}

    @task(offers.OFFER, noised=True)
    def make_offer(self, client: Client, payload: Tensors) -> Tensors:
        """Under an epsilon, before step 1."""
        offers.make_offer(client, payload, self.slots, self.input_norm)
        return {}

    @task(offers.SELECTOR, noised=True)
    def fit_selector_privately(self, client: Client, payload: Tensors) -> Tensors:
        fitted = offers.Offer.of(client).selector(self._selector(client, {}), client.rows.all)
        return with_prefix(SELECTOR, fitted) | {"scores": torch.empty(0, 2)}

    @task(offers.SCORES, noised=True)
    def score_rows_privately(self, client: Client, payload: Tensors) -> Tensors:
        """A second score would cost as much as the first, so the one that picks stands for both."""
        selector, column = self._selector(client, payload), int(self.pick == "diverse")
        scores = offers.Offer.of(client).scores(
            payload, client.rows.all, lambda rows: _scores(selector, client, rows)[:, column]
        )
        return {"scores": scores[:, None].repeat(1, 2)}

    def _selector(self, client: Client, payload: Tensors) -> Selector:
        selector = self.new_selector(client.schema).to(client.rows.all.inputs.device)
        selector.load_state_dict(under_prefix(SELECTOR, payload), strict=False)
        return selector

    def train_jointly(self, trainer: Trainer, own: Examples, borrowed: Examples) -> None:
        steps, rate, adversary = self.joint_steps, self.rate, self.new_adversary()
        trainer.train_jointly(
            own, borrowed, steps, rate, self.own_share, adversary, self.second_head
        )

    # On the server

    def exchange(self, federation: Federation, users: Sequence[str], shared: Tensors) -> None:
        if private := federation.budget is not None:
            self._open_offers(federation)
        selectors = self._fetch_selectors(federation, users, shared if self.sends_model else {})
        own_scores = {user: tensors.pop("scores") for user, tensors in selectors.items()}
        pairs = [(user, giver) for user in selectors for giver in self._asked(federation, user)]
        calls = []
        for user, giver in pairs:
            rows = self.slots if private else federation.info(giver).train_rows
            calls.append(_call(giver, selectors[user], {"scores": torch.empty(rows, 2)}))
        results = federation.call(offers.SCORES if private else "scores", calls)
        given: dict[str, dict[str, Result]] = {user: {} for user in selectors}
        for (user, giver), result in zip(pairs, results, strict=True):
            given[user][giver] = result
        federation.relay({u: self._choose(federation, u, own_scores[u], given[u]) for u in given})

    def _open_offers(self, federation: Federation) -> None:
        offers.check_rows(federation.schema)
        asked = Counter(g for user in federation.users for g in self._asked(federation, user))
        steps, askers = self._blank(federation).private_steps, max(asked.values(), default=0)
        offers.open_offers(federation, 1 - self.rounds_share, steps, askers)

    def _blank(self, federation: Federation) -> Selector:
        with torch.device("meta"):  # for the shapes alone
            return self.new_selector(federation.schema)

    def _fetch_selectors(
        self, federation: Federation, users: Sequence[str], model: Tensors
    ) -> dict[str, Tensors]:
        blank, private = self._blank(federation).shared_tensors(), federation.budget is not None
        calls, selectors = [], {}
        for user in users:
            like = with_prefix(SELECTOR, blank) | with_prefix(MODEL, model)
            like["scores"] = torch.empty(0 if private else federation.info(user).validation_rows, 2)
            calls.append(_call(user, None, like))
        results = federation.call(offers.SELECTOR if private else "selector", calls, model)
        for user, result in zip(users, results, strict=True):
            if reason := result.error or result.note:
                federation.record(user).notes.append(f"trained alone: {reason}")
            else:
                selectors[user] = result.tensors
        return selectors

    def _asked(self, federation: Federation, user: str) -> list[str]:
        """Only training users offer rows: the others' come from validation and test pools."""
        wanted, everyone = self.neighbours, federation.training_users
        if isinstance(wanted, int):
            seed = derive_seed(federation.seed, "neighbours", user)
            drawn = sample_cohort(everyone, wanted + 1, seed, 0)
            left_out = user if user in drawn or len(drawn) <= wanted else drawn[seed % len(drawn)]
            return [other for other in drawn if other != left_out]
        if isinstance(wanted, list):
            self.check_users(everyone)
            everyone = sorted(set(wanted))
        return [other for other in everyone if other != user]

    def _choose(
        self, federation: Federation, user: str, own: Tensor, given: dict[str, Result]
    ) -> dict[str, list[int]]:
        """Step 3: by giver, the rows that this user is to borrow."""
        record = federation.record(user)
        offered = {giver: each.tensors["scores"] for giver, each in given.items() if each.tensors}
        silent = Counter(each.error or each.note for each in given.values() if not each.tensors)
        record.notes += [f"{n} neighbours offered nothing: {why}" for why, n in silent.items()]
        if not offered:
            record.notes.append("trained alone: no neighbour offered a sample")
            return {}
        scores = torch.cat(list(offered.values()))
        similarity, (low, high) = scores[:, 0], self.band or (0, 1)
        if len(own):
            record.auc = area_under_curve(own[:, 0], similarity)
        eligible = (similarity > self.threshold) & (similarity >= low) & (similarity <= high)
        if not eligible.any():
            band = " and in the band" if self.band else ""
            record.notes.append(f"trained alone: no sample scored above the threshold{band}")
        generator = torch.Generator().manual_seed(derive_seed(federation.seed, "pick", user))
        chosen = torch.zeros_like(eligible)
        chosen[pick(scores, eligible, self.budget, self.pick, generator)] = True
        by_giver = zip(offered, chosen.split([len(part) for part in offered.values()]), strict=True)
        return {giver: rows.nonzero()[:, 0].tolist() for giver, rows in by_giver}

    def check_users(self, training_users: Sequence[str]) -> None:
        listed = self.neighbours if isinstance(self.neighbours, list) else ()
        if strangers := set(listed) - set(training_users):
            raise BadInputError(
                f"methods.{self.label}.neighbours: no training user is called {min(strangers)!r}; "
                f"one is called {training_users[0]!r}"
            )

    @field_validator("neighbours")
    @classmethod
    def _check_neighbours(cls, given: Any) -> Any:
        listed = isinstance(given, list) and given and all(isinstance(x, str) for x in given)
        if not (given == "all" or listed or (type(given) is int and given > 0)):
            raise ValueError(
                f"must be `all`, a number or a list of users' ids, but it is {given!r:.80}"
            )
        return given

    @field_validator("band")
    @classmethod
    def _check_band(cls, band: list[float] | None) -> list[float] | None:
        if band and band[0] >= band[1]:
            raise ValueError(f"must be [lowest, highest], but it is {band}")
        return band


def _compared(schema: Schema, rows: Examples) -> Examples:
    """Of tokens with further inputs, such as a mask, a selector reads the tokens alone."""
    if not (schema.task.reads_tokens and schema.fields):
        return rows
    return rows.with_inputs(rows.inputs[:, : schema.fields[0].shape[0]].long())


def _scores(selector: Selector, client: Client, rows: Examples) -> Tensor:
    if not rows:
        return torch.empty(0, 2)
    with torch.no_grad():
        scores: Tensor = selector.eval()(_compared(client.schema, rows)).float()
    return scores


def _useful(scores: Tensor, client: Client, sent: Tensors, rows: Examples) -> Tensor:
    model = under_prefix(MODEL, sent)
    return usefulness(scores, client.learner, model, rows) if model and rows else scores


def _call(user: str, payload: Tensors | None, reply: Tensors) -> Call:
    return Call(user, payload, packed_bytes(reply), partial(check_like, expected=reply))
