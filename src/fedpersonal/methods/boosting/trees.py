"""The server's side of `boosting`: splits from histograms, and leaves from their sums."""

import torch
from torch import Tensor

from fedpersonal.core.tensors import Tensors, with_prefix
from fedpersonal.methods.boosting.sums import BINS, FINE_BINS, JOINED
from fedpersonal.methods.mixed.basis import bin_centres, first_scores
from fedpersonal.methods.mixed.first_rows import first_noise
from fedpersonal.methods.mixed.variances import capped, learned_noise, mackay
from fedpersonal.schema import Schema, Task

MIN_LEAF_ROWS = 5
# In rows of average curvature: the penalty in a split's gain, and how far a node's value is drawn
# towards its parent's.
PENALTY, SHRINKAGE = 5.0, 10.0
# A level of a tree chooses among this share of the inputs, drawn by what each has lately gained.
INPUT_SHARE, MAX_INPUTS = 0.35, 12
MAX_PROFILE, MAX_LOGIT_STEP = 4, 3.0
# A threshold that no input exceeds. A model that travels must be finite.
NO_SPLIT = torch.finfo(torch.float32).max


class Ensemble:
    """The trees that are whole, those that are growing by their depth, and the users' variance."""

    def __init__(
        self, schema: Schema, sums: Tensors, depth: int, profiled: bool, generator: torch.Generator
    ) -> None:
        self._schema, self._depth, self._generator = schema, depth, generator
        intercept, self._unit = first_scores(schema, sums)
        self.noise, self._rows, scores = self._unit, float(sums["rows"]), len(intercept)
        self._whole = self._new_trees(0) | {"values": torch.zeros(0, 2**depth, 2 * scores)}
        self._growing: dict[int, Tensors] = {}
        profile = torch.zeros(min(scores, MAX_PROFILE) * profiled)
        linear = torch.zeros(schema.dense_width, scores)
        if "moments" in sums:
            intercept, linear[schema.lag_inputs] = _least_squares(sums["moments"], scores)
        self._fixed = {
            "intercept": intercept.float(),
            "linear": linear,
            "effects": torch.zeros(scores),
            "profile": profile,
        }
        evenly = torch.linspace(-1, 1, FINE_BINS - 1) * self._unit**0.5
        self._edges = torch.cat([evenly.expand(len(profile), -1), bin_edges(sums["counts"])])
        self._gains, self._row_curvature = torch.zeros(len(self._edges)), 1.0
        self._variance = torch.full((scores,), 0.3 * self._unit)
        self._first_noise = torch.tensor([self._unit])

    def __len__(self) -> int:
        return len(self._whole["values"])

    def model(self) -> Tensors:
        """Its `values` are those from train rows, and beside them those from all rows."""
        learned = {"noise": torch.tensor([self.noise]), "precision": 1 / self._variance}
        return self._whole | self._fixed | learned | {"first_noise": self._first_noise}

    def begin(self, count: int) -> None:
        if len(self._edges):
            self._growing[0] = self._new_trees(count)

    def request(self) -> Tensors:
        """Also draws the inputs and bins of each growing tree's next level."""
        asked, varies = self.model() | {"edges": self._edges}, self._edges[:, 0].isfinite()
        count = max(min(MAX_INPUTS, round(INPUT_SHARE * int(varies.sum()))), 1)
        chances = (self._gains.sqrt() + 0.3 * self._gains.sqrt().mean() + 1e-9) * (varies + 1e-9)
        for depth, trees in self._growing.items():
            size, generator = len(trees["features"]), self._generator
            trees["inputs"] = chances.expand(size, -1).multinomial(count, generator=generator)
            trees["offsets"] = torch.randint(JOINED, (size,), generator=generator)
            asked |= with_prefix(f"{depth}.", trees)
        return asked

    def update(self, sums: Tensors, rate: float) -> None:
        quantity = self._schema.task is Task.REGRESSION
        if "depth 0" in sums:
            self._row_curvature = max(float(sums["depth 0"][0, :, -2].sum()) / self._rows, 1e-9)
        if whole := self._growing.pop(self._depth, None):
            limit = torch.inf if quantity else MAX_LOGIT_STEP
            whole["values"] = rate * leaf_values(sums["leaves"], self._row_curvature).clamp(
                -limit, limit
            )
            self._whole = {name: torch.cat([own, whole[name]]) for name, own in self._whole.items()}
        self._gains *= 0.9
        for depth, trees in self._growing.items():
            self._gains += split(
                trees, depth, sums[f"depth {depth}"], self._edges, self._row_curvature
            )
        self._growing = {depth + 1: trees for depth, trees in self._growing.items()}
        squares, freedom = sums["squares"], sums["freedom"]
        if not self._schema.ordered:
            squares, freedom = squares.sum().expand_as(squares), freedom.sum()
        self._variance = capped(mackay(squares, freedom, 0.1 * self._unit, 0.5), self._unit)
        if quantity:
            values = self._rows * len(squares)
            self.noise = learned_noise(sums["loss"], self.noise, values, float(freedom), self._unit)
            self._first_noise = first_noise(sums, self._unit)

    def _new_trees(self, count: int) -> Tensors:
        shape = count, 2**self._depth - 1
        return {
            "features": torch.zeros(shape, dtype=torch.int32),
            "thresholds": torch.full(shape, NO_SPLIT),
        }


def _least_squares(moments: Tensor, targets: int) -> tuple[Tensor, Tensor]:
    """The intercept and weights, with a little ridge, since lags are much alike."""
    squares, cross = moments[:-targets, :-targets], moments[:-targets, -targets:]
    penalty = (1 + 0.002 * moments[0, 0]) * (torch.arange(len(squares)) > 0)
    solved = torch.linalg.solve(squares + penalty.diag(), cross)
    return solved[0], solved[1:].float()


def bin_edges(counts: Tensor) -> Tensor:
    """For each input, thresholds at its quantiles, halfway between the values on either side.

    An input with few values repeats them, so that joining neighbouring bins loses none.
    """
    edges = torch.full((len(counts), FINE_BINS - 1), torch.inf)
    for own, row in zip(counts.double(), edges, strict=True):
        values, below = bin_centres()[own > 0], own[own > 0].cumsum(0) / own.sum()
        places = torch.arange(len(values) - 1)
        if len(values) > FINE_BINS:
            wanted = torch.arange(1, FINE_BINS).double() / FINE_BINS
            places = torch.searchsorted(below, wanted).clamp(max=len(values) - 2).unique()
        halfway = (values[places] + values[places + 1]) / 2
        repeated = halfway.repeat_interleave(len(row) // max(len(places), 1))
        row[: len(repeated)] = repeated
    return edges


def split(
    trees: Tensors, depth: int, histograms: Tensor, edges: Tensor, row_curvature: float
) -> Tensor:
    """Gives each node at this depth its best split. Returns what each input has gained."""
    count, inputs = trees["inputs"].shape
    below = histograms.view(count, inputs, 2**depth, BINS, -1).cumsum(3)
    total = below[:, :, :, -1:]

    def worth(sums: Tensor) -> Tensor:
        return sums[..., :-2].square().sum(-1) / (sums[..., -2] + PENALTY * row_curvature)

    above = total - below
    gains = worth(below) + worth(above) - worth(total)
    gains *= torch.minimum(below[..., -1], above[..., -1]) >= MIN_LEAF_ROWS
    gain, best = gains.transpose(1, 2).flatten(2).max(2)
    features = trees["inputs"].gather(1, best // BINS)
    last = (JOINED * (best % BINS + 1) - 1 - trees["offsets"][:, None]).clamp(max=FINE_BINS - 2)
    nodes = slice(2**depth - 1, 2 ** (depth + 1) - 1)
    trees["features"][:, nodes] = features
    trees["thresholds"][:, nodes] = edges[features, last].where(gain > 0, NO_SPLIT)
    return torch.zeros(len(edges)).index_add(0, features.flatten(), gain.flatten().clamp(min=0))


def leaf_values(sums: Tensor, row_curvature: float) -> Tensor:
    """Newton's steps, each drawn towards its parent's (hierarchical shrinkage)."""
    trees, width, _ = sums.shape
    values, prior = torch.zeros(1), SHRINKAGE * row_curvature
    for depth in range(width.bit_length()):
        gradient, curvature = sums.view(trees, 2**depth, width >> depth, -1).sum(2).chunk(2, 2)
        parents = values.repeat_interleave(2, 1) if depth else values
        values = (gradient + prior * parents) / (curvature + prior)
    return values
