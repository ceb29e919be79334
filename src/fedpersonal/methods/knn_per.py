"""kNN-Per (Marfoq et al. 2022): a shared network, mixed with a vote of the user's nearest rows."""

from collections.abc import Iterator
from typing import Any, ClassVar, Self

import torch
from pydantic import model_validator
from torch import Tensor

from fedpersonal.core.examples import Examples
from fedpersonal.core.inputs import SCORING_BATCH, evaluating
from fedpersonal.core.learner import at_targets
from fedpersonal.core.tensors import Tensors
from fedpersonal.methods.base import Client
from fedpersonal.methods.exchange import WarmStartMethod
from fedpersonal.methods.fedavg import FedAvgFT
from fedpersonal.models.neighbours import votes
from fedpersonal.settings import Count, Positive

# The vote's shares that are tried.
SHARES = 0.0, 0.1, 0.3, 0.5, 0.7, 0.9, 0.99
MAX_VALIDATION_ROWS = 2_000


class Interpolating(WarmStartMethod):
    """Users train nothing. Without `start` or `after`, the shared network is FedAvg's."""

    rounds_per_user: ClassVar[float] = 0.2

    @model_validator(mode="after")
    def _start_from_fedavg(self) -> Self:
        if not self.start and not self.after:
            self.__dict__["start"] = FedAvgFT()
        return self


class KNNPer(Interpolating):
    """A shared network's answer, mixed with a vote of the user's rows with the nearest features."""

    tuned: ClassVar[tuple[str, ...]] = ("nearest", "bandwidth")

    nearest: Count = 10
    """How many rows vote."""
    bandwidth: Positive = 1.0
    """A row's vote counts for exp(-distance / bandwidth)."""

    @property
    def architecture(self) -> dict[str, Any]:
        return {"memory": {"nearest": self.nearest, "bandwidth": self.bandwidth}}

    def personalize(self, client: Client) -> Iterator[Tensors]:
        """The share is the best on validation rows or, without any, on own rows, each left out."""
        own = keys, _, labels = _read(client, client.rows.all)
        checks = _read(client, client.validation) if client.validation else own
        features, logits, wanted = (part[:MAX_VALIDATION_ROWS] for part in checks)
        distances = torch.cdist(features, keys)
        if not client.validation:
            distances.fill_diagonal_(torch.finfo(distances.dtype).max ** 0.5)
        voted = votes(distances, labels, logits.shape[1], self.nearest, self.bandwidth)

        def right(share: float) -> tuple[int, float]:
            return int((logits.softmax(1).lerp(voted, share).argmax(1) == wanted).sum()), share

        yield {"keys": keys, "labels": labels, "share": logits.new_tensor(max(SHARES, key=right))}


def _read(client: Client, rows: Examples) -> tuple[Tensor, Tensor, Tensor]:
    """For each target: the last layer's features, the logits and the label."""
    with torch.no_grad(), evaluating(client.learner.network.layers):
        parts = [
            client.learner.last_layer(client.weights, rows[start : start + SCORING_BATCH])[1:]
            for start in range(0, len(rows), SCORING_BATCH)
        ]
    features, logits = (
        at_targets(torch.cat(part), rows.targets).flatten(0, -2)
        for part in zip(*parts, strict=True)
    )
    return features, logits, rows.targets.flatten()
