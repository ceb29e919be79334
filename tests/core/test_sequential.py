"""Direct calls give what the module itself gives, and are used only where they can."""

from dataclasses import replace

import pytest
import torch
from helpers import SCHEMAS, examples, learner_of, network, split_network
from torch import nn
from torch.func import functional_call

from fedpersonal.core.learner import Learner
from fedpersonal.core.network import Network
from fedpersonal.core.sgd import SGD
from fedpersonal.core.stacks import StackedLearner
from fedpersonal.core.tensors import cloned, gradient
from fedpersonal.models.networks import recurrent
from fedpersonal.schema import Task


def odd_layers():
    """Rows with two axes, a layer that is used twice, and layers without some of their weights."""
    twice = nn.Linear(4, 4)
    norms = nn.LayerNorm((4, 4)), nn.LayerNorm(4, bias=False), nn.LayerNorm(4, 0.1, False)
    layers = nn.Flatten(1, 2), twice, *norms, nn.GELU(), twice, nn.Flatten(-2)
    return nn.Sequential(*layers, nn.Linear(16, 3, bias=False)).double()


def odd_convolutions():
    first = nn.Conv2d(1, 4, 2, padding=1, bias=False), nn.ReLU(), nn.MaxPool2d(2, 1)
    second = nn.Conv2d(4, 2, 2, 2, 1, groups=2), nn.MaxPool2d(2, padding=1), nn.Dropout()
    return nn.Sequential(*first, *second, nn.AvgPool2d(2), nn.Flatten(), nn.Linear(2, 3)).double()


def random_weights(model, *users):
    return {
        name: torch.randn(*users, *w.shape, dtype=w.dtype, requires_grad=True)
        for name, w in model.named_parameters()
    }


def with_gradient(function, weights):
    torch.manual_seed(0)
    outputs = function(weights)
    return outputs, gradient(outputs.sin(), weights, weights)


@pytest.mark.parametrize(
    ("build", "kind", "users"),
    [
        *((network, "mlp", users) for users in [(), (3,)]),
        *((odd_layers, "vgg", users) for users in [(), (3,)]),
        (lambda: network("vgg"), "vgg", ()),
        (odd_convolutions, "vgg", ()),
    ],
)
def test_outputs_and_gradients_are_the_modules(build, kind, users):
    torch.manual_seed(1)
    model, inputs = build(), torch.randn(*users, 5, *SCHEMAS[kind].input_shape).double()
    learner, weights = learner_of(model, kind), random_weights(model, *users)
    if users:
        learner = StackedLearner(learner.network, learner.task)
    assert all(learner.network.direct(part, bool(users)) for part in ("whole", "encoder", "head"))
    found = [
        with_gradient(lambda own: learner(own, inputs), weights),
        with_gradient(lambda own: learner.head(own, learner.encoder(own, inputs)), weights),
    ]
    itself = learner.per_user(lambda own, rows: functional_call(model, own, rows))
    expected = with_gradient(lambda own: itself(own, inputs), weights)
    torch.testing.assert_close(found, [expected] * 2, rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize("task", [Task.NEXT_TOKEN, Task.LAST_TOKEN])
def test_the_recurrent_network_gives_what_its_module_does(task):
    schema = replace(SCHEMAS["lstm"], task=task)
    model = recurrent(schema, latent=4, hidden=3, layers=2, context=3).double()
    learner, weights = learner_of(model, schema), random_weights(model)
    inputs = examples(7, kind="lstm").inputs
    assert learner.network.direct("whole", stacked=False)
    torch.testing.assert_close(
        with_gradient(lambda own: learner(own, inputs), weights),
        with_gradient(lambda own: functional_call(model, own, inputs), weights),
    )


class Viewing(nn.Linear):
    def forward(self, images):
        return super().forward(images.view(len(images), -1))


def test_a_head_of_ones_own_may_view_the_features_of_direct_convolutions():
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU(), nn.MaxPool2d(2), Viewing(36, 5))
    images = torch.randn(6, 3, 8, 8)
    learner = Learner(Network(model, images, head="3"), Task.CLASSIFICATION)
    weights = learner.network.weights()
    assert learner.network.direct("encoder", stacked=False)
    outputs = learner.head(weights, learner.encoder(weights, images))
    torch.testing.assert_close(outputs, model(images))


class Doubling(nn.Linear):
    def forward(self, features):
        return 2 * super().forward(features)


def hooked(model):
    model.encoder[0].register_forward_hook(lambda layer, inputs, outputs: 2 * outputs)


def patched(model):
    model.encoder[1].forward = torch.sin


def subclassed(model):
    model.classifier = Doubling(5, 3).double()


def in_place(model):
    model.encoder.insert(0, nn.ReLU(inplace=True))


def reordered(model):
    nn.utils.remove_weight_norm(nn.utils.weight_norm(model.classifier))


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("change", [hooked, patched, subclassed, in_place, reordered])
def test_a_changed_module_is_obeyed_and_its_inputs_are_left_alone(change):
    change(model := split_network())
    learner, inputs = learner_of(model), examples(6).inputs
    found = learner(learner.network.weights(), inputs)
    assert torch.equal(inputs, examples(6).inputs)
    torch.testing.assert_close(found, model(inputs))


def test_steps_equal_single_steps_and_leave_the_given_weights_alone():
    learner, sgd = learner_of(network()), SGD(0.1, 4)
    given = expected = learner.working_copy(learner.network.weights())
    before, batches = cloned(given), [examples(4, seed) for seed in range(3)]
    found, _ = sgd.steps(learner, given, batches)
    torch.testing.assert_close(given, before, rtol=0, atol=0)
    for batch in batches:
        expected, _ = sgd.step(learner, expected, batch)
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
