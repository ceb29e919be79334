"""Recurrent and image layers give torch's own values and first two derivatives."""

from contextlib import nullcontext
from unittest.mock import Mock

import pytest
import torch
from helpers import DEVICES, examples, learner_of, network
from torch import nn
from torch.autograd.function import BackwardCFunction
from torch.overrides import TorchFunctionMode

from fedpersonal.core import second_order
from fedpersonal.core.second_order import twice_differentiable
from fedpersonal.core.sgd import SGD


def derivatives(layer, inputs, state, mode):
    leaves = [inputs, *layer.parameters()]
    with mode:
        outputs, last = layer(inputs, state)
    loss = outputs.sin().sum() + sum(part.cos().sum() for part in last)
    first = torch.autograd.grad(loss, leaves, create_graph=True)
    second = torch.autograd.grad(sum(part.pow(3).sum() for part in first), leaves)
    return outputs, [part.cpu() for part in (outputs, *first, *second)]


def uses_our_kernel(node):
    while node is not None and "_Recurrence" not in node.name():
        node = node.next_functions[0][0] if node.next_functions else None
    return node is not None


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("kind", "options", "shape", "given_state", "ours"),
    [
        (nn.LSTM, {"num_layers": 2, "batch_first": True}, (2, 6, 3), False, True),
        (nn.LSTM, {}, (5, 2, 3), True, True),
        (nn.LSTM, {}, (1, 2, 3), False, True),
        (nn.LSTM, {}, (5, 3), False, True),
        (nn.LSTM, {"bidirectional": True}, (5, 2, 3), False, False),
        (nn.LSTM, {"proj_size": 2}, (5, 2, 3), False, False),
        (nn.LSTM, {"bias": False}, (5, 2, 3), False, False),
        (nn.GRU, {}, (5, 2, 3), False, False),
    ],
)
def test_against_torch(kind, options, shape, given_state, ours, device):
    torch.manual_seed(0)
    layer = kind(3, 4, dtype=torch.float64, **options)
    inputs = torch.randn(shape, dtype=torch.float64, requires_grad=True)
    state = tuple(torch.randn(2, 1, 2, 4, dtype=torch.float64)) if given_state else None
    _, expected = derivatives(layer, inputs, state, nullcontext())
    state = state and tuple(part.to(device) for part in state)
    outputs, found = derivatives(
        layer.to(device), inputs.to(device), state, twice_differentiable(True)
    )
    torch.testing.assert_close(found, expected, rtol=1e-10, atol=1e-10)
    assert uses_our_kernel(outputs.grad_fn) == ours


def block(convolution, pool, norm):
    return nn.Sequential(
        nn.Conv2d(2, 4, **{"kernel_size": 3, "padding": 1} | convolution),
        nn.MaxPool2d(**{"kernel_size": 2} | pool),
        nn.GroupNorm(**{"num_groups": 2, "num_channels": 4} | norm),
        nn.Tanh(),
    )


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("inputs_too", [False, True])
@pytest.mark.parametrize(
    ("layers", "ours"),
    [
        (({}, {}, {}), 3),
        (({"stride": (2, 1), "bias": False}, {"ceil_mode": True}, {"num_groups": 1}), 3),
        (({"groups": 2, "dilation": 2}, {"stride": 1, "padding": 1}, {"num_groups": 4}), 3),
        (({"padding_mode": "reflect"}, {"kernel_size": (7, 5)}, {"eps": 0.1}), 3),
        (({"padding": "same"}, {}, {"affine": False}), 1),
    ],
)
def test_image_layers_against_torch(layers, ours, inputs_too, layout):
    torch.manual_seed(0)
    module = block(*layers).double()
    for weight in module.parameters():
        nn.init.normal_(weight)
    images = torch.randn(3, 2, 7, 5, dtype=torch.float64).contiguous(memory_format=layout)
    leaves = [*module.parameters(), *[images.requires_grad_(inputs_too)] * inputs_too]

    def two_derivatives(mode):
        with mode:
            outputs = module(images)
        first = torch.autograd.grad(outputs.sin().sum(), leaves, create_graph=True)
        second = torch.autograd.grad(sum(part.pow(3).sum() for part in first), leaves)
        return outputs, *first, *second

    found = two_derivatives(twice_differentiable(False, convolutional=True))
    torch.testing.assert_close(found, two_derivatives(nullcontext()), rtol=1e-9, atol=1e-9)
    node, nodes = found[0].grad_fn, []
    while node is not None:
        nodes.append(node)
        node = node.next_functions[0][0] if node.next_functions else None
    assert sum(isinstance(node, BackwardCFunction) for node in nodes) == ours


@pytest.mark.parametrize(("order", "ours"), [("exact", 1), ("first-order", 0), ("plain", 0)])
def test_our_lstm_runs_only_where_a_step_is_differentiated(order, ours, monkeypatch):
    calls = Mock(wraps=second_order.lstm)
    monkeypatch.setattr(second_order, "lstm", calls)
    learner = learner_of(network("lstm"), "lstm")
    weights = learner.working_copy(learner.network.weights())
    SGD(0.1, 4, order).step(learner, weights, examples(4, kind="lstm"))
    assert calls.call_count == ours


def test_other_recurrent_layers_are_kept_off_cudnn():
    seen = []

    class Below(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            seen.extend([torch.backends.cudnn.enabled] * (function is torch.gru))
            return function(*args, **kwargs or {})

    layer = nn.GRU(2, 2)
    with Below(), twice_differentiable(True):
        layer(torch.zeros(1, 2))
    assert seen == [False] and torch.backends.cudnn.enabled
