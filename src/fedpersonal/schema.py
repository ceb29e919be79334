"""What a server may know about the data: its shape and who holds it, never a row."""

from dataclasses import dataclass
from enum import StrEnum


class Role(StrEnum):
    TRAINING = "training"
    VALIDATION = "validation"
    UNSEEN = "unseen"


class Task(StrEnum):
    CLASSIFICATION = "classification"
    NEXT_TOKEN = "next-token"
    REGRESSION = "regression"

    @property
    def metric(self) -> str:
        return "mse" if self is Task.REGRESSION else "accuracy"


@dataclass(frozen=True)
class Schema:
    task: Task
    input_shape: tuple[int, ...]
    outputs: int


@dataclass(frozen=True)
class UserInfo:
    """`train_rows` measures the work that the user takes."""

    id: str
    role: Role
    train_rows: int
