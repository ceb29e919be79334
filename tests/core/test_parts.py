import pytest
import torch
from helpers import assert_same, learner_of, network
from safetensors.torch import save

from fedpersonal import protocol
from fedpersonal.core.aggregation import WeightedMean, adam_step
from fedpersonal.core.augmentation import jittered
from fedpersonal.core.examples import Examples
from fedpersonal.core.seeding import derive_seed, derive_seeds
from fedpersonal.core.tensors import all_finite


def test_the_mean_weighs_quantities_and_takes_the_largest_counter():
    mean = WeightedMean()
    first = {"x": torch.tensor([1.0], dtype=torch.float64), "count": torch.tensor(7)}
    mean.add(first, 1)
    mean.add({"x": torch.tensor([5.0], dtype=torch.float64), "count": torch.tensor(2)}, 3)
    assert_same(mean.result(), {"x": torch.tensor([4.0]).double(), "count": torch.tensor(7)})
    assert first["x"].item() == 1


def test_the_server_adam_keeps_its_state_as_torch_does():
    state, weights = {}, {"w": torch.tensor([1.0, -2.0])}
    reference = weights["w"].clone().requires_grad_()
    theirs = torch.optim.Adam([reference], lr=0.1)
    for gradient in torch.tensor([[1.0, 2.0], [-3.0, 0.5], [0.1, 0.0]]):
        weights, reference.grad = adam_step(weights, {"w": gradient}, 0.1, state), gradient
        theirs.step()
    assert_same(weights, {"w": reference.detach()})


@pytest.mark.parametrize(("limit", "factor"), [(2.5, 0.5), (9.0, 1), (None, 1)])
def test_clipping_scales_all_tensors_together(limit, factor):
    gradient = {"a": torch.tensor([3.0]), "b": torch.tensor([4.0])}
    clipped = learner_of(network()).clipped(gradient, limit)
    assert_same(clipped, {name: part * factor for name, part in gradient.items()})


def test_an_epoch_holds_every_row_once():
    rows = Examples(torch.arange(7), torch.arange(7))
    batches = [batch.targets.tolist() for batch in rows.batches(3, torch.Generator())]
    assert [len(batch) for batch in batches] == [3, 3, 1]
    assert sorted(row for batch in batches for row in batch) == list(range(7))


def test_jitter_gives_every_shift_and_its_mirror_and_nothing_else():
    image = torch.arange(25.0).view(1, 1, 5, 5)
    moved = jittered(image.expand(400, -1, -1, -1), 1, True, torch.Generator().manual_seed(0))
    crops = [image[0, 0, y : y + 3, x : x + 3] for y in range(3) for x in range(3)]
    expected = {str(each.tolist()) for crop in crops for each in (crop, crop.flip(1))}
    assert {str(each[0, 1:4, 1:4].tolist()) for each in moved} == expected


def test_a_stacks_seeds_are_its_users_own():
    users = ["a", 'quote " and ]', "Köln"]
    for keys in ((), (3,)):
        expected = [derive_seed(7, "train", *keys, user) for user in users]
        assert derive_seeds(7, "train", keys, users) == expected


@pytest.mark.parametrize(
    ("values", "finite"),
    [([3e38, 3e38], True), ([], True), ([torch.inf, -torch.inf], False), ([1, torch.nan], False)],
)
def test_a_sum_that_overflows_is_still_of_finite_values(values, finite):
    assert all_finite({"x": torch.tensor(values), "count": torch.tensor(1)}) == finite


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.bool])
def test_a_message_has_the_bytes_that_torchs_writer_gives(dtype):
    matrix = torch.arange(6).view(2, 3).to(dtype)
    tensors = {"a": matrix, "tied": matrix, "b": matrix.T, "one": matrix[0, 1], "none": matrix[:0]}
    expected = save({name: tensor.contiguous().clone() for name, tensor in tensors.items()})
    assert protocol.pack(tensors)["tensors"].data == expected
