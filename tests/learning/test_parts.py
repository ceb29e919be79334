import pytest
import torch
from helpers import SCHEMAS, assert_same, examples, network
from torch import nn

from fedpersonal.config.models import WIDTHS, ModelSettings
from fedpersonal.learning.aggregation import ServerOptimizer, WeightedMean
from fedpersonal.learning.examples import Examples
from fedpersonal.learning.learner import Learner
from fedpersonal.learning.sgd import SGD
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


@pytest.mark.parametrize(
    ("kind", "order", "cudnn"),
    [("lstm", "exact", False), ("lstm", "first-order", True), ("vgg", "exact", True)],
)
def test_cudnn_is_off_only_where_a_recurrent_step_is_differentiated(kind, order, cudnn):
    learner, seen = Learner(network(kind), SCHEMAS[kind].task), []
    learner.module.register_forward_pre_hook(lambda *_: seen.append(torch.backends.cudnn.enabled))
    weights = learner.working_copy(learner.module.state_dict())
    SGD(0.1, 4, order).step(learner, weights, examples(4, kind=kind))
    assert seen == [cudnn]
    assert torch.backends.cudnn.enabled


@pytest.mark.parametrize("name", WIDTHS)
@pytest.mark.parametrize("size", ["small", "full"])
def test_every_network_has_its_two_parts_and_no_buffers(name, size):
    text = name == "lstm"
    schema = Schema(Task.NEXT_TOKEN, (9,), 7) if text else Schema(Task.CLASSIFICATION, (3, 9, 9), 7)
    settings = ModelSettings(name=name, size=size)
    model = build_network(schema, 0, **settings.network)
    inputs = torch.zeros(2, *schema.input_shape, dtype=torch.long if text else torch.float32)
    assert model.encoder(inputs).shape[-1] == settings.latent
    assert model(inputs).shape == ((2, 9, 7) if text else (2, 7))
    assert not list(model.buffers())
