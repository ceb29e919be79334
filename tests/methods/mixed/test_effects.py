"""The likelihood's derivatives against autograd's, and the mode that Newton's method finds."""

import pytest
import torch
from methods.summing import classes, normal, quantity
from torch.autograd.functional import hessian
from torch.nn.functional import cross_entropy

from fedpersonal.core.examples import Examples
from fedpersonal.methods.mixed.effects import Likelihood, batches, posterior
from fedpersonal.models.mixed import contrasts

NOISE = torch.tensor([0.7])
SCHEMAS = {
    "quantity": quantity(3),
    "two": classes(3),
    "four": classes(3, 4),
    "ordered": classes(3, 4, ordered=True),
}


@pytest.fixture(params=SCHEMAS)
def case(request):
    """The second user is padded. `loss` is that user's, of its effects."""
    schema, inputs = SCHEMAS[request.param], normal(19, 3)
    mixing = contrasts(schema)
    targets = normal(19, 1, seed=1) if schema.outputs == 1 else normal(19, schema.outputs).argmax(1)
    rows = Examples(inputs, targets)
    (batch,) = batches([rows[:12], rows[12:]])
    offsets = normal(2, 12, len(mixing), seed=2)

    def loss(effects):
        outputs = (offsets[1, :7] + inputs[12:] @ effects.T) @ mixing
        if schema.outputs == 1:
            return ((outputs - targets[12:]) ** 2 / (2 * NOISE)).sum()
        return cross_entropy(outputs, targets[12:], reduction="sum")

    return schema, batch, batch.by_user(batch.inputs), offsets, loss


def test_the_gradient_the_hessian_and_its_products_are_autograds(case):
    schema, batch, terms, offsets, loss = case
    effects, direction = normal(2, offsets.shape[2], 3, seed=3)
    found = Likelihood(schema, batch, offsets + terms @ effects.T, NOISE)
    wanted = hessian(loss, effects).view(effects.numel(), -1)
    (gradient,) = torch.autograd.grad(value := loss(effects.requires_grad_()), effects)
    product = found.times(terms @ direction.T).mT @ terms
    torch.testing.assert_close(
        [found.losses[1], (found.residuals.mT @ terms)[1], found.hessian(terms)[1], product[1]],
        [value, -gradient, wanted, (wanted @ direction.flatten()).view_as(direction)],
        rtol=1e-4,
        atol=1e-4,
    )


def test_a_users_effects_are_the_mode_of_its_posterior(case):
    schema, batch, terms, offsets, loss = case
    precision = torch.tensor([0.5, 1, 4]).expand(offsets.shape[2], 3)
    found = posterior(schema, batch, terms, offsets, precision, NOISE).effects[1]

    def whole(effects):
        return loss(effects) + (precision * effects**2).sum() / 2

    (gradient,) = torch.autograd.grad(whole(found.requires_grad_()), found)
    step = torch.linalg.solve(hessian(whole, found).view(found.numel(), -1), gradient.flatten())
    assert step.abs().max() < 0.05 and found.abs().max() > 0.3
