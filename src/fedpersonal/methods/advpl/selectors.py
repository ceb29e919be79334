"""Selectors, which a user fits so that others can score their rows for it, and picking by score.

A row gets two scores from 0 to 1. Its *similarity* is the mean over its pieces, and its *ending* is
the score of the piece with its label. All draw from torch's global generator, which is seeded.
"""

from collections.abc import Callable
from functools import reduce
from typing import Literal

import torch
from torch import Tensor, nn

from fedpersonal.core.examples import Examples
from fedpersonal.core.learner import Learner, losses
from fedpersonal.core.tensors import Tensors
from fedpersonal.methods.advpl import private_training
from fedpersonal.methods.advpl.autoencoders import build_autoencoder, perceptron
from fedpersonal.methods.advpl.backprop import Adam, Backprop, logistic_gradient
from fedpersonal.models.ngram import extend_hash
from fedpersonal.privacy.dp_sgd import DPSGD
from fedpersonal.schema import Schema

BATCH = 128
AUTOENCODER_RATE, GAN_RATE = 1e-2, 5e-3
MAX_CORRUPTED, SCORED_AT_ONCE = 2**14, 4096
# What a sample that the user already gets right is worth, beside one that it gets wrong.
KNOWN_WORTH = 0.2
# A `diverse` pick draws a sample in proportion to ending^2 / sqrt(copies).
ENDING_POWER, COPIES_POWER = 2, 0.5
# Endings whose logits differ by less count as copies.
SAME_LOGIT = 1e-4
_TINY = 1e-9


class Selector(nn.Module):
    """This one gives every row the same scores."""

    private_steps = 0

    def fit(self, rows: Examples) -> None:
        pass

    def fit_privately(self, rows: Examples, dp_sgd: Callable[[int], DPSGD]) -> None:
        """It learns from the rows through `dp_sgd(steps)` alone, for `private_steps` in all."""

    def forward(self, rows: Examples) -> Tensor:
        return torch.ones(len(rows), 2)

    def shared_tensors(self) -> Tensors:
        """All that the neighbours get."""
        return dict(self.state_dict())


class GANSelector(Selector):
    """An auto-encoder, then a GAN on its codes, whose discriminator D1 gives the scores.

    Against the generator alone, D1 learns little about anyone else's data, because the generator
    soon copies the user's codes. So in our form, slightly wrong copies of own pieces are fakes too.
    """

    def __init__(
        self,
        schema: Schema,
        code: int,
        width: int,
        snippet: int | None,
        layers: int | None,
        steps: int,
        paper: bool,
    ) -> None:
        super().__init__()
        self.autoencoder = build_autoencoder(schema, code, width, snippet, layers)
        self.discriminator = perceptron(code, 100, 50, 1)
        self._code, self._steps, self._corrupt = code, steps, not paper
        self.private_steps = steps // 3 + steps

    def shared_tensors(self) -> Tensors:
        shown = "autoencoder.encoder.", "discriminator."
        return {name: t for name, t in self.state_dict().items() if name.startswith(shown)}

    def fit(self, rows: Examples) -> None:
        pieces = self.autoencoder.pieces(rows).flatten(0, 1)
        self.autoencoder.prepare(pieces)
        self._fit_autoencoder(pieces)
        self._fit_gan(pieces)

    def fit_privately(self, rows: Examples, dp_sgd: Callable[[int], DPSGD]) -> None:
        autoencoder = self.autoencoder
        autoencoder.prepare_privately()
        pieces = private_training.pieces_by_row(autoencoder, rows, self._corrupt)
        private_training.fit_autoencoder(autoencoder, pieces, dp_sgd(self._steps // 3))
        with torch.no_grad():
            codes = autoencoder.encoder(pieces.inputs.flatten(0, 2))
        by_row = rows.with_inputs(codes.view(*pieces.inputs.shape[:3], self._code))
        generator = self._new_generator(codes.device)
        private_training.fit_gan(self.discriminator, generator, by_row, dp_sgd(self._steps))

    def _new_generator(self, device: torch.device) -> nn.Module:
        return perceptron(self._code, 50, 100, self._code).to(device)

    def _fit_autoencoder(self, pieces: Tensor) -> None:
        autoencoder = self.autoencoder
        optimizer = Adam(autoencoder.parameters(), AUTOENCODER_RATE)
        size = BATCH if self._corrupt else BATCH // 4
        for _ in range(self._steps // 3):
            batch = _draw(pieces, size)
            if self._corrupt:  # so that the codes keep what is wrong with a piece
                batch = torch.cat([batch[: size // 2], autoencoder.corrupted(batch[size // 2 :])])
            optimizer.minimize(autoencoder(batch))

    def _fit_gan(self, pieces: Tensor) -> None:
        encoder, discriminator = self.autoencoder.encoder, Backprop(self.discriminator)
        with torch.no_grad():
            drawn = _draw(pieces, min(16 * len(pieces), MAX_CORRUPTED))
            real = encoder(pieces)
            wrong = encoder(self.autoencoder.corrupted(drawn)) if self._corrupt else None
        generator = Backprop(self._new_generator(real.device))
        of_generator, of_discriminator = (
            Adam(part.weights, GAN_RATE, momentum=0.5) for part in (generator, discriminator)
        )
        count = BATCH if wrong is None else BATCH // 4
        for _ in range(self._steps):
            generated = generator.forward(torch.randn(count, self._code).to(real.device))
            fakes = [generated] + ([] if wrong is None else [_draw(wrong, BATCH)])
            logits = discriminator.forward(torch.cat([_draw(real, BATCH), *fakes]))
            deltas = discriminator.backward(logistic_gradient(logits, real=BATCH))
            of_discriminator.step(discriminator.weight_gradients(deltas))
            # The generator wants its codes to be taken for real.
            logits = discriminator.forward(generated)
            deltas = discriminator.backward(logistic_gradient(logits, real=count))
            deltas = generator.backward(discriminator.input_gradient(deltas))
            of_generator.step(generator.weight_gradients(deltas))

    def forward(self, rows: Examples) -> Tensor:
        pieces = self.autoencoder.pieces(rows)
        distinct, place = _distinct(pieces.flatten(0, 1))
        parts = distinct.split(SCORED_AT_ONCE)
        logits = torch.cat([self.discriminator(self.autoencoder.encoder(part)) for part in parts])
        chances = logits.sigmoid()[place].view(pieces.shape[:2])
        # Where every position has a label, the ending matters no more than the rest.
        ending = chances.mean(1) if rows.targets.dim() == 2 else chances[:, -1]
        return torch.stack([chances.mean(1), ending], 1)


def _draw(pieces: Tensor, count: int) -> Tensor:
    return pieces.index_select(0, torch.randint(len(pieces), (count,)).to(pieces.device))


def _distinct(pieces: Tensor) -> tuple[Tensor, Tensor]:
    """Runs of tokens repeat a great deal, so each is scored once."""
    if pieces.is_floating_point():
        return pieces, torch.arange(len(pieces), device=pieces.device)
    hashes = reduce(extend_hash, pieces.T, torch.zeros_like(pieces[:, 0]))
    keys = hashes.unique(return_inverse=True)[1]
    distinct = pieces.new_empty(int(keys.max()) + 1, pieces.shape[1])
    distinct[keys] = pieces
    return distinct, keys


def usefulness(scores: Tensor, learner: Learner, model: Tensors, rows: Examples) -> Tensor:
    """Scales each ending's score by how little the user's own `model` expects its label."""
    loss = losses(learner.task, learner.predict(model, rows.inputs), rows.targets)
    news = 1 - (1 - KNOWN_WORTH) * loss.reshape(len(rows), -1).neg().exp().mean(1)
    return torch.stack([scores[:, 0], scores[:, 1] * news.float()], 1)


def pick(
    scores: Tensor,
    eligible: Tensor,
    budget: int,
    rule: Literal["diverse", "top", "random"],
    generator: torch.Generator,
) -> Tensor:
    """The positions of the chosen rows, in order.

    The top of a ranking is many copies of what the user has most of already. Copies have equal
    scores, so they can be thinned out without being seen.
    """
    similarity, ending = scores.double().clamp(_TINY, 1 - _TINY).unbind(1)
    gumbel = torch.empty_like(similarity).exponential_(generator=generator).log().neg()
    if rule == "top":
        keys = similarity
    elif rule == "random":
        keys = gumbel
    else:
        rounded = (ending.logit() / SAME_LOGIT).round()
        _, kind, copies = rounded.unique(return_inverse=True, return_counts=True)
        keys = gumbel + ENDING_POWER * ending.log() - COPIES_POWER * copies[kind].log()
    # Shuffled first, so that ties favour no giver.
    order = gumbel.argsort()
    order = order[keys[order].argsort(descending=True, stable=True)]
    return order[eligible[order]][:budget].sort().values
