"""Recurrent layers give torch's own values and first two derivatives, by whichever path."""

from contextlib import nullcontext

import pytest
import torch
from torch import nn

from fedpersonal.core.second_order import TwiceDifferentiable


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


@pytest.mark.parametrize(
    "device",
    [
        "cpu",
        pytest.param(
            "cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
        ),
    ],
)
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
    outputs, found = derivatives(layer.to(device), inputs.to(device), state, TwiceDifferentiable())
    torch.testing.assert_close(found, expected, rtol=1e-10, atol=1e-10)
    assert uses_our_kernel(outputs.grad_fn) == ours
