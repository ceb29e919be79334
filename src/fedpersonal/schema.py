"""What a server may know about the data and the network: their shapes, never a row."""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from enum import StrEnum
from typing import Any, Literal, NamedTuple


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


class InputField(NamedTuple):
    """One tensor of a row's dictionary of inputs or, with a number as its `key`, of its tuple."""

    key: str | int
    shape: tuple[int, ...]
    dtype: str


class InputColumn(NamedTuple):
    """`width` neighbouring inputs of a table's row, which stem from the column `name`.

    A `number` is the asinh of a scaled value, perhaps with a flag for a missing one. `plain`
    inputs are numbers as they are, and so are `lags`, which stem from the user's earlier labels.
    A text's `tokens` are those of the `base` model, padded with -1.
    An `embedding` is an encoder's, of a text. `categories` are one-hot. `ids` and `text` are
    sparse: their inputs name one value or several distinct n-grams, from 1 to `size` - 1, and 0
    names none.
    """

    name: str
    kind: Literal["number", "plain", "lags", "embedding", "tokens", "categories", "ids", "text"]
    width: int
    size: int = 0


class EncoderInfo(NamedTuple):
    """The frozen encoder that rows have passed through. Each embedding has `width` values."""

    name: str
    revision: str
    image_size: int | None
    width: int


@dataclass(frozen=True)
class Schema:
    """What all rows are like. `outputs` counts the classes, tokens or predicted quantities.

    A standardized target t is `center + sqrt(unit) * t` in the data's own terms. Where a row has
    several inputs, `fields` says how they are packed into one vector. A table has `columns`, with
    the sparse ones last. Classes that are `ordered` run from the lowest to the highest. With
    an `encoder`, the inputs are its embeddings or, in a table, some columns are. With a `base`,
    they are what that pretrained model reads, in which an adapter is trained. Rows of tokens are
    `disjoint` if they are known to share no token.
    """

    task: Task
    input_shape: tuple[int, ...]
    outputs: int
    unit: float = 1.0
    center: float = 0.0
    fields: tuple[InputField, ...] = ()
    columns: tuple[InputColumn, ...] = ()
    ordered: bool = False
    encoder: EncoderInfo | None = None
    base: EncoderInfo | None = None
    disjoint: bool = field(default=False, compare=False)  # a shard of an earlier release lacks it

    def __post_init__(self) -> None:
        fields = (InputField(key, tuple(shape), dtype) for key, shape, dtype in self.fields)
        self.__dict__.update(
            task=Task(self.task),
            input_shape=tuple(self.input_shape),
            fields=tuple(fields),
            columns=tuple(InputColumn(*column) for column in self.columns),
            encoder=self.encoder and EncoderInfo(*self.encoder),
            base=self.base and EncoderInfo(*self.base),
        )

    def as_json(self) -> dict[str, Any]:
        return {key: value for key, value in asdict(self).items() if value is not None}

    def agrees_with(self, other: "Schema") -> bool:
        """A shard of an earlier release does not describe its columns."""
        if self.columns and other.columns:
            return self == other
        return replace(self, columns=other.columns, ordered=other.ordered) == other

    @property
    def dense_width(self) -> int:
        """How many inputs come before the sparse ones."""
        return math.prod(self.input_shape) - sum(own.width for own in self.columns if own.size)

    @property
    def lag_inputs(self) -> list[int]:
        return self._inputs_of("lags")

    @property
    def embedded_inputs(self) -> list[int]:
        whole = self.encoder and not self.columns
        return list(range(self.dense_width)) if whole else self._inputs_of("embedding")

    def _inputs_of(self, wanted: str) -> list[int]:
        kinds = (column.kind for column in self.columns for _ in range(column.width))
        return [at for at, kind in enumerate(kinds) if kind == wanted]

    @property
    def rows_are_apart(self) -> bool:
        """False where one row may be in others' inputs, as a lag or as a token of their context."""
        return self.disjoint if self.task.reads_tokens else not self.lag_inputs

    @property
    def target_shape(self) -> tuple[int, ...]:
        """Of one row's classes or tokens."""
        if self.task is not Task.NEXT_TOKEN:
            return ()
        return self.fields[0].shape if self.fields else self.input_shape

    @property
    def row_bytes(self) -> int:
        """At most, with its targets."""
        targets = self.outputs if self.task is Task.REGRESSION else math.prod(self.target_shape)
        return 8 * (math.prod(self.input_shape) + targets)


@dataclass(frozen=True)
class UserInfo:
    """`train_rows` measures the work that the user takes."""

    id: str
    role: Role
    train_rows: int
    validation_rows: int = 0


@dataclass(frozen=True)
class NumberedUsers(Sequence[str]):
    """The ids of training users who have the same numbers of rows, and so need no list.

    They sort as their numbers do.
    """

    size: int
    train_rows: int
    validation_rows: int = 0

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, at: Any) -> Any:
        if isinstance(numbers := range(self.size)[at], range):
            return [self[number] for number in numbers]
        return f"training-{numbers:0{len(str(self.size))}}"

    def __contains__(self, user: object) -> bool:
        return isinstance(user, str) and self.number(user) is not None

    def number(self, user: str) -> int | None:
        """None for any other user."""
        digits = user.removeprefix("training-")
        fits = digits != user and len(digits) == len(str(self.size))
        if fits and digits.isascii() and digits.isdigit() and int(digits) < self.size:
            return int(digits)
        return None

    def info(self, user: str) -> UserInfo:
        return UserInfo(user, Role.TRAINING, self.train_rows, self.validation_rows)


NOBODY = NumberedUsers(0, 0)


@dataclass(frozen=True)
class NetworkInfo:
    """The names of a network's tensors, by their role.

    `aliases` gives the first name of each tied tensor under its other names. `head` is empty, and
    `latent_width` None, where the network does not end in a submodule that can run apart.
    """

    trainable: tuple[str, ...]
    buffers: tuple[str, ...]
    frozen: tuple[str, ...]
    aliases: dict[str, str]
    head: tuple[str, ...]
    latent_width: int | None


@dataclass(frozen=True)
class MetricInfo:
    """All that a report needs to know of a metric. A `percent` one runs from 0 to 1."""

    name: str
    title: str
    higher_is_better: bool = True
    percent: bool = False

    def is_better(self, score: float, other: float) -> bool:
        return score > other if self.higher_is_better else score < other

    def as_loss(self, score: float) -> float:
        return -score if self.higher_is_better else score
