"""A mixed-effects model: terms that all users share, and one user's intercept and slopes."""

import math

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from fedpersonal.errors import BadInputError
from fedpersonal.models.tables import Tables
from fedpersonal.schema import Schema, Task

# In a product, a standardized input counts for no more, or one outlier would be raised to a power.
MAX_FACTOR = 3.0
# Laplace's approximation understates how far a classifier's users differ, so their prior is wider.
WIDENING = 2.0

_INDICES = "ramp_inputs", "products", "slopes", "places"
_VALUES = "sinh", "bounds", "standard", "ramps", "means", "rarity", "weights", "noise"


def contrasts(schema: Schema) -> Tensor:
    """From a model's scores to its logits or quantities.

    Two classes need one score. Ordered ones get cosines of rising frequency, so that most of an
    effect is one number: a shift towards the higher classes.
    """
    classes = schema.outputs
    if schema.task is Task.REGRESSION or (classes > 2 and not schema.ordered):
        return torch.eye(classes)
    if classes == 2:
        return torch.tensor([[0.0, 1.0]])
    angles = (torch.arange(classes) + 0.5) * torch.arange(1, classes)[:, None] * math.pi / classes
    return angles.cos()


def sparse_inputs(schema: Schema, inputs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """For each id and n-gram of these rows: its row, its column, and its number among all."""
    sizes, widths = (
        torch.tensor([(c.size, c.width) for c in schema.columns if c.size]).to(inputs.device).T
    )
    slots = inputs[:, schema.dense_width :]
    rows, places = slots.nonzero(as_tuple=True)
    columns = torch.repeat_interleave(widths)[places]
    return rows, columns, slots[rows, places].long() + (sizes.cumsum(0) - sizes)[columns]


def first_rows(schema: Schema, inputs: Tensor) -> Tensor:
    """A column that is 1 where a quantity has lags, and the row no earlier label."""
    if schema.task is Task.REGRESSION and (lags := schema.lag_inputs):
        return inputs[:, lags[-2], None].float()
    return inputs.new_zeros(inputs.shape[0], 1, dtype=torch.float32)


class MixedModel(Tables):
    """A row's scores are `terms @ weights + z @ effects`, where z is 1 and the centred `slopes`.

    The terms are 1, each dense input, ramps between an input's quantiles, `products` of two of
    those, and last the ids and n-grams. `covariance` says how uncertain the effects are.
    `first_noise` is the squared error on rows without earlier labels.
    """

    sinh: Tensor
    bounds: Tensor
    standard: Tensor
    ramp_inputs: Tensor
    ramps: Tensor
    products: Tensor
    slopes: Tensor
    means: Tensor
    places: Tensor
    rarity: Tensor
    weights: Tensor
    noise: Tensor
    first_noise: Tensor
    effects: Tensor
    covariance: Tensor

    def __init__(self, schema: Schema) -> None:
        if schema.task.reads_tokens:
            raise BadInputError("`mixed` cannot read tokens")
        values = dict.fromkeys((*_VALUES, "first_noise", "effects", "covariance"), torch.float32)
        super().__init__(**dict.fromkeys(_INDICES, torch.int32), **values)
        self.schema, self._contrasts = schema, contrasts(schema)

    def terms(self, inputs: Tensor) -> Tensor:
        """The dense ones, with a row for each term and a column for each row of `inputs`."""
        given = inputs[:, : self.schema.dense_width].T.contiguous()
        linear = given.lerp(given.clamp(-20, 20).sinh(), self.sinh).clamp(*self.bounds)
        ramps = (given[self.ramp_inputs] - self.ramps[0]).mul_(self.ramps[1]).clamp_(0, 1)
        ones = given.new_ones(1, inputs.shape[0])
        main = torch.cat([ones, (linear - self.standard[0]) * self.standard[1], ramps])
        if not len(self.products):
            return main
        first, second = main[self.products.T].clamp_(-MAX_FACTOR, MAX_FACTOR)
        return torch.cat([main, first * second])

    def sparse_terms(self, inputs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Where each row's begin, their places among the sparse weights, and their values.

        Those are inverse document frequencies, of length 1 in each row and column.
        """
        rows, columns, numbers = sparse_inputs(self.schema, inputs)
        places, cells = self.places[numbers], rows * len(self.schema.columns) + columns
        values = self.rarity[places]
        squares = values.new_zeros(len(inputs) * len(self.schema.columns))
        lengths = squares.index_add_(0, cells, values.square()).sqrt_().clamp_(min=1e-6)
        starts = torch.searchsorted(rows.contiguous(), torch.arange(len(inputs) + 1).to(rows))
        return starts.int(), places, values / lengths[cells]

    def sparse_scores(self, inputs: Tensor, weights: Tensor) -> Tensor:
        starts, places, values = self.sparse_terms(inputs)
        return embedding_bag(places, weights, starts[:-1], mode="sum", per_sample_weights=values)

    def personal_terms(self, terms: Tensor) -> Tensor:
        return (terms[self.slopes] - self.means).T

    def forward(self, inputs: Tensor) -> Tensor:
        """Logits, drawn towards 0 as far as the user's effects are uncertain, or quantities."""
        inputs = inputs.flatten(1).float()
        if not len(self.weights):
            return inputs.new_zeros(inputs.shape[0], self.schema.outputs)
        terms = self.terms(inputs)
        own = self.personal_terms(terms)
        scores = terms.T @ self.weights[: len(terms)] + (own[:, None] @ self.effects.mT)[:, 0]
        if len(self.rarity) > 1:
            scores = scores + self.sparse_scores(inputs, self.weights[len(terms) :])
        if self.schema.task is Task.REGRESSION:
            return scores
        # MacKay's approximation to the mean of a sigmoid over a normal distribution.
        shrinkage = (1 + math.pi / 8 * self._variance(own) / WIDENING).rsqrt()
        return scores @ self._contrasts.to(scores) * shrinkage

    def deviation(self, inputs: Tensor) -> Tensor:
        """Of a quantity around its prediction, from the noise and the user's uncertain effects."""
        inputs = inputs.flatten(1).float()
        usual = self.noise + self._variance(self.personal_terms(self.terms(inputs)))
        return usual.maximum(self.first_noise * first_rows(self.schema, inputs)).sqrt()

    def _variance(self, own: Tensor) -> Tensor:
        return ((own[:, None] @ self.covariance)[:, 0] * own).sum(1, keepdim=True).clamp(min=0)
