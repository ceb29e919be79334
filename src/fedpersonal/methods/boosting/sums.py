"""A node's step: histograms for the trees that are growing, and sums for those that are whole."""

import torch
from scipy.sparse import csc_array
from torch import Tensor

from fedpersonal.core.examples import Examples
from fedpersonal.core.tensors import Tensors, under_prefix
from fedpersonal.methods.exchange import Cohort
from fedpersonal.methods.mixed.effects import Batch, Likelihood
from fedpersonal.methods.mixed.first_rows import first_sums, first_weight
from fedpersonal.models.boosting import BoostedTrees, leaves, tree_scores
from fedpersonal.models.mixed import first_rows
from fedpersonal.schema import Schema, Task

# An input has this many fine bins. A tree joins them in fours, from an offset of its own.
FINE_BINS, JOINED = 64, 4
BINS = FINE_BINS // JOINED + 1
# A profile is of a user's first rows, so that more rows leave it as it is. With few others, the
# trees would learn those rows' labels from it.
PROFILE_ROWS, MIN_PROFILED_ROWS = 32, 64


def profiles(cohort: Cohort) -> Tensor:
    """How each user's first labels differ from all users', in the first few scores."""
    intercept, width = cohort.shared["intercept"], len(cohort.shared["profile"])
    found = torch.zeros(len(cohort.train), width)
    if users := [at for at, rows in enumerate(cohort.train) if len(rows) >= MIN_PROFILED_ROWS]:
        targets = torch.stack([cohort.train[at].targets[:PROFILE_ROWS] for at in users])
        batch = Batch(users, targets, targets, torch.ones(len(users), PROFILE_ROWS, 1))
        scores = intercept.expand(len(users), PROFILE_ROWS, -1)
        residuals = Likelihood(cohort.schema, batch, scores, torch.ones(1)).residuals
        found[users] = residuals.mean(1)[:, :width]
    return found


def lag_moments(cohort: Cohort) -> Tensors:
    """For a quantity: the sums of products of 1, the lags and the targets."""
    schema, rows = cohort.schema, Examples.joined(cohort.train)
    if schema.task is not Task.REGRESSION or not schema.lag_inputs:
        return {}
    targets = rows.targets.view(len(rows), schema.outputs)
    both = torch.cat([torch.ones(len(rows), 1), rows.inputs[:, schema.lag_inputs], targets], 1)
    return {"moments": both.double().T @ both.double()}


def row_weights(schema: Schema, inputs: Tensor, shared: Tensors) -> Tensor:
    weight = first_weight(shared["noise"], shared["first_noise"])
    return 1 - (1 - weight) * first_rows(schema, inputs)


def cohort_sums(cohort: Cohort) -> Tensors:
    """Two models share their splits: the first learns from train rows, the second from all."""
    schema, asked, state = cohort.schema, cohort.shared, cohort.state
    parts = [*cohort.train, *cohort.validation]
    rows, trained = Examples.joined(parts), sum(map(len, cohort.train))
    sizes = torch.tensor(list(map(len, parts)))
    owners = torch.arange(len(cohort.train)).repeat(2).repeat_interleave(sizes)
    dense = rows.inputs.flatten(1)[:, : schema.dense_width].float()
    inputs, new = (
        torch.cat([profiles(cohort)[owners], dense], 1),
        slice(int(state.get("trees", 0)), None),
    )
    added = tree_scores(
        inputs, *(asked[name][new] for name in ("features", "thresholds", "values"))
    )
    if "scores" not in state:
        state["scores"] = BoostedTrees(schema).holding(asked).start(dense).repeat(1, 2)
    scores = state["scores"] = state["scores"] + added
    scores, present = scores.unflatten(1, (2, -1)).transpose(0, 1), torch.ones(2, len(rows), 1)
    present[0, trained:] = 0
    weights = row_weights(schema, dense, asked)
    present, held_out = present * weights, (1 - present) * weights

    def at(effects: Tensor, present: Tensor) -> Likelihood:
        batch = Batch([], inputs, rows.targets.expand(2, *rows.targets.shape), present)
        return Likelihood(schema, batch, scores + effects[:, owners], asked["noise"])

    effects = state.get("effects", scores.new_zeros(2, len(cohort.train), scores.shape[2]))
    found, precision = at(effects, present), asked["precision"]
    gradient, curvature = (
        torch.zeros_like(effects).index_add_(1, owners, own)
        for own in (found.residuals, found.curvature)
    )
    step = (gradient - precision * effects) / (curvature + precision)
    if schema.task is not Task.REGRESSION:  # the diagonal overshoots where classes compete
        step = (step / min(scores.shape[2], 2)).clamp(-1, 1)
    state |= {"effects": (effects := effects + step), "trees": torch.tensor(len(asked["values"]))}
    found = at(effects, present)
    sums = {
        "loss": found.losses[0],
        "validation loss": at(effects, held_out).losses[0],
        "squares": effects[0].square().sum(0),
        "freedom": (curvature / (curvature + precision))[0].sum(0),
    }
    if schema.task is Task.REGRESSION:
        errors = rows.targets.view_as(scores[0]) - scores[0]
        sums |= first_sums(first_rows(schema, dense)[:trained], errors[:trained])
    depth = asked["values"].shape[1].bit_length() - 1
    if whole := under_prefix(f"{depth}.", asked):
        places = leaves(inputs, whole["features"], whole["thresholds"], depth)
        sums["leaves"] = _by_cell(
            places, 2**depth, torch.cat([*found.residuals, *found.curvature], 1)
        )
    values = torch.cat([found.residuals[0], found.curvature[0].mean(1, True), present[0]], 1)
    return sums | _histograms(inputs[:trained], values[:trained], asked, depth)


def _histograms(inputs: Tensor, values: Tensor, asked: Tensors, levels: int) -> Tensors:
    """For each depth, by tree, input, node and bin."""
    fine, sums = torch.searchsorted(asked["edges"], inputs.T.contiguous()).T.contiguous(), {}
    for depth in range(levels):
        if trees := under_prefix(f"{depth}.", asked):
            nodes = leaves(inputs, trees["features"], trees["thresholds"], depth)
            bins = (fine[:, trees["inputs"]] + trees["offsets"][:, None]) >> 2  # by JOINED
            cells = (bins + BINS * nodes[..., None]).flatten(1)
            sums[f"depth {depth}"] = _by_cell(cells, BINS * 2**depth, values)
    return sums


def _by_cell(cells: Tensor, width: int, values: Tensor) -> Tensor:
    """For each column of `cells`, the sums of the rows' `values` in each of its `width` cells."""
    rows, count = cells.shape
    places = (cells + width * torch.arange(count)).flatten().numpy()
    parts = torch.ones(len(places)).numpy(), places, (count * torch.arange(rows + 1)).numpy()
    sums = csc_array(parts, (count * width, rows)) @ values.contiguous().numpy()
    return torch.from_numpy(sums).view(count, width, -1)
