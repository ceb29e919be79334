"""Counts mixed with a network, against a closed form."""

import torch
from helpers import (
    SCHEMAS,
    examples,
    network,
)
from methods.references import (
    model_after,
)


def test_ngram_mix_is_the_stated_share_of_the_network_and_of_the_users_counts():
    base, rows = network("lstm", torch.float32), examples(9, kind="lstm")
    method = {"name": "ngram-mix", "order": 1, "network_share": 0.25}
    model = model_after(method, rows, base, SCHEMAS["lstm"])
    counted = rows.targets.flatten().bincount() + 1  # each of the six tokens has occurred
    expected = 0.25 * base(rows.inputs).softmax(-1) + 0.75 * counted / counted.sum()
    torch.testing.assert_close(model(rows.inputs).exp(), expected)
