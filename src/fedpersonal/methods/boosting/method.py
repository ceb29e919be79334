"""`boosting` as a Method: the order of its rounds, and each user's model."""

from typing import Annotated, Any, ClassVar

import torch
from pydantic import Field

from fedpersonal.core.seeding import derive_seed
from fedpersonal.core.tensors import Tensors
from fedpersonal.methods.boosting.sums import (
    MIN_PROFILED_ROWS,
    cohort_sums,
    lag_moments,
    profiles,
    row_weights,
)
from fedpersonal.methods.boosting.trees import Ensemble
from fedpersonal.methods.exchange import (
    UNREFITTED,
    Cohort,
    CohortMethod,
    Federation,
    cohort_task,
    some_users,
)
from fedpersonal.methods.mixed.basis import histograms
from fedpersonal.methods.mixed.effects import batches, posterior
from fedpersonal.models.boosting import BoostedTrees
from fedpersonal.privacy.settings import PrivacySettings
from fedpersonal.settings import Count, Positive

# Growing ends after this many rounds' trees that gain nothing on validation rows.
PATIENCE = 8


class Boosting(CohortMethod):
    """Gradient-boosted trees from summed histograms, and for each user an intercept.

    A level of a tree takes a round, so trees overlap: in each round some are begun, all that are
    growing gain a level, and the oldest get their leaves.
    """

    reads_tokens: ClassVar[bool | None] = False
    shrinks: ClassVar[bool] = True
    tuned: ClassVar[tuple[str, ...]] = ("rate",)

    steps: Count = 48
    """At most this many rounds of sums. They end earlier if validation rows no longer gain."""
    trees: Count = 4
    """How many trees are begun in each round."""
    depth: Annotated[int, Field(ge=1, le=10)] = 5
    """The levels of a tree."""
    rate: Positive = 0.3
    """The learning rate of each round's trees together."""
    max_rows: Count = 50_000
    """The trees learn from a sample of users with about this many train rows."""

    @property
    def architecture(self) -> dict[str, Any]:
        return {"name": "boosting"}

    def why_no_epsilon(self, privacy: PrivacySettings) -> str | None:
        return "it needs a sum for each level of each tree, and those are not clipped; use `mixed`"

    def prepare(self, federation: Federation, shared: Tensors) -> Tensors:
        users = some_users(federation, self.max_rows)
        generator = torch.Generator().manual_seed(derive_seed(federation.seed, "boosting"))
        profiled = sum(federation.info(user).train_rows >= MIN_PROFILED_ROWS for user in users) > 1
        sums = federation.aggregate("histograms", users=users)
        ensemble = Ensemble(federation.schema, sums, self.depth, profiled, generator)
        best, kept = torch.inf, ensemble.model()
        for step in range(self.steps):
            if step < self.steps - self.depth - 1:
                ensemble.begin(self.trees)
            sums = federation.aggregate("step", ensemble.request(), users=users)
            if (loss := float(sums["validation loss"]) * ensemble.noise) <= best:
                best, kept = loss, ensemble.model()
            elif len(ensemble) - len(kept["values"]) >= PATIENCE * self.trees:
                break
            ensemble.update(sums, self.rate / self.trees)
        first, refitted = (own.contiguous() for own in kept["values"].chunk(2, 2))
        if not federation.refits:
            return kept | {"values": first}
        return kept | {"values": refitted, f"{UNREFITTED}values": first}

    @cohort_task("histograms")
    def histograms(self, cohort: Cohort) -> Tensors:
        return histograms(cohort.schema, cohort.train) | lag_moments(cohort)

    @cohort_task("step")
    def step(self, cohort: Cohort) -> Tensors:
        return cohort_sums(cohort)

    def personalize_all(self, cohort: Cohort) -> list[Tensors]:
        schema, shared, found = cohort.schema, cohort.shared, [Tensors() for _ in cohort.train]
        model, profile = BoostedTrees(schema).holding(shared), profiles(cohort)
        for batch in batches(cohort.train):
            by_row = profile[batch.users].repeat_interleave(batch.present.shape[1], 0)
            offsets = batch.by_user(model.shared_scores(batch.inputs, by_row))
            precision = shared["precision"][:, None]
            weights = batch.by_user(row_weights(schema, batch.inputs, shared))
            weighted = batch._replace(present=batch.present * weights)
            own = posterior(schema, weighted, batch.present, offsets, precision, shared["noise"])
            for user, effects in zip(batch.users, own.effects, strict=True):
                found[user] = {"effects": effects[:, 0].clone(), "profile": profile[user].clone()}
        return found
