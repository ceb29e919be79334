"""A selector's auto-encoder and GAN under DP-SGD. A row is clipped whole, with all its pieces."""

import math

import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.nn.functional import softplus

from fedpersonal.core.examples import Examples
from fedpersonal.core.tensors import Tensors
from fedpersonal.methods.advpl.autoencoders import AutoEncoder
from fedpersonal.privacy.dp_sgd import DPSGD, Loss

# How many of a row's pieces, of its corrupted ones and of generated codes are in the row's loss.
PIECES = 8
RATE = 0.03


def pieces_by_row(autoencoder: AutoEncoder, rows: Examples, corrupt: bool) -> Examples:
    """The inputs' axes are for the row, for true or corrupted, for the piece and for its values.

    Corrupting mixes the pieces that it is given, so it gets one row's at a time.
    """
    pieces = autoencoder.pieces(rows)
    pieces = pieces.repeat(1, math.ceil(PIECES / pieces.shape[1]), 1)
    wrong = (
        [torch.stack([autoencoder.corrupted(own) for own in pieces])] if corrupt and rows else []
    )
    return rows.with_inputs(torch.stack([pieces, *wrong], 1))


def fit_autoencoder(autoencoder: AutoEncoder, pieces: Examples, dp_sgd: DPSGD) -> None:
    def loss(weights: Tensors, row: Examples) -> Tensor:
        found: Tensor = functional_call(autoencoder, weights, _drawn(row).flatten(0, 1))
        return found

    optimizer = torch.optim.Adam(autoencoder.parameters(), RATE, fused=True)
    for _ in range(dp_sgd.steps):
        _step(autoencoder, optimizer, loss, pieces, dp_sgd)


def fit_gan(discriminator: nn.Module, generator: nn.Module, codes: Examples, dp_sgd: DPSGD) -> None:
    """The generator sees only the discriminator, so its steps need no noise.

    Its fakes are in each row's loss, so that clipping shrinks both sides of the contest alike.
    """
    generated = codes.inputs.new_empty(4 * PIECES, codes.inputs.shape[-1])

    def loss(weights: Tensors, row: Examples) -> Tensor:
        both = torch.cat([_drawn(row).flatten(0, 1), _some(generated, 0)])
        logits = functional_call(discriminator, weights, both)
        return softplus(-logits[:PIECES]).mean() + softplus(logits[PIECES:]).mean()

    of_generator, of_discriminator = (
        torch.optim.Adam(part.parameters(), RATE, betas=(0.5, 0.999), fused=True)
        for part in (generator, discriminator)
    )
    for _ in range(dp_sgd.steps):
        fakes = generator(torch.randn(generated.shape).to(generated))
        generated.copy_(fakes.detach())
        _step(discriminator, of_discriminator, loss, codes, dp_sgd)
        of_generator.zero_grad()
        softplus(-discriminator(fakes)).mean().backward(inputs=[*generator.parameters()])
        of_generator.step()


def _some(values: Tensor, axis: int) -> Tensor:
    return values.index_select(axis, torch.randint(values.shape[axis], (PIECES,)).to(values.device))


def _drawn(row: Examples) -> Tensor:
    return _some(row.inputs[0], 1)


def _step(
    module: nn.Module, optimizer: torch.optim.Optimizer, loss: Loss, rows: Examples, dp_sgd: DPSGD
) -> None:
    weights: Tensors = dict(module.named_parameters())
    for name, gradient in dp_sgd.gradient(loss, weights, weights, rows).items():
        weights[name].grad = gradient
    optimizer.step()
