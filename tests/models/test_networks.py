import pytest
import torch

from fedpersonal.config.models import WIDTHS, ModelSettings
from fedpersonal.models.factory import build_network
from fedpersonal.schema import Schema, Task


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
