"""codebook.json: how rows of someone's data become a network's inputs, and outputs answers."""

from typing import Literal

import numpy as np
from pydantic import BaseModel

from fedpersonal.config.own import Decimal, Unit
from fedpersonal.schema import Schema, Task

# A label that no training row has. Torch's loss ignores it, and no prediction equals it.
UNKNOWN_LABEL = -100
# Token 0 also stands for those before a user's first.
OTHER_TOKEN = "(another token)"


class Scaling(BaseModel):
    center: float
    scale: float

    def standard(self, values: np.ndarray) -> np.ndarray:
        return np.asarray((values - self.center) / self.scale)


class Column(BaseModel):
    """A number gives asinh((x - center) / scale), which tames heavy tails, or 0 if it is missing.

    With `flags_missing`, a second input is 1 there. Each of the `categories` has an input that is
    1 for it alone; "" stands for a missing value.
    """

    name: str
    scaling: Scaling | None = None
    flags_missing: bool = False
    categories: list[str] = []

    @property
    def width(self) -> int:
        return len(self.categories) or 1 + self.flags_missing


class Codebook(BaseModel):
    """Output i is `labels[i]`. For regression, the output times `target.scale` plus its center."""

    kind: Literal["table", "images", "tokens"]
    task: Task
    input_shape: tuple[int, ...]
    labels: list[str] = []
    target: Scaling | None = None
    columns: list[Column] = []
    dropped: dict[str, str] = {}
    decimal: Decimal | None = None
    tokens: Unit | None = None

    @property
    def data_schema(self) -> Schema:
        scaling = (self.target.scale**2, self.target.center) if self.target else (1.0, 0.0)
        return Schema(self.task, self.input_shape, len(self.labels) or 1, *scaling)

    def numbers_of(self, names: list[str], unknown: int = UNKNOWN_LABEL) -> np.ndarray:
        numbers = {label: number for number, label in enumerate(self.labels)}
        return np.array([numbers.get(name, unknown) for name in names], np.int64)
