"""No federation: each user's own linear model, with a penalty that its own rows choose."""

from typing import Any, ClassVar

import torch
from torch import Tensor

from fedpersonal.core.tensors import Tensors
from fedpersonal.methods.exchange import Cohort, CohortMethod
from fedpersonal.methods.mixed.effects import Batch, batches, posterior
from fedpersonal.methods.mixed.variances import MAX_VARIANCE, mackay
from fedpersonal.models.mixed import contrasts
from fedpersonal.models.ridge import linear_inputs
from fedpersonal.schema import Schema, Task

# With more weights than this, only the inputs' first principal components get any.
MAX_WEIGHTS = 400
UPDATES = 3
INTERCEPT_VARIANCE, FIRST_VARIANCE, FIRST_NOISE = 2.0, 0.1, 0.5


class Ridge(CohortMethod):
    """Ridge or logistic regression on each user's own rows. It is a floor for tables.

    Each user's penalty and noise follow from its own evidence, by MacKay's rule.
    """

    reads_tokens: ClassVar[bool | None] = False
    is_floor: ClassVar[bool] = True

    @property
    def architecture(self) -> dict[str, Any]:
        return {"name": "ridge"}

    def personalize_all(self, cohort: Cohort) -> list[Tensors]:
        found = [Tensors() for _ in cohort.train]
        for batch in batches(cohort.train):
            for user, weights, intercept in zip(
                batch.users, *_fitted(cohort.schema, batch), strict=True
            ):
                found[user] = {
                    "weights": weights.contiguous().clone(),
                    "intercept": intercept.clone(),
                }
        return found


def _fitted(schema: Schema, batch: Batch) -> tuple[Tensor, Tensor]:
    inputs, present = batch.by_user(linear_inputs(schema, batch.inputs)), batch.present
    rows, scores = present.sum(1, True), len(contrasts(schema))
    means = (inputs * present).sum(1, True) / rows
    inputs, axes = (inputs - means) * present, None
    if inputs.shape[2] > (width := min(inputs.shape[1], max(MAX_WEIGHTS // scores, 1))):
        axes = torch.linalg.svd(inputs, full_matrices=False).Vh[:, :width].mT
        inputs = inputs @ axes
    terms, offsets = torch.cat([present, inputs], 2), inputs.new_zeros(*inputs.shape[:2], scores)
    variance, noise = torch.full_like(rows, FIRST_VARIANCE), torch.full_like(rows, FIRST_NOISE)
    is_slope, earlier = torch.arange(terms.shape[2]) > 0, None
    for update in range(UPDATES + 1):
        precision = 1 / variance.where(is_slope, INTERCEPT_VARIANCE)
        found = posterior(schema, batch, terms, offsets, precision, noise, earlier)
        if update == UPDATES:
            break
        freedom, earlier = found.freedom(precision), found.likelihood.scores
        of_slopes = (own[..., 1:].sum((1, 2), True) for own in (found.effects**2, freedom))
        variance = mackay(next(of_slopes), next(of_slopes), FIRST_VARIANCE / 3, 1).clamp(
            max=MAX_VARIANCE
        )
        if schema.task is Task.REGRESSION:
            squares = 2 * noise * found.likelihood.losses[:, None, None]
            noise = mackay(squares, rows * scores - freedom.sum((1, 2), True), FIRST_NOISE, 0.5)
    weights = found.effects[..., 1:].mT if axes is None else axes @ found.effects[..., 1:].mT
    return weights, found.effects[..., 0] - (means @ weights)[:, 0]
