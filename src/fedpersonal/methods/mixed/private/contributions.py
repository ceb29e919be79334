"""What each unit adds to the private sums. Nothing here lets one unit's part depend on another's.

Scaling aims at a length of 1, so that clipping takes little. The guarantee does not rest on that.
"""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from fedpersonal.core.examples import Examples
from fedpersonal.core.tensors import Tensors
from fedpersonal.methods.exchange import Cohort
from fedpersonal.methods.mixed.effects import Batch, Likelihood, batches, posterior
from fedpersonal.methods.mixed.sums import Design
from fedpersonal.models.mixed import MixedModel, sparse_inputs
from fedpersonal.privacy.sums import Blocks, squared_lengths
from fedpersonal.schema import Schema, Task

# The logarithms in `sizes` go up to these: of rows, of a row's squared length, of repeats of an id.
MAX_LOGS = torch.tensor([8.0, 6.0, 8.0])
# Beside a gradient, each of two gauges from -1 to 1 has this length, and the gradient the rest.
GAUGE = 0.2
GRADIENT = math.sqrt(1 - 2 * GAUGE**2)
MAX_SQUARED_ERROR = 4.0
# What a user's evidence on the variances is divided by.
EVIDENCE_BOUND = 4.0
VALUES_AT_ONCE = 2**22


class Units:
    """A batch's terms by unit. A unit's `weight` makes its gradient about as long as a residual."""

    def __init__(self, model: MixedModel, batch: Batch, asked: Tensors) -> None:
        self.schema, self.design = model.schema, Design(model, batch)
        self.batch = self.design.batch
        self.dense = self.batch.by_user(self.design.dense.T) * asked["dense scale"]
        self._rows, self._ids = torch.zeros(2, 0, dtype=torch.int64)
        if self.schema.dense_width < batch.inputs.shape[1]:
            self._rows, _, self._ids = sparse_inputs(self.schema, batch.inputs)
        self._size = len(model.places)
        ids = self.batch.by_user(self._rows.bincount(minlength=len(batch.inputs)))
        self.rows = self.batch.present.sum((1, 2))
        self.squares = ((self.dense.square().sum(2) + ids) * self.batch.present[..., 0]).sum(1)
        # Beyond the `longest`, more rows add nothing to a user's say.
        self.weight = self.squares.rsqrt().minimum(asked["longest"] / self.squares)[:, None, None]

    def by_id(self, values: Tensor) -> Tensor:
        """The sums of `values`, which have the axes unit, row and score, as a sparse block."""
        units, rows, scores = values.shape
        places = self._ids[:, None] * scores + torch.arange(scores)
        indices = torch.stack([(self._rows // rows).repeat_interleave(scores), places.flatten()])
        found = values.flatten(0, 1)[self._rows].flatten()
        size = units, self._size * scores
        return torch.sparse_coo_tensor(indices, found, size, check_invariants=False).coalesce()

    def mean(self, values: Tensor) -> Tensor:
        return (values * self.batch.present[..., 0]).sum(1) / self.rows


def _units(cohort: Cohort, values_each: int = 1) -> Iterator[Units]:
    model = MixedModel(cohort.schema).holding(cohort.shared)
    most = max(VALUES_AT_ONCE // max(values_each, model.weights.shape[1] * len(model.sinh)), 1)
    if cohort.unit == "user":
        for start in range(0, len(cohort.train), most):
            for batch in batches(cohort.train[start : start + most]):
                yield Units(model, batch, cohort.shared)
        return
    rows = Examples.joined(cohort.train)
    for start in range(0, len(rows), most):
        own = rows[start : start + most]
        inputs, present = own.inputs.flatten(1).float(), torch.ones(len(own), 1, 1)
        yield Units(model, Batch([], inputs, own.targets[:, None], present), cohort.shared)


def sizes(cohort: Cohort) -> Iterator[Blocks]:
    """A count of the units, and the logarithms that MAX_LOGS names, all from -1 to 1."""
    for units in _units(cohort):
        ids = units.by_id(units.batch.present)
        single = squared_lengths([units.by_id(units.batch.present).sqrt()])
        repeats = (squared_lengths([ids]) / single.clamp(min=1)).float()
        found = torch.stack([units.rows, units.mean(units.dense.square().sum(2)), repeats], 1)
        logs = (found.log() / MAX_LOGS).clamp(0, 1) * 2 - 1
        yield [torch.ones(len(logs), 1) / 2, logs / 2]


def moments(cohort: Cohort) -> Iterator[Blocks]:
    """The upper triangle of the dense terms' products, and the count of each id."""
    asked = cohort.shared
    width = len(asked["weights"]) - len(asked["rarity"])
    first, second = torch.triu_indices(width, width)
    for units in _units(cohort, width**2):
        weights = units.weight * units.batch.present
        products = (units.dense * weights).mT @ units.dense
        yield [
            products[:, first, second] / asked["bounds of moments"][0],
            units.by_id(weights / asked["bounds of moments"][1]),
        ]


def gradients(cohort: Cohort) -> Iterator[Blocks]:
    """Of the shared weights alone, so no user's own effects enter.

    The gauges say how much of the bound the gradient fills, and how curved or large the loss is.
    """
    asked, schema = cohort.shared, cohort.schema
    for units in _units(cohort):
        found = Likelihood(
            schema, units.batch, units.design.scores(asked["weights"]), torch.ones(1)
        )
        residuals = found.residuals * asked["emphasis"] * units.weight / asked["bound"]
        lengths = squared_lengths(_gradient(units, residuals)).sqrt().float()
        gauges = torch.stack([lengths, units.mean(_gauge(schema, found))], 1).clamp(0, 1) * 2 - 1
        shortened = residuals * (GRADIENT / lengths.clamp(min=1))[:, None, None]
        yield [gauges * GAUGE, *_gradient(units, shortened)]


def _gradient(units: Units, residuals: Tensor) -> Blocks:
    return [(units.dense.mT @ residuals).flatten(1), units.by_id(residuals)]


def _gauge(schema: Schema, found: Likelihood) -> Tensor:
    if schema.task is Task.REGRESSION:
        return (found.residuals.square().mean(2) / MAX_SQUARED_ERROR).clamp(max=1)
    # Classes without an order compete, and the commonest are the most curved.
    scores = found.curvature.shape[2]
    return found.curvature.sum(2) / (scores if schema.ordered else math.sqrt(scores))


def evidence(cohort: Cohort) -> Iterator[Blocks]:
    """Both sides of MacKay's rule, for each group of effects and for a quantity's noise."""
    schema, asked = cohort.schema, cohort.shared
    model, precision = MixedModel(schema).holding(asked), asked["precision"]
    members = torch.nn.functional.one_hot(asked["groups"].flatten()).float()
    for batch in batches(cohort.train):
        design = Design(model, batch)
        offsets, rows = design.scores(model.weights), design.batch.present.sum((1, 2))
        # From the `earlier` scores, and without stopping early: that would tie users together.
        own = posterior(
            schema,
            design.batch,
            design.personal,
            offsets,
            precision,
            model.noise,
            offsets,
            -math.inf,
        )
        squares = (own.effects.square() * precision).flatten(1) @ members
        freedom = own.freedom(precision).flatten(1) @ members
        if schema.task is Task.REGRESSION:
            left = (rows * offsets.shape[2] - freedom.sum(1)).clamp(min=0)
            squares = torch.cat([squares, 2 * own.likelihood.losses[:, None]], 1)
            freedom = torch.cat([freedom, left[:, None]], 1)
        scale = freedom.clamp(min=1) * EVIDENCE_BOUND
        yield [squares / scale, freedom / scale]
