"""The settings of someone's own data."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from fedpersonal.config.datasets import SplitSettings
from fedpersonal.settings import Count, Natural, listed

Decimal = Literal["point", "comma"]
DateOrder = Literal["day-first", "month-first", "year-first"]
Unit = Literal["lines", "words", "characters"]
Names = Annotated[list[str], BeforeValidator(listed)]
Marker = Annotated[
    str, BeforeValidator(lambda text: str(text) if type(text) in (int, float) else text)
]


def _absolute(path: str) -> str:
    return str(Path(path).expanduser().absolute())


class OwnSettings(SplitSettings):
    name: Literal["own"] = "own"
    path: Annotated[str, Field(min_length=1), AfterValidator(_absolute)]
    user: str | None = None
    label: str | None = None
    time: str | None = None
    drop: Names = []
    keep: Names = []
    categorical: Names = []
    task: Literal["classification", "regression"] | None = None
    missing: Annotated[list[Marker], BeforeValidator(listed)] = [
        "?",
        "NA",
        "N/A",
        "#N/A",
        "NaN",
        "null",
    ]
    decimal: Decimal | None = None
    dates: DateOrder | None = None
    partitioner: dict[str, Any] | None = None
    tokens: Unit | None = None
    window: Annotated[int, Field(ge=1, le=1000)] = 8
    vocabulary: Count = 5000
    image_size: Annotated[int, Field(ge=4, le=256)] = 32
    test_share: Annotated[float, Field(gt=0, lt=1)] = 0.2
    validation_share: Annotated[float, Field(ge=0, lt=1)] = 0.2
    validation_users: Natural = 0
    unseen_users: Natural = 0

    @model_validator(mode="after")
    def _check_users(self) -> Self:
        if self.user and self.partitioner:
            raise ValueError("`partitioner` makes up users; remove it, or `user`")
        return self
