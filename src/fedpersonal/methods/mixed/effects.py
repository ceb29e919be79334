"""Each user's own effects, by Newton's method, for many users at once."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import softplus
from torch.nn.utils.rnn import pad_sequence

from fedpersonal.core.examples import Examples
from fedpersonal.models.mixed import contrasts
from fedpersonal.schema import Schema, Task

# Of one batch: its rows with their padding, and the padding that is not worth another batch.
MAX_ROWS, FREE_PADDING = 2**13, 400
MAX_STEPS, WARM_STEPS, MAX_HALVINGS = 30, 2, 8
# A step that would gain less log likelihood than this for every user is not taken.
TOLERANCE = 1e-2


class Batch(NamedTuple):
    """Users of like size, each padded to the same number of rows. `present` is 0 for padding."""

    users: list[int]
    inputs: Tensor
    targets: Tensor
    present: Tensor

    def by_user(self, values: Tensor) -> Tensor:
        """Of values with a first axis for all rows."""
        return torch.unflatten(values, 0, self.present.shape[:2])


def batches(users: Sequence[Examples]) -> Iterator[Batch]:
    """Of the users who have rows."""
    sizes = [len(rows) for rows in users]
    left = sorted((at for at, size in enumerate(sizes) if size), key=sizes.__getitem__)
    while left:
        chosen = [left.pop()]
        longest = rows = sizes[chosen[0]]
        while left:
            padded, rows = longest * (len(chosen) + 1), rows + sizes[left[-1]]
            if padded > min(MAX_ROWS, 1.25 * rows + FREE_PADDING):
                break
            chosen.append(left.pop())
        inputs = pad_sequence([users[at].inputs for at in chosen], True).flatten(0, 1)
        targets = pad_sequence([users[at].targets for at in chosen], True)
        present = torch.arange(longest) < torch.tensor([sizes[at] for at in chosen])[:, None]
        yield Batch(chosen, inputs.flatten(1).float(), targets, present[..., None].float())


class Likelihood:
    """Of a batch at these `scores`, which have the axes user, row and score.

    `residuals` is its gradient there, and `curvature` the diagonal of its negative Hessian.
    """

    def __init__(self, schema: Schema, batch: Batch, scores: Tensor, noise: Tensor) -> None:
        self.scores, self._present, self._chances = scores, batch.present, None
        if schema.task is Task.REGRESSION:
            errors = batch.targets.reshape(scores.shape).float() - scores
            losses, residuals, curvature = errors**2 / (2 * noise), errors / noise, 1 / noise
        elif schema.outputs == 2:
            chances, targets = scores.sigmoid(), batch.targets[..., None]
            losses, residuals = softplus(scores) - targets * scores, targets - chances
            curvature = chances * (1 - chances)
        else:
            self._contrasts = contrasts(schema)
            logs = (scores @ self._contrasts).log_softmax(-1)
            self._chances, losses = (
                logs.exp() * batch.present,
                -logs.gather(2, batch.targets[..., None]),
            )
            self._mean = self._chances @ self._contrasts.T
            residuals = self._contrasts.T[batch.targets] - self._mean
            curvature = (self._chances @ self._contrasts.T**2 - self._mean**2).clamp(min=0)
        self.losses = (losses * batch.present).sum((1, 2))
        self.residuals = residuals * batch.present
        self.curvature = (curvature * batch.present).expand_as(scores)

    def times(self, changes: Tensor) -> Tensor:
        """The negative Hessian times `changes` of the scores, or times several of them."""
        if self._chances is None:
            return self.curvature * changes
        whole = (self._chances * (changes @ self._contrasts)) @ self._contrasts.T
        return whole - self._mean * (self._mean * changes).sum(-1, keepdim=True)

    def hessian(self, terms: Tensor) -> Tensor:
        """The negative one, for each user, in its effects: by score, and within that by term."""
        (users, _, width), count = terms.shape, self.scores.shape[-1]
        weights = self.curvature if self._chances is None else self._chances
        blocks = _outer(weights, terms).mT @ terms
        if count == 1:
            return blocks
        mixing = torch.eye(count) if self._chances is None else self._contrasts
        by_class = blocks.view(users, -1, width, width).permute(0, 2, 3, 1)[:, None]
        whole = (by_class * mixing[:, None, None]) @ mixing.T
        whole = whole.transpose(3, 4).reshape(users, count * width, -1)
        if self._chances is None:
            return whole
        means = _outer(self._mean, terms)
        return whole.baddbmm_(means.mT, means, alpha=-1)


class Posterior(NamedTuple):
    """Laplace's approximation. `effects` has the axes user, score and term.

    `likelihood` is at those effects, and `expansion` at the earlier ones that gave the Hessian.
    """

    effects: Tensor
    factor: Tensor
    likelihood: Likelihood
    expansion: Likelihood

    @property
    def covariance(self) -> Tensor:
        return torch.cholesky_inverse(self.factor)

    def freedom(self, precision: Tensor) -> Tensor:
        """Of each effect: 1 where the user's rows decide it, and 0 where the prior does."""
        return (1 - precision * self.covariance.diagonal(0, 1, 2).view_as(self.effects)).clamp(
            min=0
        )


def solve(factor: Tensor, gradients: Tensor) -> Tensor:
    """Of gradients with the axes user, score and term, and perhaps a first one before those."""
    columns = gradients.reshape(-1, len(factor), factor.shape[-1]).permute(1, 2, 0)
    return torch.cholesky_solve(columns, factor).permute(2, 0, 1).reshape(gradients.shape)


def posterior(
    schema: Schema,
    batch: Batch,
    terms: Tensor,
    offsets: Tensor,
    precision: Tensor,
    noise: Tensor,
    earlier: Tensor | None = None,
    tolerance: float = TOLERANCE,
) -> Posterior:
    """For the scores `offsets + terms @ effects`, under normal priors of this `precision`.

    The `earlier` scores of the round before are near the mode, so one Hessian serves.
    """

    def at(effects: Tensor) -> tuple[Likelihood, Tensor]:
        found = Likelihood(schema, batch, offsets.baddbmm(terms, effects.mT), noise)
        return found, found.losses + (precision * effects**2).sum((1, 2)) / 2

    shape = len(terms), offsets.shape[-1], terms.shape[-1]
    effects, prior = torch.zeros(shape), precision.expand(shape).flatten(1)
    expansion = Likelihood(schema, batch, offsets if earlier is None else earlier, noise)
    factor = cholesky(expansion.hessian(terms), prior)
    if earlier is not None or schema.task is Task.REGRESSION:
        residuals = expansion.residuals + expansion.times(expansion.scores - offsets)
        effects = solve(factor, residuals.mT @ terms)
    likelihood, losses = at(effects)
    steps = MAX_STEPS if earlier is None else WARM_STEPS
    for number in range(0 if schema.task is Task.REGRESSION else steps):
        if earlier is None and number and number % 2 == 0:
            factor, expansion = cholesky(likelihood.hessian(terms), prior), likelihood
        gradient = likelihood.residuals.mT @ terms - precision * effects
        step = solve(factor, gradient)
        for _ in range(MAX_HALVINGS):
            likelihood, new = at(effects + step)
            if not (worse := new > losses * (1 + 1e-5) + TOLERANCE).any():
                break
            step[worse] /= 2
        effects, losses = effects + step, new
        if (gradient * step).sum((1, 2)).max() < tolerance:
            break
    return Posterior(effects, factor, likelihood, expansion)


def cholesky(hessian: Tensor, precision: Tensor) -> Tensor:
    """Of their sum. Rounding can make a singular Hessian indefinite, so its diagonal grows."""
    diagonal = hessian.diagonal(0, -2, -1)
    scale = diagonal.clone()
    diagonal += precision + 1e-6 * scale
    for _ in range(4):
        factor, failed = torch.linalg.cholesky_ex(hessian)
        if not failed.any():
            break
        diagonal += (failed > 0)[..., None] * 1e-2 * (diagonal.abs() + scale.mean(-1, True))
    found: Tensor = factor
    return found


def score_covariance(schema: Schema, covariance: Tensor) -> Tensor:
    """For each user, one matrix over terms: of a quantity, or of the gap between two logits."""
    mixing = contrasts(schema)
    if schema.task is Task.REGRESSION:
        mixing = mixing / len(mixing)
    elif schema.ordered:
        gaps = mixing.diff()
        mixing = gaps @ gaps.T / gaps.shape[1]
    else:
        centred = mixing - mixing.mean(1, True)
        mixing = centred @ centred.T * 2 / (schema.outputs - 1)
    width = covariance.shape[-1] // len(mixing)
    by_score = covariance.view(len(covariance), len(mixing), width, len(mixing), width)
    return torch.einsum("kl,ukilj->uij", mixing, by_score)


def _outer(weights: Tensor, terms: Tensor) -> Tensor:
    return (weights[..., None] * terms[:, :, None]).flatten(2)
