"""Several models' answers as one."""

from collections.abc import Iterator, Mapping

import torch
from torch import Tensor, nn

from fedpersonal.core.examples import Examples
from fedpersonal.core.inputs import call, input_dtype, unpack
from fedpersonal.models.learning import learning
from fedpersonal.models.tables import Tables
from fedpersonal.schema import Schema, Task


def mixture(logits: Tensor, shares: Tensor, sharpness: Tensor) -> Tensor:
    """The logarithm of the mean of calibrated probabilities. The first axis is for the models."""
    return ((logits * sharpness).log_softmax(-1) + shares.log()).logsumexp(0)


class BlendedModel(nn.Module):
    """The mean of its `parts`' quantities or probabilities, by their `shares`.

    Each part's logits are first multiplied by its `sharpness`, and the blend's by `overall`. The
    part `spread`, if there is one, says how far a quantity may lie from its prediction.
    """

    shares: Tensor
    sharpness: Tensor
    overall: Tensor
    width: Tensor

    def __init__(self, schema: Schema, parts: Mapping[str, nn.Module], spread: str | None) -> None:
        super().__init__()
        self.parts, self._schema, self._spread = nn.ModuleDict(parts), schema, spread
        for name in ("shares", "sharpness"):
            self.register_buffer(name, torch.ones(len(parts)))
        for name in ("overall", "width"):
            self.register_buffer(name, torch.ones(()))

    def forward(self, inputs: Tensor) -> Tensor:
        return self._blended([_outputs(part, inputs) for part in self._used])

    def interval(self, inputs: Tensor, outputs: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Of a quantity: where nine in ten fall. Given the `outputs`, it is quicker."""
        width, middle = self.width, self(inputs) if outputs is None else outputs
        if self._spread:
            width = width * self.parts[self._spread].deviation(inputs)  # type: ignore[operator]
        return middle - width, middle + width

    def learning(self, rows: Examples) -> Iterator[Tensor]:
        each = (learning(part, rows, self._schema.outputs) for part in self._used)
        return (self._blended(list(outputs)) for outputs in zip(*each, strict=True))

    @property
    def _places(self) -> list[int]:
        return [place for place, share in enumerate(self.shares.tolist()) if share]

    @property
    def _used(self) -> list[nn.Module]:
        parts = list(self.parts.values())
        return [parts[place] for place in self._places]

    def _blended(self, outputs: list[Tensor]) -> Tensor:
        used, stacked = self._places, torch.stack(outputs).float()
        shares, sharpness = self.shares[used, None, None], self.sharpness[used, None, None]
        if self._schema.task is Task.REGRESSION:
            return (stacked * shares).sum(0)
        return mixture(stacked, shares, sharpness) * self.overall


def _outputs(part: nn.Module, inputs: Tensor) -> Tensor:
    """A network gets its own copy, since it may change it."""
    return call(part, inputs if isinstance(part, Tables) else unpack(inputs, (), input_dtype(part)))
