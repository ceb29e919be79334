"""What all settings share: strict types, no unknown keys, and errors that name the remedy."""

import difflib
from collections.abc import Iterable
from typing import Annotated, Any, Self, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    model_validator,
)

from fedpersonal.errors import BadInputError

T = TypeVar("T")


def listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def _distinct(values: list[T]) -> list[T]:
    for position, value in enumerate(values):
        if value in values[:position]:
            raise ValueError(f"{value!r} is given twice")
    return values


Count = Annotated[int, Field(ge=1)]
Natural = Annotated[int, Field(ge=0)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Share = Annotated[float, Field(ge=0, le=1)]
# A single value stands for a list of one.
Several = Annotated[
    list[T], BeforeValidator(listed), AfterValidator(_distinct), Field(min_length=1)
]


def nearest(word: object, known: Iterable[str]) -> str:
    """The remedy for a word that is not one of `known`."""
    known = list(known)
    match = difflib.get_close_matches(str(word).lower(), known, n=1, cutoff=0)[0]
    return f"did you mean `{match}`? The choices are {', '.join(known)}"


class Settings(BaseModel):
    model_config = ConfigDict(strict=True, frozen=True, allow_inf_nan=False, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, given: Any) -> Any:
        if isinstance(given, dict) and cls.model_config.get("extra") != "allow":
            for key in given:
                if key not in cls.model_fields:
                    raise ValueError(f"unknown key `{key}`; {cls._meant_by(key)}")
        return given

    @classmethod
    def _meant_by(cls, key: object) -> str:
        return nearest(key, cls.model_fields)

    @classmethod
    def parse(cls, given: Any, where: str = "") -> Self:
        try:
            return cls.model_validate(given)
        except ValidationError as error:
            raise BadInputError(_describe(error, where)) from None

    def _only_when(self, condition: bool, needs: str, **defaults: Any) -> None:
        """Give settings their defaults where they have an effect, and refuse them elsewhere."""
        for key, default in defaults.items():
            given = getattr(self, key) is not None
            if given and not condition:
                raise ValueError(f"`{key}` has no effect without {needs}; remove it")
            if condition and not given:
                self.__dict__[key] = default


def _describe(error: ValidationError, where: str) -> str:
    problem = error.errors()[0]
    keys = [where, *(key for key in problem["loc"] if isinstance(key, str))]
    path = ".".join(filter(None, keys))
    if problem["type"] == "value_error":
        cause = problem["ctx"]["error"]
        if isinstance(cause, BadInputError):  # from a nested `parse`, which gave its own path
            return str(cause)
        text = str(cause)
    elif problem["type"] == "missing":
        text = "this key is required"
    else:
        wanted = "Input should be a mapping" if problem["type"] == "model_type" else problem["msg"]
        text = f"{wanted.replace('Input should', 'must')}, but it is {problem['input']!r:.80}"
    return f"{path}: {text}" if path else text


def named_keys(given: Any, names: Iterable[str], where: str) -> dict[str, Any]:
    """A bare name stands for a mapping with that `name`."""
    keys = {"name": given} if isinstance(given, str) else given
    if not isinstance(keys, dict) or "name" not in keys:
        raise BadInputError(
            f"{where}: give a name, or a mapping with a `name`: one of {', '.join(names)}"
        )
    return keys
