"""`mixed` as a Method: the order of its rounds, and each user's model."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, ClassVar

import torch

from fedpersonal.core.tensors import Tensors, summed, with_prefix
from fedpersonal.methods.base import Method
from fedpersonal.methods.exchange import (
    UNREFITTED,
    Cohort,
    CohortMethod,
    Federation,
    bounded_task,
    cohort_task,
    some_users,
)
from fedpersonal.methods.mixed.basis import first_basis, histograms
from fedpersonal.methods.mixed.effects import batches, posterior, score_covariance
from fedpersonal.methods.mixed.private import contributions
from fedpersonal.methods.mixed.private.variances import slope_inputs, with_effects
from fedpersonal.methods.mixed.private.weights import SharedWeights
from fedpersonal.methods.mixed.solver import Solver
from fedpersonal.methods.mixed.sums import Design, batch_sums
from fedpersonal.models.mixed import MixedModel, contrasts
from fedpersonal.privacy.settings import PrivacySettings, refusal
from fedpersonal.privacy.sums import Blocks
from fedpersonal.schema import Task
from fedpersonal.settings import Count, Natural

# A user's Newton step costs the cube of its number of effects. All together get so much a round.
WORK_PER_ROW, MIN_WORK, MAX_EFFECTS = 1e4, 2e8, 320
SLOPES_PER_ROW = 2
# In a short history, a user's own slopes on its earlier labels mostly fit how the history began.
MIN_ROWS_FOR_LAGS = 40
# Products are looked for in so many turns at most, and only among so many main terms.
SEARCHES, MAX_SEARCHED_TERMS = 5, 600
# The rounds end once two of them change the loss for each row by less.
TOLERANCE = 1e-3
# Under privacy: the variances' budget beside the shared weights', and a user's effects.
VARIANCES_WEIGHT, PRIVATE_EFFECTS = 0.1, 160

Step = Callable[[Tensors], Tensors]


class Mixed(CohortMethod):
    """Mixed effects: flexible shared terms, and for each user an intercept and slopes.

    All weights have normal priors, whose variances are learned from all users by MacKay's rule.
    """

    reads_tokens: ClassVar[bool | None] = False
    shrinks: ClassVar[bool] = True

    steps: Count = 17
    """At most this many rounds of sums learn the terms and variances. A quarter as many settle the
    weights, and under `evaluation.refit` as many again take in the validation rows."""
    splines: Natural = 160
    """At most this many piecewise-linear terms, over all inputs. At 0 the model is linear."""
    interactions: Natural = 100
    """At most this many products of two terms, each kept only on clear evidence."""
    effects: bool = True
    """Whether users have effects of their own. Without them it is one model for all."""
    slopes: Natural = 100
    """Each user has slopes on at most this many inputs: those on which users differ most."""
    max_rows: Count = 100_000
    """The shared part learns from a sample of users with about this many train rows. With ids or
    text among the inputs, it learns from all."""
    after: str | None = None
    """With `privacy.epsilon`: the label of an earlier `mixed` without effects, whose shared weights
    then serve at no further cost. Under privacy, `steps`, `interactions` and `max_rows` have no
    effect."""
    variance_steps: Natural = 4
    """With `privacy.epsilon`, this many noisy sums learn how far users differ. With 0, or with
    `unit: row`, those variances are fixed guesses."""

    @property
    def starts_from(self) -> str | None:
        return self.after

    def can_start_from(self, earlier: Method) -> bool:
        return isinstance(earlier, Mixed) and not earlier.effects

    @property
    def privacy_weight(self) -> float:
        return (not self.after) + VARIANCES_WEIGHT * bool(self.effects and self.variance_steps)

    def why_no_epsilon(self, privacy: PrivacySettings) -> str | None:
        return None

    @property
    def architecture(self) -> dict[str, Any]:
        return {"name": "mixed"}

    def prepare(self, federation: Federation, shared: Tensors) -> Tensors:
        if federation.budget:
            weights = SharedWeights(federation, 1 / self.privacy_weight, self.splines).fitted()
            return self.prepare_after(federation, weights)
        schema, users = federation.schema, federation.training_users
        if not any(column.size for column in schema.columns):
            users = some_users(federation, self.max_rows)
        sums = federation.aggregate("histograms", users=users)
        basis = first_basis(schema, sums, self.splines, len(contrasts(schema)))
        solver = Solver(schema, basis, sums, self.effects)
        work = max(WORK_PER_ROW * solver.rows, MIN_WORK) / len(users)
        slopes = int(min(work ** (1 / 3), MAX_EFFECTS)) // solver.scores - 1
        slopes = min(slopes, int(SLOPES_PER_ROW * solver.rows / len(users)))
        step = partial(federation.aggregate, "step", users=users)
        interactions = self.interactions * (basis.main <= MAX_SEARCHED_TERMS)
        on_lags, closing = solver.rows / len(users) >= MIN_ROWS_FOR_LAGS, max(self.steps // 4, 2)
        self._fit(solver, step, min(self.slopes, slopes) * self.effects, on_lags, interactions)
        for _ in range(closing * solver.settle()):
            solver.update(step(solver.request(curvature=False)))
        first, more = solver.model(), sum(federation.info(user).validation_rows for user in users)
        if not (federation.refits and more):
            return first
        solver.rows += more
        for number in range(closing):
            solver.update(step(solver.request(curvature=number == 0), refit=True))
        final = solver.model()
        changed = {name: own for name, own in first.items() if not torch.equal(own, final[name])}
        return final | with_prefix(UNREFITTED, changed)

    def prepare_after(self, federation: Federation, earlier: Tensors) -> Tensors:
        if not (budget := federation.budget):
            return self.prepare(federation, {})
        if not self.effects:
            return earlier
        schema, rows, sums = federation.schema, float(earlier["rows"]), None
        most = min(
            self.slopes, PRIVATE_EFFECTS // len(contrasts(schema)) - 1, SLOPES_PER_ROW * rows
        )
        inputs = slope_inputs(schema, max(int(most), 0), on_lags=rows >= MIN_ROWS_FOR_LAGS)
        # A user's effects depend on all of its rows, so no single row's part could be bounded.
        if self.variance_steps and budget.settings.unit == "user":
            share = VARIANCES_WEIGHT / self.privacy_weight
            sums = federation.private_sums("variances", share, self.variance_steps)
        return with_effects(schema, earlier, inputs, sums, self.variance_steps)

    def _fit(
        self, solver: Solver, step: Step, slopes: int, on_lags: bool, interactions: int
    ) -> None:
        """Even rounds bring the Hessian, and odd ones look for terms that it should judge."""
        losses, searching, known = [], interactions > 0, 0
        for number in range(self.steps):
            judging, last = number % 2 == 0, number == self.steps - 1
            searching &= number <= min(2 * SEARCHES + 2, self.steps - 2)
            pairs, tests = searching and not judging and number > 1, number == 1 and slopes > 0
            sums = step(solver.request(judging, pairs, tests))
            losses.append(solver.update(sums))
            if tests and not last:
                solver.add_slopes(sums, slopes, on_lags)
            if pairs:
                known = len(solver.products)
                solver.propose_products(
                    sums, min(-(-interactions // SEARCHES), interactions - known)
                )
            elif judging and number > 2:
                searching &= known < len(solver.products) < interactions
                if number >= 8 and not searching and abs(losses[-1] - losses[-3]) < TOLERANCE:
                    return

    @cohort_task("histograms")
    def histograms(self, cohort: Cohort) -> Tensors:
        return histograms(cohort.schema, cohort.train)

    @cohort_task("step")
    def step(self, cohort: Cohort) -> Tensors:
        model, total, earlier = (
            MixedModel(cohort.schema).holding(cohort.shared),
            Tensors(),
            {**cohort.state},
        )
        cohort.state.clear()
        for batch in batches(cohort.train):
            key = f"scores {batch.users[0]} {list(batch.present.shape)}"
            sums, scores = batch_sums(model, batch, cohort.shared, earlier.get(key))
            total = summed([total, sums])
            if self.effects and cohort.schema.task is not Task.REGRESSION:
                cohort.state[key] = scores
        return total

    @bounded_task("sizes")
    def sizes(self, cohort: Cohort) -> Iterator[Blocks]:
        return contributions.sizes(cohort)

    @bounded_task("moments")
    def moments(self, cohort: Cohort) -> Iterator[Blocks]:
        return contributions.moments(cohort)

    @bounded_task("gradients")
    def gradients(self, cohort: Cohort) -> Iterator[Blocks]:
        return contributions.gradients(cohort)

    @bounded_task("variances")
    def variances(self, cohort: Cohort) -> Iterator[Blocks]:
        if cohort.unit != "user":
            raise refusal("a user's effects depend on all of its rows")
        return contributions.evidence(cohort)

    def personalize_all(self, cohort: Cohort) -> list[Tensors]:
        schema, precision = cohort.schema, cohort.shared["precision"]
        model, found = MixedModel(schema).holding(cohort.shared), [Tensors() for _ in cohort.train]
        for batch in batches(cohort.train) if self.effects else ():
            design = Design(model, batch)
            offsets = design.scores(model.weights)
            own = posterior(schema, design.batch, design.personal, offsets, precision, model.noise)
            covariances = score_covariance(schema, own.covariance)
            for user, effects, covariance in zip(
                batch.users, own.effects, covariances, strict=True
            ):
                found[user] = {"effects": effects.clone(), "covariance": covariance.clone()}
        return found
