"""Selectors: what a user learns from its own rows so that others can score theirs for it.

All draw from torch's global generator, which the caller seeds.
"""

from abc import ABC, abstractmethod
from functools import reduce
from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn.functional import cosine_similarity, softplus

from fedpersonal.core.examples import Examples
from fedpersonal.core.learner import Tensors, losses, with_prefix
from fedpersonal.core.ngram import extend_hash
from fedpersonal.models import autoencoders
from fedpersonal.models.autoencoders import AutoEncoder
from fedpersonal.schema import Schema, Task

BATCH = 128
RATE = 1e-2
GAN_RATE = 5e-3
SCORED_AT_ONCE = 4096
KNOWN_WORTH = 0.2  # of a sample that the user already gets right, beside one that it gets wrong
CORRUPTED = 2**14


class Selector(nn.Module, ABC):
    @abstractmethod
    def fit(self, rows: Examples) -> None: ...

    @abstractmethod
    def forward(self, rows: Examples) -> Tensor:
        """Two scores from 0 to 1 for each row: how like the user's it is, and its ending alone."""

    def profile(self) -> Tensors:
        """All that the neighbours get."""
        return dict(self.state_dict())

    def load_profile(self, profile: Tensors) -> None:
        self.load_state_dict({name: profile[name] for name in self.profile()}, strict=False)


class Indifferent(Selector):
    def fit(self, rows: Examples) -> None:
        pass

    def forward(self, rows: Examples) -> Tensor:
        return torch.ones(len(rows), 2)


class NearTheMean(Selector):
    """The paper's baselines: a row's mean one-hot token, or its values, against the user's mean."""

    mean: Tensor

    def __init__(self, schema: Schema, measure: Literal["euclidean", "cosine"]) -> None:
        super().__init__()
        self._tokens, self._measure = schema.task.reads_tokens, measure
        width = schema.outputs if self._tokens else torch.Size(schema.input_shape).numel()
        self.register_buffer("mean", torch.zeros(width))

    def _vectors(self, rows: Examples) -> Tensor:
        if not self._tokens:
            return rows.inputs.flatten(1).float()
        counts = self.mean.new_zeros(len(rows), len(self.mean))
        return counts.scatter_(1, rows.inputs, 1 / rows.inputs.shape[1], reduce="add")

    def fit(self, rows: Examples) -> None:
        self.mean.copy_(self._vectors(rows).mean(0))

    def forward(self, rows: Examples) -> Tensor:
        vectors = self._vectors(rows)
        if self._measure == "cosine":
            likeness = (1 + cosine_similarity(vectors, self.mean[None]).clamp(-1, 1)) / 2
        else:
            likeness = 1 / (1 + (vectors - self.mean).norm(dim=1))
        return likeness[:, None].expand(-1, 2)


class Discriminating(Selector):
    """An auto-encoder, then a GAN on its codes, whose discriminator D1 gives the scores.

    Against G alone, D1 learns little about anyone else's data, because G soon copies the user's
    codes. With `corrupt`, slightly wrong copies of the user's own pieces count as fakes too.
    """

    def __init__(self, autoencoder: AutoEncoder, code: int, steps: int, corrupt: bool) -> None:
        super().__init__()
        self.autoencoder, self.judge = autoencoder, autoencoders.discriminator(code)
        self._code, self._steps, self._corrupt = code, steps, corrupt

    def profile(self) -> Tensors:
        shown = "autoencoder.encoder.", "judge."
        return {name: t for name, t in self.state_dict().items() if name.startswith(shown)}

    def fit(self, rows: Examples) -> None:
        pieces = self.autoencoder.pieces(rows).flatten(0, 1)
        self.autoencoder.prepare(pieces)
        self._fit_autoencoder(pieces)
        self._fit_gan(pieces)

    def _draw(self, pieces: Tensor, count: int) -> Tensor:
        return pieces[torch.randint(len(pieces), (count,)).to(pieces.device)]

    def _fit_autoencoder(self, pieces: Tensor) -> None:
        autoencoder = self.autoencoder
        optimizer = torch.optim.Adam(autoencoder.parameters(), RATE, fused=True)
        size = BATCH if self._corrupt else BATCH // 4
        for _ in range(self._steps // 3):
            batch = self._draw(pieces, size)
            if self._corrupt:  # so that the codes keep what is wrong with a piece
                batch = torch.cat([batch[: size // 2], autoencoder.corrupted(batch[size // 2 :])])
            optimizer.zero_grad()
            autoencoder.loss(batch, autoencoder.encoder(batch)).backward()
            optimizer.step()

    def _fit_gan(self, pieces: Tensor) -> None:
        with torch.no_grad():
            drawn = self._draw(pieces, min(16 * len(pieces), CORRUPTED))
            real = self.autoencoder.encoder(pieces)
            wrong = (
                self.autoencoder.encoder(self.autoencoder.corrupted(drawn))
                if self._corrupt
                else None
            )
        forger, judge = autoencoders.generator(self._code).to(real.device), self.judge
        of_forger, of_judge = (
            torch.optim.Adam(part.parameters(), GAN_RATE, betas=(0.5, 0.999), fused=True)
            for part in (forger, judge)
        )
        forged_count = BATCH if wrong is None else BATCH // 4
        for _ in range(self._steps):
            forged = forger(torch.randn(forged_count, self._code).to(real.device))
            fakes = [forged.detach()] + ([] if wrong is None else [self._draw(wrong, BATCH)])
            logits = judge(torch.cat([self._draw(real, BATCH), *fakes]))
            of_judge.zero_grad()
            (softplus(-logits[:BATCH]).mean() + softplus(logits[BATCH:]).mean()).backward()
            of_judge.step()
            of_forger.zero_grad()
            softplus(-judge(forged)).mean().backward(inputs=list(forger.parameters()))
            of_forger.step()

    def forward(self, rows: Examples) -> Tensor:
        pieces = self.autoencoder.pieces(rows)
        distinct, place = _distinct(pieces.flatten(0, 1))
        parts = distinct.split(SCORED_AT_ONCE)
        logits = torch.cat([self.judge(self.autoencoder.encoder(part)) for part in parts])
        chances = logits.sigmoid()[place].view(pieces.shape[:2])
        # Where every position has a label, the ending matters no more than the rest.
        ending = chances.mean(1) if rows.targets.dim() == 2 else chances[:, -1]
        return torch.stack([chances.mean(1), ending], 1)


class Useful(Selector):
    """Scales an ending's score by how little the user's own `network` expects its label."""

    def __init__(self, likeness: Selector, network: nn.Module, task: Task) -> None:
        super().__init__()
        self.likeness, self.network, self._task = likeness, network, task

    def profile(self) -> Tensors:
        return with_prefix("likeness.", self.likeness.profile()) | self.network.state_dict(
            prefix="network."
        )

    def fit(self, rows: Examples) -> None:
        self.likeness.fit(rows)

    def forward(self, rows: Examples) -> Tensor:
        likeness, ending = self.likeness(rows).unbind(1)
        loss = losses(self._task, self.network(rows.inputs), rows.targets).reshape(len(rows), -1)
        news = 1 - (1 - KNOWN_WORTH) * loss.neg().exp().mean(1)
        return torch.stack([likeness, ending * news], 1)


def _distinct(pieces: Tensor) -> tuple[Tensor, Tensor]:
    """Runs of tokens repeat a great deal, so each is judged once."""
    if pieces.is_floating_point():
        return pieces, torch.arange(len(pieces), device=pieces.device)
    hashes = reduce(extend_hash, pieces.T, torch.zeros_like(pieces[:, 0]))
    keys = hashes.unique(return_inverse=True)[1]
    distinct = pieces.new_empty(int(keys.max()) + 1, pieces.shape[1])
    distinct[keys] = pieces
    return distinct, keys
