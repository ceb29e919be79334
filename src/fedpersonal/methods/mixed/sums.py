"""A node's step: sums over its users, in which each user's own effects are eliminated."""

import torch
from scipy.sparse import csr_array
from torch import Tensor

from fedpersonal.core.tensors import Tensors
from fedpersonal.methods.mixed.effects import Batch, Likelihood, cholesky, posterior, solve
from fedpersonal.methods.mixed.first_rows import first_sums, first_weight
from fedpersonal.models.mixed import MixedModel, first_rows
from fedpersonal.schema import Task

# Added to each row's curvature, as by Levenberg. A classifier that is sure has next to none.
DAMPING = 0.002
# A row without earlier labels also counts less in a history of more rows than this.
SHORT_HISTORY, MIN_WEIGHT = 5, 0.02


class Design:
    """A batch's terms, as a matrix with a column for each shared weight."""

    def __init__(self, model: MixedModel, batch: Batch) -> None:
        self.first = batch.by_user(first_rows(model.schema, batch.inputs))
        weight = (SHORT_HISTORY / batch.present.sum(1, True)).square().clamp(min=MIN_WEIGHT)
        weight = weight.minimum(first_weight(model.noise, model.first_noise))
        batch = batch._replace(present=batch.present.lerp(weight, self.first))
        self.batch, self.dense = batch, model.terms(batch.inputs)
        self.personal = batch.by_user(model.personal_terms(self.dense))
        self._sparse = None
        if len(model.rarity) > 1:
            parts = tuple(part.numpy() for part in model.sparse_terms(batch.inputs)[::-1])
            self._sparse = csr_array(parts, (len(batch.inputs), len(model.rarity)))

    def scores(self, weights: Tensor) -> Tensor:
        found = self.dense.T @ weights[: len(self.dense)]
        if self._sparse is not None:
            found += torch.from_numpy(self._sparse @ weights[len(self.dense) :].numpy())
        return self.batch.by_user(found)

    def gradient(self, residuals: Tensor) -> Tensor:
        """The transpose of `scores`."""
        flat = residuals.flatten(0, 1)
        return torch.cat([self.dense @ flat, self.sparse_sums(flat)])

    def sparse_sums(self, values: Tensor, squared: bool = False) -> Tensor:
        if (matrix := self._sparse) is None:
            return torch.zeros(1, values.shape[1])
        if squared:
            matrix = csr_array((matrix.data**2, matrix.indices, matrix.indptr), matrix.shape)
        return torch.from_numpy(matrix.T @ values.contiguous().numpy())


def batch_sums(
    model: MixedModel, batch: Batch, asked: Tensors, earlier: Tensor | None
) -> tuple[Tensors, Tensor]:
    """All that the server `asked` for, and the rows' scores, which are `earlier` next time."""
    design, precision, sums = Design(model, batch), asked["precision"], Tensors()
    batch = design.batch
    own, offsets = design.personal, design.scores(model.weights)
    # The directions go side by side, since one product is quicker than several.
    changes = design.scores(asked["directions"].flatten(1))
    changes = changes.unflatten(2, (-1, offsets.shape[2])).movedim(2, 0)
    if own.shape[-1]:
        found = posterior(model.schema, batch, own, offsets, precision, model.noise, earlier)
        effects, factor, likelihood, expansion = found
        changes = changes - own @ solve(factor, expansion.times(changes).mT @ own).mT
        # As if the effects had reached their mode, or what they have left would pass for shared.
        rest = solve(factor, likelihood.residuals.mT @ own - precision * effects)
        likelihood.residuals -= expansion.times(own @ rest.mT)
        sums |= {"squares": effects.square().sum(0), "freedom": found.freedom(precision).sum(0)}
    else:
        likelihood = expansion = Likelihood(model.schema, batch, offsets, model.noise)
    products = expansion.times(changes) + DAMPING / model.noise * changes * batch.present
    both = torch.cat([likelihood.residuals, products.movedim(0, 2).flatten(2)], 2)
    sums |= {"gradients": design.gradient(both), "loss": likelihood.losses.sum()}
    if model.schema.task is Task.REGRESSION:
        sums |= first_sums(design.first, batch.targets.reshape(offsets.shape) - offsets)
    if "blocks" in asked:
        sums |= _curvature(design, likelihood, precision, int(asked["blocks"]))
    if "centres" in asked:
        sums |= _products(design, likelihood, asked["centres"])
    if "inputs" in asked:
        sums |= _slopes(design, likelihood, asked["inputs"])
    return sums, likelihood.scores


def _curvature(design: Design, likelihood: Likelihood, precision: Tensor, blocks: int) -> Tensors:
    """F'WF - C S C' for each score on its own or, with one block, for their mean."""
    own, weights, hessians = design.personal, likelihood.curvature, []
    if blocks == 1:
        weights, precision = weights.mean(2, True), precision.mean(0, True)
    for weight, prior in zip(weights.sqrt().unbind(2), precision, strict=True):
        scaled = design.dense * weight.flatten()
        hessian = scaled @ scaled.T
        if own.shape[-1]:
            mine = own * weight[..., None]
            cross = mine.mT @ design.batch.by_user(scaled.T)
            factor = cholesky(mine.mT @ mine, prior)
            absorbed = (factor.inverse() @ cross).flatten(0, 1)
            hessian.addmm_(absorbed.T, absorbed, alpha=-1)
        hessians.append(hessian)
    return {
        "hessians": torch.stack(hessians),
        "diagonal": design.sparse_sums(weights.flatten(0, 1), squared=True),
        "terms": design.dense @ (design.batch.present > 0).flatten().float(),
    }


def _products(design: Design, likelihood: Likelihood, centres: Tensor) -> Tensors:
    """The gradient and curvature in the weight of each product of two main terms."""
    centred, residuals = design.dense[: len(centres)] - centres, likelihood.residuals.flatten(0, 1)
    # Where the noise is greater than the model says, so is a gain by chance.
    weights = (likelihood.curvature.flatten(0, 1) + residuals.square()).mean(1) / 2
    return {
        "product gradients": torch.stack([centred @ (centred * own).T for own in residuals.T]),
        "product curvature": centred.square() @ (centred.square() * weights).T,
    }


def _slopes(design: Design, likelihood: Likelihood, inputs: Tensor) -> Tensors:
    """The score test of each input: whether users' own slopes on it differ."""
    terms, weights = (
        design.batch.by_user(design.dense[inputs].T),
        likelihood.curvature.mean(2, True),
    )
    terms = terms - (terms * weights).sum(1, True) / weights.sum(1, True).clamp(min=1e-9)
    curvature = (terms.square() * weights).sum(1)
    squares = (likelihood.residuals.mT @ terms).square().mean(1)
    return {"slope test": torch.stack([squares, curvature, curvature.square()]).sum(1)}
