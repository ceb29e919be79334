"""AdvPL's auto-encoders.

An auto-encoder cuts each row into one or more *pieces*, and gives each piece a code. Its
`encoder` is what travels; the decoder stays with the user.
"""

import math
from abc import ABC, abstractmethod
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, mse_loss, one_hot

from fedpersonal.core.examples import Examples
from fedpersonal.methods.advpl.backprop import LEAK
from fedpersonal.schema import Schema, Task


def perceptron(*widths: int) -> nn.Sequential:
    pairs = ((nn.Linear(*pair), nn.LeakyReLU(LEAK)) for pair in pairwise(widths))
    return nn.Sequential(*[layer for pair in pairs for layer in pair][:-1])


class AutoEncoder(nn.Module, ABC):
    encoder: nn.Module

    @abstractmethod
    def pieces(self, rows: Examples) -> Tensor:
        """With an axis for rows and one for their pieces. The last piece holds the last label."""

    @abstractmethod
    def loss(self, pieces: Tensor, codes: Tensor) -> Tensor:
        """Of rebuilding the pieces from their codes."""

    @abstractmethod
    def corrupted(self, pieces: Tensor) -> Tensor:
        """Pieces that are slightly wrong, as someone else's might be."""

    def forward(self, pieces: Tensor) -> Tensor:
        return self.loss(pieces, self.encoder(pieces))

    def prepare(self, pieces: Tensor) -> None:
        """Called once with all of the user's own pieces, before training."""

    def prepare_privately(self) -> None:
        """In place of `prepare`, without a look at any piece."""


class _Tokens(nn.Module):
    """Embeds a user's own tokens apart, and all those that it never met as one."""

    own: Tensor

    def __init__(self, vocabulary: int, width: int) -> None:
        super().__init__()
        self.register_buffer("own", torch.zeros(vocabulary, dtype=torch.int32))
        self.embedding = nn.Embedding(vocabulary + 1, width)

    def forward(self, tokens: Tensor) -> Tensor:
        embedded: Tensor = self.embedding(self.own[tokens])
        return embedded


class _TokenAutoEncoder(AutoEncoder):
    """Rebuilds by cross-entropy, since the paper's squared error does not suit tokens."""

    encoder: nn.Sequential

    def __init__(self, hidden: int) -> None:
        super().__init__()
        self._hidden = hidden

    @property
    def _own(self) -> Tensor:
        tokens = self.encoder[0]
        assert isinstance(tokens, _Tokens)
        return tokens.own

    def prepare(self, pieces: Tensor) -> None:
        met = pieces.unique()
        self._own[met] = torch.arange(1, len(met) + 1, dtype=torch.int32, device=met.device)
        self.output = nn.Linear(self._hidden, len(met) + 1).to(met.device)

    def prepare_privately(self) -> None:
        """Which tokens the user has met is a secret, so all get an embedding."""
        self.prepare(torch.arange(len(self._own), device=self._own.device))

    def loss(self, pieces: Tensor, codes: Tensor) -> Tensor:
        logits = self.output(self._decode(codes, pieces.shape[1]))
        return cross_entropy(logits.flatten(0, 1), self._own[pieces].flatten().long())

    @abstractmethod
    def _decode(self, codes: Tensor, length: int) -> Tensor:
        """Features for each position."""

    def corrupted(self, pieces: Tensor) -> Tensor:
        """Some tokens become another piece's, or any at all."""
        device, length = pieces.device, pieces.shape[1]
        changed = torch.rand(pieces.shape) < 0.15
        changed |= one_hot(torch.randint(length, (len(pieces),)), length).bool()
        borrowed = pieces.flatten()[torch.randint(pieces.numel(), pieces.shape).to(device)]
        anything = torch.randint(len(self._own), pieces.shape).to(device)
        others = torch.where((torch.rand(pieces.shape) < 0.6).to(device), borrowed, anything)
        return torch.where(changed.to(device), others, pieces)


class SnippetAutoEncoder(_TokenAutoEncoder):
    """Its pieces are all runs of `length` tokens in a sequence that ends with its label."""

    def __init__(self, vocabulary: int, length: int, code: int, hidden: int) -> None:
        super().__init__(hidden // 2)
        self._length = length
        self.encoder = nn.Sequential(
            _Tokens(vocabulary, code // 2),
            nn.Flatten(),
            perceptron(length * (code // 2), hidden, code),
            nn.LayerNorm(code, elementwise_affine=False),
        )
        self.decoder = perceptron(code, hidden, length * (hidden // 2))

    def pieces(self, rows: Examples) -> Tensor:
        last = rows.targets if rows.targets.dim() == 1 else rows.targets[:, -1]
        return torch.cat([rows.inputs, last[:, None]], 1).unfold(1, self._length, 1)

    def _decode(self, codes: Tensor, length: int) -> Tensor:
        features: Tensor = self.decoder(codes).unflatten(1, (length, -1))
        return features


class _LastState(nn.LSTM):
    def forward(self, tokens: Tensor) -> Tensor:  # type: ignore[override]
        state: Tensor = super().forward(tokens)[0][:, -1]
        return state


class SequenceAutoEncoder(_TokenAutoEncoder):
    """The paper's: LSTMs over the whole input, whose last state is the code."""

    def __init__(self, vocabulary: int, embedding: int, code: int, layers: int) -> None:
        super().__init__(code)
        self.encoder = nn.Sequential(
            _Tokens(vocabulary, embedding), _LastState(embedding, code, layers, batch_first=True)
        )
        self.decoder = nn.LSTM(code, code, layers, batch_first=True)

    def pieces(self, rows: Examples) -> Tensor:
        return rows.inputs[:, None]

    def _decode(self, codes: Tensor, length: int) -> Tensor:
        features: Tensor = self.decoder(codes[:, None].expand(-1, length, -1))[0]
        return features


class _ImageAndLabel(nn.Module):
    """Strided convolutions on the image part of a flat piece, and its label beside them."""

    def __init__(self, shape: tuple[int, ...], labels: int) -> None:
        super().__init__()
        self._shape, self._sizes = shape, [math.prod(shape), labels]
        self.convolutions = nn.Sequential(
            nn.Conv2d(shape[0], 16, 3, stride=2, padding=1),
            nn.LeakyReLU(0.2),
            nn.Conv2d(16, 16, 3, stride=2, padding=1),
            nn.LeakyReLU(0.2),
            nn.Flatten(),
        )
        self.width = 16 * math.ceil(shape[1] / 4) * math.ceil(shape[2] / 4) + labels

    def forward(self, pieces: Tensor) -> Tensor:
        images, labels = pieces.split(self._sizes, 1)
        return torch.cat([self.convolutions(images.unflatten(1, self._shape)), labels], 1)


class VectorAutoEncoder(AutoEncoder):
    """For vectors and images, by squared error. A piece is a flat row and, if asked, its label."""

    def __init__(self, schema: Schema, code: int, hidden: int, with_label: bool) -> None:
        super().__init__()
        self._classes = 0 if schema.task is Task.REGRESSION else schema.outputs
        self._sizes = [math.prod(schema.input_shape), schema.outputs * with_label]
        image = (
            _ImageAndLabel(schema.input_shape, self._sizes[1])
            if len(schema.input_shape) == 3
            else None
        )
        self.encoder = nn.Sequential(
            *filter(None, [image]),
            perceptron(image.width if image else sum(self._sizes), hidden, code),
            nn.LayerNorm(code, elementwise_affine=False),
        )
        self.decoder = perceptron(code, hidden, sum(self._sizes))

    def pieces(self, rows: Examples) -> Tensor:
        inputs, labels = rows.inputs.flatten(1).float(), rows.targets
        if self._classes:  # as loud as a few dozen inputs
            labels = 4 * one_hot(labels, self._classes)
        labels = labels.reshape(len(rows), math.prod(labels.shape[1:]))[:, : self._sizes[1]]
        return torch.cat([inputs, labels.to(inputs.dtype)], 1)[:, None]

    def loss(self, pieces: Tensor, codes: Tensor) -> Tensor:
        return mse_loss(self.decoder(codes), pieces)

    def corrupted(self, pieces: Tensor) -> Tensor:
        """Half get their values in another order, and half another label."""
        inputs, labels = pieces.split(self._sizes, 1)
        shuffled = inputs[:, torch.randperm(inputs.shape[1])]
        if labels.shape[1] < 2:
            return torch.cat([shuffled, labels], 1)
        other = labels.roll(int(torch.randint(1, labels.shape[1], ())), 1)
        ways = torch.cat([shuffled, labels], 1), torch.cat([inputs, other], 1)
        return torch.where((torch.rand(len(pieces), 1) < 0.5).to(pieces.device), *ways)


def build_autoencoder(
    schema: Schema, code: int, width: int, snippet: int | None, layers: int | None
) -> AutoEncoder:
    """Ours has a `snippet`, and the paper's `layers`."""
    if not schema.task.reads_tokens:
        return VectorAutoEncoder(schema, code, width, with_label=snippet is not None)
    if snippet:
        shape = schema.fields[0].shape if schema.fields else schema.input_shape
        return SnippetAutoEncoder(schema.outputs, min(snippet, shape[0] + 1), code, width)
    return SequenceAutoEncoder(schema.outputs, width, code, layers or 1)
