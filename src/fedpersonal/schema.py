"""What a server may know about the data: its shape and who holds it, never a row."""

import math
from dataclasses import asdict, dataclass
from enum import StrEnum
from typing import Any


class Role(StrEnum):
    TRAINING = "training"
    VALIDATION = "validation"
    UNSEEN = "unseen"


class Task(StrEnum):
    CLASSIFICATION = "classification"
    NEXT_TOKEN = "next-token"
    LAST_TOKEN = "last-token"  # the next token, after the whole input alone
    REGRESSION = "regression"

    @property
    def reads_tokens(self) -> bool:
        return self in (Task.NEXT_TOKEN, Task.LAST_TOKEN)

    @property
    def metric(self) -> str:
        return "mse" if self is Task.REGRESSION else "accuracy"


def is_better(metric: str, score: float, other: float) -> bool:
    return score < other if metric == "mse" else score > other


@dataclass(frozen=True)
class Schema:
    """Standardized targets are, in the data's own terms, `center` plus sqrt(`unit`) times them."""

    task: Task
    input_shape: tuple[int, ...]
    outputs: int
    unit: float = 1.0
    center: float = 0.0

    def as_json(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Schema":
        return cls(
            **stored | {"task": Task(stored["task"]), "input_shape": (*stored["input_shape"],)}
        )

    @property
    def row_bytes(self) -> int:
        """At most, with its targets."""
        inputs = math.prod(self.input_shape)
        targets = {Task.NEXT_TOKEN: inputs, Task.REGRESSION: self.outputs}.get(self.task, 1)
        return 8 * (inputs + targets)


@dataclass(frozen=True)
class UserInfo:
    """`train_rows` measures the work that the user takes."""

    id: str
    role: Role
    train_rows: int
    validation_rows: int = 0
