"""kNN-Per (Marfoq et al. 2022): a shared network, mixed with a vote of the user's nearest rows."""

from functools import partial

import torch
from torch import Tensor, nn

from fedpersonal.core.examples import Examples
from fedpersonal.core.last_layer import features_and_outputs
from fedpersonal.core.learner import SCORING_BATCH, at_targets
from fedpersonal.core.tables import Tables

# The vote's shares that are tried.
SHARES = 0.0, 0.1, 0.3, 0.5, 0.7, 0.9, 0.99
MAX_VALIDATION_ROWS = 2_000


class Remembering(Tables):
    keys: Tensor
    labels: Tensor
    share: Tensor

    def __init__(self, network: nn.Module, nearest: int, bandwidth: float) -> None:
        super().__init__(keys=torch.float32, labels=torch.int64, share=torch.float32)
        self.network, self._nearest, self._bandwidth = network, nearest, bandwidth

    def forward(self, inputs: Tensor) -> Tensor:
        """Logarithms of probabilities."""
        features, logits = features_and_outputs(self.network, lambda: self.network(inputs))
        if not len(self.keys):
            return logits
        votes = self._votes(torch.cdist(features.flatten(0, -2), self.keys), logits.shape[-1])
        return logits.softmax(-1).lerp(votes.view_as(logits), self.share).clamp(min=1e-30).log()

    @torch.no_grad()
    def remember(self, own: Examples, validation: Examples) -> None:
        """The share is the best on `validation`, or without any on own rows, each left out."""
        self.keys, logits, self.labels = self._read(own)
        features, logits, labels = (
            self._read(validation) if validation else (self.keys, logits, self.labels)
        )
        distances = torch.cdist(features[:MAX_VALIDATION_ROWS], self.keys)
        if not validation:
            distances.fill_diagonal_(torch.finfo(distances.dtype).max ** 0.5)
        votes, chances = (
            self._votes(distances, logits.shape[1]),
            logits[:MAX_VALIDATION_ROWS].softmax(1),
        )

        def merit(share: float) -> tuple[float, float]:
            mixed, wanted = chances.lerp(votes, share), labels[:MAX_VALIDATION_ROWS]
            return float((mixed.argmax(1) == wanted).sum()), share

        self.share = logits.new_tensor(max(SHARES, key=merit))

    def _read(self, rows: Examples) -> tuple[Tensor, Tensor, Tensor]:
        parts = [
            features_and_outputs(self.network, partial(self.network.eval(), inputs))
            for inputs in rows.inputs.split(SCORING_BATCH)
        ]
        features, logits = (
            at_targets(torch.cat(part), rows.targets).flatten(0, -2)
            for part in zip(*parts, strict=True)
        )
        return features.clone(), logits, rows.targets.flatten().clone()

    def _votes(self, distances: Tensor, classes: int) -> Tensor:
        near, rows = distances.topk(min(self._nearest, len(self.keys)), largest=False)
        weights = (-near / self._bandwidth).softmax(1)
        return weights.new_zeros(len(near), classes).scatter_add(1, self.labels[rows], weights)
