"""What the methods are checked against: finite differences, closed forms and plain torch."""

import torch
from helpers import (
    SCHEMAS,
    Federation,
    client_of,
    examples,
    learner_of,
    network,
    split_network,
)
from torch import nn
from torch.nn.functional import cross_entropy

from fedpersonal.core.examples import Examples, TrainRows
from fedpersonal.core.tensors import descend, with_prefix
from fedpersonal.datasets.users import User
from fedpersonal.methods import Method
from fedpersonal.models.factory import WRAPPED, personal_network
from fedpersonal.schema import Schema, Task

KINDS = list(SCHEMAS)
ONE_STEP = {"local_epochs": 1, "local_rate": 0.3}
PLAIN_SERVER = {"server_optimizer": "sgd", "server_rate": 0.3, "clip_norm": None}


def setting(kind):
    learner = learner_of(network(kind), kind)
    return learner, learner.network.weights(), TrainRows(examples(11, kind=kind), 6)


def update(learner, weights, rows, **settings):
    client = client_of(learner, weights, rows, generator=torch.Generator().manual_seed(3))
    return Method.resolve({"clip_norm": None} | settings).client_update(client)


def model_after(method, rows, base=None, schema=SCHEMAS["mlp"], **more):
    """The module that an ExchangeMethod makes of one user's rows, as it would be loaded."""
    method, base = Method.resolve(method), base or split_network()
    shared = base.state_dict() if method.uses_network else {}
    client = client_of(learner_of(base, schema), shared, TrainRows(rows, 1), schema, **more)
    own = next(method.personalize(client))
    model = personal_network(client.learner.network, schema, method.architecture).module
    model.load_state_dict(with_prefix(WRAPPED, shared) | own)
    return model


def gradient_errors(objective, weights, gradients, step=1e-6):
    """For each tensor, the gradient along a random direction against a central difference."""
    generator, errors = torch.Generator().manual_seed(0), []
    for name, part in gradients.items():
        direction = {name: torch.randn(part.shape, generator=generator, dtype=part.dtype)}
        ahead, behind = (objective(descend(weights, direction, rate)) for rate in (-step, step))
        numeric = float(ahead - behind) / (2 * step)
        errors.append(abs(float((part * direction[name]).sum()) - numeric) / (abs(numeric) + 1e-2))
    return errors


def one_weight_federation():
    """Predicts w, which starts at 1, under squared error: a step of rate r moves 2r of the way."""

    def wanting(target, rows):
        same = Examples(torch.ones(rows, 1).double(), torch.full((rows,), target).double())
        return User(TrainRows(same, rows // 2), same)

    model = nn.Linear(1, 1, bias=False).double()
    nn.init.ones_(model.weight)
    users = {"ta": wanting(3.0, 2), "tb": wanting(-1.0, 6), "v": wanting(5.0, 2)}
    return Federation(users, model, schema=Schema(Task.REGRESSION, (1,), 1))


def stepped(weights, rows, rate, part="", pull=None):
    """One step of plain torch on the tensors whose names start with `part`."""
    model = split_network()
    model.load_state_dict(weights)
    loss = cross_entropy(model(rows.inputs), rows.targets)
    for name, tensor in model.named_parameters() if pull else ():
        loss = loss + pull[0] / 2 * (tensor - pull[1][name]).square().sum()
    loss.backward()
    return {
        name: (tensor - rate * tensor.grad * name.startswith(part)).detach()
        for name, tensor in model.named_parameters()
    }
