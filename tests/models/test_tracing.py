"""A trace keeps the steps that its example took. A model's is right for all rows, or refused."""

import pytest
import torch

from fedpersonal import BadInputError
from fedpersonal.models.factory import TABLES, build_network
from fedpersonal.schema import Schema, Task

pytestmark = pytest.mark.filterwarnings(
    "ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning"
)
ARGUMENTS = {"ngram": {"order": 2}, "context-mixing": {"width": 4}}


@pytest.mark.parametrize("name", sorted(TABLES.keys() - {"nearest"}))
def test_tracing_is_refused(name):
    task = Task.LAST_TOKEN if name in ARGUMENTS else Task.CLASSIFICATION
    model = TABLES[name](Schema(task, (4,), 3), **ARGUMENTS.get(name, {}))
    with pytest.raises(BadInputError, match="use `fedpersonal export`"):
        torch.jit.trace(model, torch.zeros(1, 4, dtype=torch.int64))


def test_neighbours_traced_on_one_row_are_right_for_others():
    schema, labels = Schema(Task.CLASSIFICATION, (4,), 3), torch.arange(9) % 3
    keys, rows = torch.randn(2, 9, 4, generator=torch.Generator().manual_seed(0))
    tensors = {"keys": keys, "answers": labels, "labels": labels, "share": torch.tensor(0.5)}
    for arguments in (
        {"name": "nearest", "neighbours": 3},
        {"name": "mlp", "latent": 4, "memory": {"nearest": 3, "bandwidth": 1.0}},
    ):
        model = build_network(schema, 0, **arguments).holding(tensors)
        torch.testing.assert_close(torch.jit.trace(model, rows[:1])(rows), model(rows))
