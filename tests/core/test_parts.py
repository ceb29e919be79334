from unittest.mock import Mock

import pytest
import torch
from helpers import SCHEMAS, assert_same, examples, network
from torch import nn
from torch.overrides import TorchFunctionMode

from fedpersonal.config.models import WIDTHS, ModelSettings
from fedpersonal.core import second_order
from fedpersonal.core.aggregation import ServerOptimizer, WeightedMean
from fedpersonal.core.examples import Examples
from fedpersonal.core.learner import Learner
from fedpersonal.core.sgd import SGD
from fedpersonal.models.networks import build_network
from fedpersonal.schema import Schema, Task


def test_the_mean_weighs_quantities_and_takes_the_largest_counter():
    mean = WeightedMean()
    first = {"x": torch.tensor([1.0], dtype=torch.float64), "count": torch.tensor(7)}
    mean.add(first, 1)
    mean.add({"x": torch.tensor([5.0], dtype=torch.float64), "count": torch.tensor(2)}, 3)
    assert_same(mean.result(), {"x": torch.tensor([4.0]).double(), "count": torch.tensor(7)})
    assert first["x"].item() == 1


def test_the_server_adam_keeps_its_state_as_torch_does():
    ours, weights = ServerOptimizer("adam", 0.1), {"w": torch.tensor([1.0, -2.0])}
    reference = weights["w"].clone().requires_grad_()
    theirs = torch.optim.Adam([reference], lr=0.1)
    for slope in torch.tensor([[1.0, 2.0], [-3.0, 0.5], [0.1, 0.0]]):
        weights, reference.grad = ours.step(weights, {"w": slope}), slope
        theirs.step()
    assert_same(weights, {"w": reference.detach()})


@pytest.mark.parametrize(("limit", "factor"), [(2.5, 0.5), (9.0, 1), (None, 1)])
def test_clipping_scales_all_tensors_together(limit, factor):
    slope = {"a": torch.tensor([3.0]), "b": torch.tensor([4.0])}
    clipped = Learner(network(), Task.CLASSIFICATION).clipped(slope, limit)
    assert_same(clipped, {name: part * factor for name, part in slope.items()})


def test_an_epoch_holds_every_row_once():
    rows = Examples(torch.arange(7), torch.arange(7))
    batches = [batch.targets.tolist() for batch in rows.batches(3, torch.Generator())]
    assert [len(batch) for batch in batches] == [3, 3, 1]
    assert sorted(row for batch in batches for row in batch) == list(range(7))


def test_a_diverged_model_gets_nothing_right():
    learner = Learner(network(), Task.CLASSIFICATION)
    weights = {name: w * torch.nan for name, w in learner.module.state_dict().items()}
    assert learner.scores(weights, Examples(examples(5).inputs, torch.zeros(5).long())) == [0]


def test_tied_weights_are_refused_rather_than_untied():
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    model[1].weight = model[0].weight
    with pytest.raises(ValueError, match="tied weights"):
        Learner(model, Task.CLASSIFICATION)


@pytest.mark.parametrize(("order", "ours"), [("exact", 1), ("first-order", 0), ("plain", 0)])
def test_our_lstm_runs_only_where_a_step_is_differentiated(order, ours, monkeypatch):
    calls = Mock(wraps=second_order.lstm)
    monkeypatch.setattr(second_order, "lstm", calls)
    learner = Learner(network("lstm"), SCHEMAS["lstm"].task)
    weights = learner.working_copy(learner.module.state_dict())
    SGD(0.1, 4, order).step(learner, weights, examples(4, kind="lstm"))
    assert calls.call_count == ours


def test_other_recurrent_layers_are_kept_off_cudnn():
    seen = []

    class Below(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            seen.extend([torch.backends.cudnn.enabled] * (function is torch.gru))
            return function(*args, **kwargs or {})

    layer = nn.GRU(2, 2)
    with Below(), second_order.TwiceDifferentiable():
        layer(torch.zeros(1, 2))
    assert seen == [False] and torch.backends.cudnn.enabled


@pytest.mark.parametrize("name", WIDTHS)
@pytest.mark.parametrize("size", ["small", "full"])
def test_every_network_has_its_two_parts_and_no_buffers(name, size):
    text = name in ("lstm", "recurrent")
    schema = Schema(Task.NEXT_TOKEN, (9,), 7) if text else Schema(Task.CLASSIFICATION, (3, 9, 9), 7)
    settings = ModelSettings(name=name, size=size)
    model = build_network(schema, 0, **settings.network(schema))
    inputs = torch.zeros(2, *schema.input_shape, dtype=torch.long if text else torch.float32)
    assert model.encoder(inputs).shape[-1] == settings.latent
    assert model(inputs).shape == ((2, 9, 7) if text else (2, 7))
    assert not list(model.buffers())


def test_the_recurrent_network_has_its_layers_and_reads_its_context_alone():
    schema = Schema(Task.LAST_TOKEN, (5,), 6)
    encoder = build_network(schema, 0, "recurrent", latent=4, hidden=3, layers=2, context=2).encoder
    same, earlier, later = encoder(
        torch.tensor([[1, 1, 1, 1, 1], [0, 0, 0, 1, 1], [1, 1, 1, 0, 1]])
    )
    assert torch.allclose(same, earlier) and not torch.allclose(same, later)
    assert encoder[1].num_layers == 2
