"""A graph's inputs, and the steps inside it that turn them into those of the model."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from fedpersonal.datasets.own.codebook import Codebook


@dataclass(frozen=True)
class Input:
    """`shape` is that of one row, with None for a free length.

    `details` tell predict.py how to make it, by its `kind`.
    """

    name: str
    kind: str
    type: str
    shape: tuple[int | None, ...]
    details: dict[str, Any] = field(default_factory=dict)

    def as_json(self) -> dict[str, Any]:
        return {key: getattr(self, key) for key in ("name", "kind", "type", "shape")} | self.details


class Preprocessing(nn.Module):
    """It takes a tensor for each of its `groups`, with that group's inputs side by side.

    A category has by then become its place among the `categories`, or -1.
    """

    def __init__(self, groups: Sequence[Sequence[Input]]) -> None:
        super().__init__()
        self.groups = groups

    @property
    def inputs(self) -> list[Input]:
        return [own for group in self.groups for own in group]

    def forward(self, *given: Tensor) -> Tensor:
        return given[0]

    def answers(self, outputs: Tensor, *given: Tensor) -> Tensor:
        """Those of the model's outputs that the graph gives."""
        return outputs


class Pixels(Preprocessing):
    def __init__(self, book: Codebook) -> None:
        details = book.model_dump(include={"grey_levels"})
        super().__init__(
            [[Input("pixels", "pixels", "float32", (3, *book.input_shape[1:]), details)]]
        )
        self._is_grey = book.input_shape[0] == 1

    def forward(self, *given: Tensor) -> Tensor:
        pixels = given[0] * (1 / 255)
        return ((pixels.mean(1, keepdim=True) if self._is_grey else pixels) - 0.5) * 4
