"""The shared weights, from noisy gradients and a noisy Hessian.

A Kalman filter averages the gradients' noise over the steps. The weights are their posterior mean
given that noise, so they shrink as far as it hides them.
"""

import math
from abc import ABC, abstractmethod

import torch
from torch import Tensor

from fedpersonal.core.tensors import Tensors
from fedpersonal.errors import BadInputError
from fedpersonal.methods.exchange import Federation
from fedpersonal.methods.mixed.private.contributions import (
    GAUGE,
    GRADIENT,
    MAX_LOGS,
    MAX_SQUARED_ERROR,
)
from fedpersonal.methods.mixed.variances import mackay
from fedpersonal.models.mixed import contrasts
from fedpersonal.privacy.sums import PrivateSums
from fedpersonal.schema import Schema, Task

STEPS = 12
# Of the weights' budget. The gradients get the rest.
SIZES_SHARE, MOMENTS_SHARE = 0.03, 0.15
MAX_TERMS, MAX_INPUT = 1000, 4.0
# Each number's ramps, by start and slope. They need so many units for each term and unit of noise.
RAMPS, UNITS_FOR_RAMPS = ((0.0, 2.0), (0.5, 1.0), (-0.5, -1.0)), 40
# Beside each column of ids, all dense terms have this squared length: far more units inform each.
DENSE_SHARE = 0.25
# Over the typical unit's: the length beyond which rows add no weight, and the bounds of moments.
LONGEST, MARGIN = 1.5, 1.6
# How much of its bound the mean gradient is to fill, and the least bound in a quantity's errors.
FILL, MIN_ERRORS = 0.8, 2.5
FIRST_VARIANCE, INTERCEPT_VARIANCE, MAX_VARIANCE, PRIOR_STRENGTH = 0.1, 4.0, 30.0, 1.0


def empty_model(schema: Schema, ramps: int) -> Tensors:
    """With terms that follow from the schema alone, and no effects."""
    columns = schema.columns
    is_number = [
        c.kind == "number" and not at for c in columns if not c.size for at in range(c.width)
    ]
    width, scores = schema.dense_width, len(contrasts(schema))
    numbers = torch.tensor(is_number or [False] * width, dtype=torch.bool)
    curved = numbers.nonzero()[: ramps // len(RAMPS), 0]
    ids = sum(column.size for column in columns)
    if width >= MAX_TERMS or any(column.kind == "text" for column in columns):
        raise BadInputError(
            f"under privacy, `mixed` reads under {MAX_TERMS:,} inputs beside ids, and no sparse "
            "text; drop some columns"
        )
    return {
        "sinh": numbers[:, None].float(),
        "bounds": torch.tensor([-MAX_INPUT, MAX_INPUT]).view(2, 1, 1).repeat(1, width, 1),
        "standard": torch.tensor([0.0, 1.0]).view(2, 1, 1).repeat(1, width, 1),
        "ramp_inputs": curved.repeat_interleave(len(RAMPS)).int(),
        "ramps": torch.tensor(RAMPS).repeat(len(curved), 1).T[..., None].contiguous(),
        "places": torch.arange(1, ids + 1, dtype=torch.int32),
        "rarity": (torch.arange(ids + 1) > 0).float(),
        "products": torch.zeros(0, 2, dtype=torch.int32),
        "slopes": torch.zeros(0, dtype=torch.int32),
        "means": torch.zeros(0, 1),
        "weights": torch.zeros(1 + width + len(curved) * len(RAMPS) + 1 + ids, scores),
        "noise": torch.ones(1),
        "first_noise": torch.ones(1),
        "effects": torch.zeros(scores, 0),
        "covariance": torch.zeros(0, 0),
        "precision": torch.zeros(scores, 0),
    }


class _Block(ABC):
    """Some `weights`, and the filtered `gradient` at them, whose noise has the `variance`."""

    def __init__(self, size: int, scores: int, first_variance: float, ordered: bool) -> None:
        self.weights, self.gradient = torch.zeros(2, size, scores, dtype=torch.float64)
        self.variance: Tensor | None = None
        self._first, self._ordered = first_variance, ordered
        self._prior = torch.full((scores,), first_variance, dtype=torch.float64)
        self._informed = torch.ones(size, dtype=torch.bool)

    def observe(self, gradient: Tensor, variance: Tensor) -> None:
        """As far as it differs from the expected one beyond the noise, earlier ones are stale."""
        gain = torch.ones_like(variance)
        if self.variance is not None and self._informed.any():
            excess = (gradient - self.gradient)[self._informed].square().mean(0) - variance
            doubt = self.variance.maximum(excess)
            gain = doubt / (doubt + variance)
        self.gradient, self.variance = self.gradient.lerp(gradient, gain), gain * variance

    def move(self, curvature: float, dispersion: float, share: float = 1.0) -> None:
        """A gradient varies between samples of users by `dispersion` times the Hessian."""
        target = self.gradient + curvature * self._times(self.weights)
        for _ in range(3):
            mean, freedom = self._posterior(target, curvature, dispersion)
            sums = torch.stack([mean.square(), freedom])[:, self._informed].sum(1)
            squares, total = sums if self._ordered else sums.sum(1, True).expand_as(sums)
            found = mackay(squares, total, self._first, PRIOR_STRENGTH)
            self._prior = found.clamp(max=self._first * MAX_VARIANCE / FIRST_VARIANCE)
        step = share * (mean - self.weights)
        self.weights, self.gradient = (
            self.weights + step,
            self.gradient - curvature * self._times(step),
        )

    @abstractmethod
    def _times(self, weights: Tensor) -> Tensor:
        """The Hessian's product with them, at a curvature of 1."""

    @abstractmethod
    def _posterior(
        self, target: Tensor, curvature: float, dispersion: float
    ) -> tuple[Tensor, Tensor]:
        """The mean and freedom of weights whose product with the Hessian was seen as `target`."""


class _Dense(_Block):
    """The Hessian's eigenvalues are raised by the most that its `noise` can hide, or steps would
    overshoot."""

    def __init__(self, hessian: Tensor, noise: float, scale: float, schema: Schema) -> None:
        size = len(hessian)
        super().__init__(size, len(contrasts(schema)), FIRST_VARIANCE / scale**2, schema.ordered)
        values, self._axes = torch.linalg.eigh(hessian)
        self._values = values.clamp(min=0) + noise * math.sqrt(size) + 1e-6 * values.max().abs()
        self._intercept = INTERCEPT_VARIANCE / scale**2
        self._informed[0] = size == 1

    def _times(self, weights: Tensor) -> Tensor:
        return torch.matmul(self._axes, self._values[:, None] * (self._axes.T @ weights))

    def _posterior(
        self, target: Tensor, curvature: float, dispersion: float
    ) -> tuple[Tensor, Tensor]:
        assert self.variance is not None
        values, axes = curvature * self._values, self._axes
        trust = values / (dispersion * values + self.variance[:, None])
        precision = (1 / self._prior)[:, None].repeat(1, len(values))
        precision[:, 0] = 1 / self._intercept
        whole = (axes * (trust * values)[:, None]) @ axes.T + precision.diag_embed()
        covariance = torch.cholesky_inverse(torch.linalg.cholesky(whole))
        mean = covariance @ ((trust * (target.T @ axes)) @ axes.T)[..., None]
        return mean[..., 0].T, (1 - precision * covariance.diagonal(0, 1, 2)).T


class _Ids(_Block):
    def __init__(self, counts: Tensor, noise: float, schema: Schema) -> None:
        super().__init__(len(counts), len(contrasts(schema)), FIRST_VARIANCE, schema.ordered)
        self._counts, self._informed = counts.clamp(min=0)[:, None] + noise, counts > 4 * noise

    def _times(self, weights: Tensor) -> Tensor:
        return self._counts * weights

    def _posterior(
        self, target: Tensor, curvature: float, dispersion: float
    ) -> tuple[Tensor, Tensor]:
        assert self.variance is not None
        values = curvature * self._counts
        trust = values / (dispersion * values + self.variance)
        precision = trust * values + 1 / self._prior
        return trust * target / precision, trust * values / precision


class SharedWeights:
    """`rows` is the typical number of a user's."""

    def __init__(self, federation: Federation, share: float, ramps: int) -> None:
        assert federation.budget
        self._schema = schema = federation.schema
        self._columns = sum(bool(column.size) for column in schema.columns)
        plain = empty_model(schema, 0)
        # All are charged first, so that what a run spends does not depend on how far it gets.
        sizes = federation.private_sums("sizes", share * SIZES_SHARE)
        moments = federation.private_sums("moments", share * MOMENTS_SHARE)
        rest = share * (1 - SIZES_SHARE - MOMENTS_SHARE)
        self._gradients = federation.private_sums("gradients", rest, STEPS)

        unscaled = {"dense scale": torch.ones(()), "longest": torch.ones(())}
        found, users = 2 * sizes.next(plain | unscaled, 4), len(federation.training_users)
        by_user = federation.budget.settings.unit == "user"
        self._units = users if by_user else max(float(found[0]), 4 * sizes.deviation)
        logs = (found[1:] / self._units + 1).clamp(0, 2) / 2 * MAX_LOGS
        rows, length, repeats = logs.exp().tolist()
        self._unit_rows = rows if by_user else 1.0
        self.rows = rows if by_user else self._units / users
        room = (
            self._units / (UNITS_FOR_RAMPS * federation.budget.settings.whole_noise)
            - schema.dense_width
        )
        self._model = empty_model(
            schema, max(min(ramps, int(room), MAX_TERMS - schema.dense_width), 0)
        )
        length += len(self._model["ramp_inputs"]) / 5
        dense_length = DENSE_SHARE * self._columns or 1.0
        self._scale = math.sqrt(dense_length / length)
        self._length = math.sqrt(self._unit_rows * (dense_length + self._columns))
        self._scaling = {
            "dense scale": torch.tensor(self._scale),
            "longest": torch.tensor(LONGEST * self._length),
        }
        self._find_hessian(moments, dense_length, repeats if by_user else 1.0)

    def _find_hessian(self, moments: PrivateSums, dense_length: float, repeats: float) -> None:
        rows, ids = self._unit_rows, len(self._model["places"])
        width = len(self._model["weights"]) - ids - 1
        typical = torch.tensor(
            [0.7 * rows * dense_length, math.sqrt(rows * repeats * self._columns)]
        )
        bounds = (MARGIN * typical / self._length).clamp(min=1e-3)
        bounds[0] *= 2 if ids else 1
        first, second = torch.triu_indices(width, width)
        asked = self._model | self._scaling | {"bounds of moments": bounds}
        products, counts = moments.next(asked, len(first) + ids).split([len(first), ids])
        hessian = products.new_zeros(width, width)
        hessian[first, second] = hessian[second, first] = products * bounds[0]
        noise = (moments.deviation * bounds).tolist()
        self._means = hessian[0] / hessian[0, 0].clamp(min=3 * noise[0])
        self._dense = _Dense(hessian, noise[0], self._scale, self._schema)
        self._ids = _Ids(counts * bounds[1], noise[1], self._schema)

    def fitted(self) -> Tensors:
        """The model, with what the users' effects need of it: `term means` and `rows`."""
        schema, dense, ids = self._schema, self._dense, self._ids
        quantity, scores = schema.task is Task.REGRESSION, dense.weights.shape[1]
        # Of ordered classes, the first score is the shift that most effects consist of.
        emphasis = 1 / torch.arange(1.0, scores + 1) if schema.ordered else torch.ones(scores)
        corners = contrasts(schema).T * emphasis
        widest = float(torch.cdist(corners, corners).max())
        gauge_noise = self._gradients.deviation / (2 * GAUGE * self._units)
        trust = 1 / (1 + (gauge_noise / 0.1) ** 2)
        bound, gauge = (1.5 if quantity else widest / 2), _first_gauge(schema)
        sizes = [2, dense.weights.numel(), ids.weights.numel()]
        for step in range(1, STEPS + 1):
            residual = MIN_ERRORS * math.sqrt(MAX_SQUARED_ERROR * gauge) if quantity else widest
            # With less, the rows of a rare class would count for less than others.
            bound = max(bound, residual / math.sqrt(self._unit_rows))
            asked = self._whole() | self._scaling | {"emphasis": emphasis}
            found = self._gradients.next(asked | {"bound": torch.tensor(bound)}, sum(sizes))
            gauges, *gradients = found.split(sizes)
            fill, seen = ((gauges / (GAUGE * self._units) + 1) / 2).clamp(0.01, 1).tolist()
            factor = bound / GRADIENT / emphasis.double()
            for block, gradient in zip((dense, ids), gradients, strict=True):
                block.observe(
                    gradient.view(-1, scores) * factor, (self._gradients.deviation * factor) ** 2
                )
            gauge += (seen - gauge) / (1 + 2 * gauge_noise / gauge) ** 2
            curvature = 1.0 if quantity else 1.2 * gauge
            dispersion = (fill * bound) ** 2 / (
                curvature * self._length * float(emphasis @ emphasis)
            )
            # In turns, since both would correct what they have in common.
            if self._columns and step > 2 and step % 2 == 0:
                ids.move(curvature, dispersion, 1 / self._columns)
            else:
                dense.move(curvature, dispersion)
            bound *= (fill / FILL) ** (trust * (3 if fill > FILL else 1))
        return self._whole() | {
            "noise": torch.tensor([MAX_SQUARED_ERROR * gauge if quantity else 1.0]),
            "term means": self._means.clamp(-1, 1).float(),
            "rows": torch.tensor(self.rows),
        }

    def _whole(self) -> Tensors:
        dense, ids = self._dense.weights * self._scale, self._ids.weights
        return self._model | {"weights": torch.cat([dense, 0 * dense[:1], ids]).float()}


def _first_gauge(schema: Schema) -> float:
    """At weights of 0."""
    if schema.task is Task.REGRESSION:
        return 1 / MAX_SQUARED_ERROR
    if schema.outputs == 2:
        return 0.25
    return 0.5 if schema.ordered else (1 - 1 / schema.outputs) / math.sqrt(schema.outputs)
