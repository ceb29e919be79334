"""Small federations for the methods that learn from sums."""

import torch
from helpers import Federation
from torch import nn

from fedpersonal import protocol
from fedpersonal.core.examples import Examples, TrainRows
from fedpersonal.datasets.users import User
from fedpersonal.methods import Call
from fedpersonal.models.factory import build_network
from fedpersonal.schema import Schema, Task


def quantity(width, **more):
    return Schema(Task.REGRESSION, (width,), 1, **more)


def classes(width, count=2, **more):
    return Schema(Task.CLASSIFICATION, (width,), count, **more)


def normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def users_of(inputs, targets, held_out=0):
    """The axes are user and row. A user's last rows validate, and those before them test."""
    each = map(Examples, inputs, targets[..., None] if targets.is_floating_point() else targets)
    end = inputs.shape[1] - held_out
    return {
        f"t{at:03}": User(
            TrainRows(rows[: end - held_out], 1),
            rows[end - held_out : end],
            rows[end:] if held_out else None,
        )
        for at, rows in enumerate(each)
    }


class Summing(Federation):
    def __init__(self, schema, users, nodes=2):
        super().__init__(users, nn.Linear(*schema.input_shape, schema.outputs), nodes, schema)
        self.schema = schema

    def fit(self, method, **settings):
        self.shared = self.start(method, **settings)
        return self

    def model_of(self, user=None):
        """Without a user, as one who has no rows gets it."""
        tensors, call = self.shared, self.strategy.federation.call
        if user:
            tensors = call(protocol.EXPORT, [Call(user)], self.shared, epochs=[0])[0].tensors
        return build_network(self.schema, 0, **self.strategy.method.architecture).holding(tensors)

    def score(self):
        """The mean over users, on test rows."""
        results = self.strategy.evaluate(list(self.users), self.shared, [0]).values()
        return sum(next(iter(own.scores[0].values())) for own in results) / len(results)
