"""The server's side of `mixed`: from each round's sums to better weights and variances."""

import torch
from torch import Tensor

from fedpersonal.core.tensors import Tensors
from fedpersonal.methods.mixed import products
from fedpersonal.methods.mixed.basis import (
    IDS,
    INTERCEPT,
    LINEAR,
    PRODUCTS,
    TEXT,
    Basis,
    first_scores,
)
from fedpersonal.methods.mixed.effects import score_covariance
from fedpersonal.methods.mixed.first_rows import first_noise
from fedpersonal.methods.mixed.variances import capped, learned_noise, learned_variances
from fedpersonal.models.mixed import WIDENING
from fedpersonal.schema import Schema, Task

# Of all blocks of the Hessian together. Beyond it, the scores share one.
MAX_HESSIAN_VALUES = 2**21
# The first prior variance of each kind of shared term, and of users' intercepts and slopes.
FIRST_VARIANCES = torch.tensor([1e4, 0.3, 0.03, 0.3, 0.3, 5.0]).double()
FIRST_EFFECTS = torch.tensor([0.5, 0.03]).double()
MAX_LOGIT_STEP = 3.0
# For a text whose variance over a row is at least this share of the noise.
TEXT_WIDENING, CLEAR_SIGNAL = 6.0, 0.3


class Solver:
    """Conjugate gradients on the shared weights, preconditioned by blocks of the Hessian.

    Nodes multiply the whole Hessian with a few `directions`, which gives the best step among them
    a round later. So neither the ties between classes nor those of sparse terms need a matrix.
    The weights are those of the main terms, then of the `products`, then of the sparse terms.
    """

    def __init__(self, schema: Schema, basis: Basis, sums: Tensors, personal: bool) -> None:
        self._schema, self._basis, self.rows = schema, basis, float(sums["rows"])
        intercept, self._unit = first_scores(schema, sums)
        self._quantity, self.scores, self.noise = (
            schema.task is Task.REGRESSION,
            len(intercept),
            self._unit,
        )
        self._first_noise = torch.tensor([self._unit])
        self.products = torch.zeros(0, 2, dtype=torch.int64)
        self._weights = intercept.new_zeros(len(basis.kinds), self.scores)
        self._weights[0] = intercept
        self._variances = self._first_variances(basis.kinds)
        self._directions = intercept.new_zeros(len(basis.kinds), 3, self.scores)
        self._slopes = torch.zeros(int(personal), dtype=torch.int64)
        self._effects = self._first_effects(self._slopes)
        self._means = intercept.new_zeros(basis.main)
        self._freedom, self._proposed, self._room, self._settled = 0.0, 0, 0, False
        classes = self.scores == schema.outputs > 2 and not self._quantity
        self._needed = products.threshold(basis.main, self.scores - classes)

    def model(self) -> Tensors:
        """With the effects of a user who has no rows."""
        variances = self._effects.T.float().contiguous()
        return self._basis.tensors | {
            "products": self.products.int(),
            "slopes": self._slopes.int(),
            "means": (self._means[self._slopes] * (self._slopes > 0))[:, None].float(),
            "weights": self._weights.float(),
            "noise": torch.tensor([self.noise]),
            "first_noise": self._first_noise,
            "effects": torch.zeros_like(variances),
            "covariance": score_covariance(self._schema, variances.flatten().diag()[None])[0],
            "precision": 1 / variances,
        }

    def request(self, curvature: bool, pairs: bool = False, slopes: bool = False) -> Tensors:
        """Beside the gradient, it may ask for the Hessian or evidence on products or slopes."""
        asked = self.model() | {"directions": self._directions.float()}
        if curvature:
            apart = self.scores * self._dense**2 <= MAX_HESSIAN_VALUES
            asked["blocks"] = torch.tensor(self.scores if apart else 1)
        if pairs:
            asked["centres"] = self._means[: self._basis.main, None].float()
        if slopes:
            asked["inputs"] = (self._basis.kinds == LINEAR).nonzero()[:, 0]
        return asked

    def update(self, sums: Tensors) -> float:
        """Returns the loss for each row before this step, with the noise's share."""
        sums = {name: own.double() for name, own in sums.items()}
        loss = float(sums["loss"] / self.rows + self._quantity * torch.tensor(self.noise).log() / 2)
        gradients = sums["gradients"].unflatten(1, (-1, self.scores))
        step, gradient = self._best_step(gradients[:, 0], gradients[:, 1:])
        self._weights += step
        self._learn_effects(sums)
        if "hessians" in sums:
            self._means, self._diagonal = sums["terms"] / self.rows, sums["diagonal"]
            self._hessians = sums["hessians"]
            kept = self._select(gradient)
            step, gradient = step[kept], gradient[kept]
            if not self._settled:
                self._learn_variances(gradient)
        newton = self._newton(gradient)
        dense = newton * (torch.arange(len(newton)) < self._dense)[:, None]
        self._directions = torch.stack([dense, newton - dense, step], 1)
        if "hessians" in sums and self.scores == 1:  # its one block is the whole dense Hessian
            self._weights += self._limit(dense) * dense
        return loss

    def add_slopes(self, sums: Tensors, count: int, on_lags: bool) -> None:
        """On the inputs where users differ most."""
        squares, curvature, spread = sums["slope test"]
        evidence = ((squares - curvature) / spread.sqrt()).masked_fill(curvature < 1e-3, -torch.inf)
        evidence[[] if on_lags else self._schema.lag_inputs] = -torch.inf
        best = evidence.argsort(descending=True, stable=True)[:count]
        new = 1 + best[evidence[best] > -torch.inf].sort().values
        self._slopes = torch.cat([self._slopes, new])
        self._effects = torch.cat([self._effects, self._first_effects(new)])

    def propose_products(self, sums: Tensors, count: int) -> None:
        """The next Hessian keeps at most `count` of them."""
        end, basis = self._dense, self._basis
        first = self._first_variances(torch.tensor([PRODUCTS]))
        variance = torch.cat([self._variances[basis.main : end], first]).log().mean(0).exp()
        columns, precision = basis.columns[: basis.main], 1 / float(variance.max())
        new = products.propose(sums, self.products, columns, 2 * count, precision, self._needed)
        self.products, self._proposed, self._room = torch.cat([self.products, new]), len(new), count

        def widened(values: Tensor, filler: Tensor | float) -> Tensor:
            added = values.new_ones(len(new), *values.shape[1:]) * filler
            return torch.cat([values[:end], added, values[end:]])

        self._weights, self._directions = widened(self._weights, 0), widened(self._directions, 0)
        self._variances = widened(self._variances, variance)

    def settle(self) -> bool:
        """Ends the learning of variances, and widens those that it understates. Returns if any.

        A word's n-grams come together, which a diagonal takes for more freedom than there is. A
        text that has shown no signal stays as it is.
        """
        self._settled, sparse = True, slice(self._basis.main, None)
        self._effects = self._effects * (1 if self._quantity else WIDENING)
        columns, texts = self._basis.columns[sparse] + 1, self._basis.kinds[sparse, None] == TEXT
        variances = self._variances[self._dense :]
        shares = (variances * self._diagonal).mean(1) / self.rows
        signal = shares.new_zeros(len(self._schema.columns) + 1).index_add_(0, columns, shares)
        variances *= (
            1
            + (TEXT_WIDENING - 1) * texts * (signal[columns, None] / CLEAR_SIGNAL).clamp(max=1) ** 2
        )
        return bool(texts.any()) or (len(self._slopes) > 0 and not self._quantity)

    @property
    def _dense(self) -> int:
        return self._basis.main + len(self.products)

    def _with_products(self, of_basis: Tensor, of_products: Tensor) -> Tensor:
        return torch.cat([of_basis[: self._basis.main], of_products, of_basis[self._basis.main :]])

    def _first_variances(self, kinds: Tensor) -> Tensor:
        # A quantity's scores vary by about 1 in all, and logits by several.
        largest = self._unit if self._quantity else torch.inf
        first = FIRST_VARIANCES[kinds] * self._unit
        return first.where(kinds == INTERCEPT, first.clamp(max=largest))[:, None].repeat(
            1, self.scores
        )

    def _first_effects(self, slopes: Tensor) -> Tensor:
        return (FIRST_EFFECTS[(slopes > 0).long(), None] * self.noise).repeat(1, self.scores)

    def _best_step(self, gradient: Tensor, products: Tensor) -> tuple[Tensor, Tensor]:
        """Along the directions. Also returns the likelihood's gradient after that step."""
        directions, precision = self._directions, 1 / self._variances
        small = torch.einsum("wak,wbk->ab", directions, products + directions * precision[:, None])
        slope = torch.einsum("wak,wk->a", directions, gradient - precision * self._weights)
        scale = small.diagonal().clamp(min=1e-30).rsqrt()
        inverse = torch.linalg.pinv(small * scale * scale[:, None], rtol=1e-4, hermitian=True)
        shares = scale * (inverse @ (scale * slope))
        shares *= self._limit(directions.mT @ shares)
        return directions.mT @ shares, gradient - products.mT @ shares

    def _limit(self, step: Tensor) -> float:
        """The share of it to take, since a classifier's curvature holds only nearby."""
        largest = float(step[: self._dense].abs().max())
        return 1.0 if self._quantity else MAX_LOGIT_STEP / max(largest, MAX_LOGIT_STEP)

    def _blocks(self, gradient: Tensor) -> tuple[Tensor, Tensor]:
        """The dense Hessians and gradients with their priors, both by block."""
        size, blocks = self._dense, len(self._hessians)
        precision = (1 / self._variances[:size]).view(size, blocks, -1).mean(2).T
        # The nodes sum in 32 bits, which can leave a singular Hessian indefinite.
        margin = 1e-5 * self._hessians.diagonal(0, 1, 2).abs() + 1e-6 * self.rows / self.noise
        whole = (gradient - self._weights / self._variances)[:size].view(size, blocks, -1)
        return self._hessians + (precision + margin).diag_embed(), whole.transpose(0, 1)

    def _newton(self, gradient: Tensor) -> Tensor:
        hessians, by_block = self._blocks(gradient)
        dense = torch.cholesky_solve(by_block, torch.linalg.cholesky(hessians))
        precision = 1 / self._variances[self._dense :]
        sparse = gradient[self._dense :] - precision * self._weights[self._dense :]
        return torch.cat([dense.transpose(0, 1).flatten(1), sparse / (self._diagonal + precision)])

    def _select(self, gradient: Tensor) -> Tensor:
        """Drops the proposed products that gain too little. Returns the weights that stay."""
        size, kept = self._dense, torch.arange(len(self._weights))
        if self._proposed:
            chosen = products.select(
                *self._blocks(gradient), self._proposed, self._room, self._needed
            )
            dense = torch.cat([kept[: size - self._proposed], kept[chosen]])
            kept, self._proposed = torch.cat([dense, kept[size:]]), 0
            self.products = self.products[dense[self._basis.main :] - self._basis.main]
            self._means, self._hessians = self._means[dense], self._hessians[:, dense][:, :, dense]
            self._weights, self._variances = self._weights[kept], self._variances[kept]
        return kept

    def _learn_variances(self, gradient: Tensor) -> None:
        """A column's terms of one kind share a variance, and each product has its own."""
        size, numbers = self._dense, torch.arange(len(self.products))
        kinds = self._with_products(self._basis.kinds, torch.full_like(numbers, PRODUCTS))
        columns = self._with_products(self._basis.columns, numbers) + 1
        groups, first = kinds * (columns.max() + 1) + columns, self._first_variances(kinds)
        # Sparse weights take some rounds to move, and would look small until then.
        learned = (kinds != INTERCEPT) & ((kinds < IDS) | self._weights[size:].any())
        hessians, by_block = self._blocks(gradient)
        inverse = torch.cholesky_inverse(torch.linalg.cholesky(hessians))
        weights, newton = self._weights.clone(), (inverse @ by_block).transpose(0, 1).flatten(1)
        weights[:size] += newton / min(self.scores, 2)  # blocks overshoot where classes compete
        dense = 1 - inverse.diagonal(0, 1, 2).T / self._variances[:size]
        sparse = self._diagonal / (self._diagonal + 1 / self._variances[size:])
        freedom = torch.cat([dense, sparse.expand(-1, self.scores)]).clamp(min=0)
        found = learned_variances(weights**2, freedom, first, kinds, groups, self._schema.ordered)
        self._variances[learned] = capped(found, self._unit)[learned]
        self._freedom = float(freedom.sum())

    def _learn_effects(self, sums: Tensors) -> None:
        freedom = self._freedom
        if len(self._slopes):
            first, kinds = self._first_effects(self._slopes), (self._slopes > 0).long()
            groups, ordered = self._basis.columns[self._slopes] + 1, self._schema.ordered
            found = learned_variances(
                sums["squares"].T, sums["freedom"].T, first, kinds, groups, ordered
            )
            self._effects = self._effects if self._settled else capped(found, self._unit)
            freedom += float(sums["freedom"].sum())
        if self._quantity:
            values = self.rows * self.scores
            self.noise = learned_noise(sums["loss"], self.noise, values, freedom, self._unit)
            self._first_noise = first_noise(sums, self._unit)
