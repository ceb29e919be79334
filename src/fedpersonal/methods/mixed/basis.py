"""The terms that a mixed model begins with, from histograms of its inputs."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from fedpersonal.core.examples import Examples
from fedpersonal.core.tensors import Tensors
from fedpersonal.models.mixed import contrasts, sparse_inputs
from fedpersonal.schema import InputColumn, Schema, Task

# Bin i is centred on sinh((i - BINS / 2) * STEP) / FINENESS, so 0 and 1 are centres.
BINS, FINENESS = 768, 4.0
STEP = float(torch.tensor(FINENESS).asinh()) / 72
# With lighter tails, a number is used as it was measured and not as its asinh.
MAX_KURTOSIS = 12
MAX_KNOTS, MIN_ROWS_PER_KNOT = 12, 15
MAX_SPARSE_WEIGHTS = 2**18

INTERCEPT, LINEAR, RAMPS, PRODUCTS, IDS, TEXT = range(6)


class Basis(NamedTuple):
    """The model's tensors, and each term's column and kind: the main terms, then the sparse."""

    tensors: Tensors
    columns: Tensor
    kinds: Tensor
    main: int


def histograms(schema: Schema, users: Sequence[Examples]) -> Tensors:
    """The `counts` of each dense input in fixed bins, and the sums of targets and sparse inputs."""
    rows = Examples.joined(users)
    inputs, width = rows.inputs.flatten(1).float(), schema.dense_width
    bins = (
        ((inputs[:, :width].nan_to_num() * FINENESS).asinh() / STEP + BINS / 2)
        .round()
        .clamp(0, BINS - 1)
    )
    counts = (bins.long() + BINS * torch.arange(width)).flatten().bincount(minlength=BINS * width)
    sums = {"counts": counts.view(width, BINS).float(), "rows": torch.tensor(float(len(rows)))}
    if schema.task is Task.REGRESSION:
        targets = rows.targets.double().view(len(rows), schema.outputs)
        sums |= {"targets": targets.sum(0), "squares": targets.square().sum(0)}
    else:
        sums["targets"] = rows.targets.bincount(minlength=schema.outputs).double()
    if size := sum(column.size for column in schema.columns):
        sums["sparse"] = sparse_inputs(schema, inputs)[2].bincount(minlength=size).float()
    return sums


def first_scores(schema: Schema, sums: Tensors) -> tuple[Tensor, float]:
    """The best constant scores, and the scale of variances: for a quantity its own, else 1."""
    if schema.task is Task.REGRESSION:
        mean = sums["targets"] / sums["rows"]
        return mean, max(float((sums["squares"] / sums["rows"] - mean**2).mean()), 1e-12)
    logits, mixing = (sums["targets"] + 1).log(), contrasts(schema).double()
    return (logits - logits.mean()) @ torch.linalg.pinv(mixing - mixing.mean(1, True), 1e-5), 1.0


def first_basis(schema: Schema, sums: Tensors, max_ramps: int, scores: int) -> Basis:
    columns = schema.columns or [InputColumn("", "plain", 1)] * schema.dense_width
    column_of = [at for at, own in enumerate(columns) if not own.size for _ in range(own.width)]
    tamed = [own.kind == "number" and not at for own in columns for at in range(own.width)]
    counts, centres = sums["counts"].double(), bin_centres()
    values = (counts > 0).sum(1)
    binary = counts[:, (centres == 0) | ((centres - 1).abs() < 1e-6)].sum(1) == counts.sum(1)
    measured = centres.clamp(-20, 20).sinh()
    light = _moments(counts, measured)[2] < MAX_KURTOSIS
    sinh = torch.tensor(tamed[: len(counts)], dtype=torch.bool) & light & ~binary
    linear = torch.where(sinh[:, None], measured, centres)
    mean, deviation, _ = _moments(counts, linear)
    low = linear.masked_fill(counts == 0, torch.inf).amin(1)
    high = linear.masked_fill(counts == 0, -torch.inf).amax(1)
    # A trend may go on for as long again as it was seen.
    reach = high - low
    reach[schema.lag_inputs] *= 100  # and earlier labels go wherever the labels do
    bounds = torch.stack([low - reach, high + reach])
    standard = torch.stack([mean * ~binary, torch.where(binary, 1, 1 / deviation) * (values > 1)])
    # An embedding's many inputs would leave no knot for the numbers beside it.
    curved = sorted({*(values > 2).nonzero()[:, 0].tolist()} - {*schema.embedded_inputs})
    knots = min(MAX_KNOTS, max_ramps // max(len(curved), 1), int(sums["rows"]) // MIN_ROWS_PER_KNOT)
    ramps = [(at, *ramp) for at in curved if knots > 1 for ramp in _ramps(counts[at], knots)]
    inputs = [at for at, _, _ in ramps]
    tensors = {
        "sinh": sinh[:, None].float(),
        "bounds": bounds[..., None].float(),
        "standard": standard[..., None].nan_to_num(0, 0, 0).float(),
        "ramp_inputs": torch.tensor(inputs, dtype=torch.int32),
        "ramps": torch.tensor([ramp[1:] for ramp in ramps]).view(-1, 2).T[..., None].contiguous(),
    }
    sparse, sparse_columns = _sparse_basis(schema, sums, scores)
    kinds = torch.tensor([INTERCEPT] + [LINEAR] * len(counts) + [RAMPS] * len(ramps))
    texts = torch.tensor([own.kind == "text" for own in columns] + [False])
    return Basis(
        tensors | sparse,
        torch.cat(
            [torch.tensor([-1, *column_of, *(column_of[at] for at in inputs)]), sparse_columns]
        ),
        torch.cat([kinds, torch.where(texts[sparse_columns], TEXT, IDS)]),
        len(kinds),
    )


def bin_centres() -> Tensor:
    return ((torch.arange(BINS).double() - BINS / 2) * STEP).sinh() / FINENESS


def _moments(counts: Tensor, values: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The mean, the standard deviation and the kurtosis."""
    shares = counts / counts.sum(1, True)
    mean = (shares * values).sum(1, True)
    second, fourth = ((shares * (values - mean) ** power).sum(1) for power in (2, 4))
    return mean[:, 0], second.sqrt(), fourth / second**2


def _ramps(counts: Tensor, count: int) -> list[tuple[float, float]]:
    """Each one's start and slope. They rise away from the median, so most rows have 0."""
    below = counts.cumsum(0) / counts.sum()
    shares = torch.linspace(0, 1, count + 1).clamp(0.002, 0.998).double()
    knots = bin_centres()[torch.searchsorted(below, shares).unique()].tolist()
    median = bin_centres()[torch.searchsorted(below, 0.5)]
    return [(a, 1 / (b - a)) if a >= median else (b, 1 / (a - b)) for a, b in pairwise(knots)]


def _sparse_basis(schema: Schema, sums: Tensors, scores: int) -> tuple[Tensors, Tensor]:
    """The commonest ids and n-grams get weights. Place 0 stands for all the others."""
    kinds = [(at, own) for at, own in enumerate(schema.columns) if own.size]
    sizes = torch.tensor([own.size for _, own in kinds], dtype=torch.int64)
    column = torch.tensor([at for at, _ in kinds], dtype=torch.int64).repeat_interleave(sizes)
    # One row's n-gram tells nothing of any other's, but an id may well come again.
    needed = torch.tensor([1 + (own.kind == "text") for _, own in kinds]).repeat_interleave(sizes)
    counts = sums.get("sparse", torch.zeros(0))
    counts = counts * (counts >= needed)
    kept = counts.argsort(descending=True, stable=True)[: MAX_SPARSE_WEIGHTS // scores]
    kept = kept[counts[kept] > 0].sort().values
    places = torch.zeros(len(counts), dtype=torch.int32)
    places[kept] = torch.arange(1, len(kept) + 1, dtype=torch.int32)
    rarity = torch.cat([torch.zeros(1), 1 + (sums["rows"] / counts[kept]).log()])
    return {"places": places, "rarity": rarity}, torch.cat([torch.tensor([-1]), column[kept]])
