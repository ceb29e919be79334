"""codebook.json: how rows of someone's data become a network's inputs, and outputs answers."""

import json
from pathlib import Path
from typing import Literal, Self

import numpy as np
from pydantic import BaseModel

from fedpersonal.config.own import ColumnType, DateOrder, Decimal, Unit
from fedpersonal.datasets.own.ngrams import NGRAMS
from fedpersonal.errors import BadInputError
from fedpersonal.schema import EncoderInfo, InputColumn, Schema, Task

# Earlier versions lack fields, whose defaults here give the inputs that those versions meant.
CODEBOOK_VERSION = 3
# A label that no training row has. Torch's loss ignores it, and no prediction equals it.
UNKNOWN_LABEL = -100
# Token 0 also stands for those before a user's first.
OTHER_TOKEN = "(another token)"
# A season or an hour is given as so many sines and cosines.
HARMONICS = 3
_CALENDAR = {"trend": 1, "weekday": 7, "season": 2 * HARMONICS, "hour": 2 * HARMONICS}


class Scaling(BaseModel):
    center: float
    scale: float

    def standard(self, values: np.ndarray) -> np.ndarray:
        return np.asarray((values - self.center) / self.scale)


class Column(BaseModel):
    """A number gives asinh((x - center) / scale), which tames heavy tails, or 0 if it is missing.

    With `flags_missing`, a second input is 1 there. Its `unit` is the sign or word beside it, or
    "". Each of the `categories` has an input that is 1 for it alone, however it is spelt unless
    the column is `exact`; "" stands for a missing value. If it is `sparse`, its one input is 1 plus
    the category's place, or 0. Free text has `ngrams` inputs. With an encoder it has a second
    Column, whose inputs are the text's `embedding` or, for an adapter, its `tokens` in the
    codebook's `base` model, padded with -1. Ids that may not be listed are hashed into so
    many `buckets`, which serve as sparse categories.
    """

    name: str
    scaling: Scaling | None = None
    flags_missing: bool = False
    unit: str | None = None
    categories: list[str] = []
    exact: bool = False
    sparse: bool = False
    ngrams: int = 0
    embedding: int = 0
    tokens: int = 0
    buckets: int = 0

    @property
    def has_gaps(self) -> bool:
        return self.flags_missing or "" in self.categories

    @property
    def width(self) -> int:
        if self.categories:
            return 1 if self.sparse else len(self.categories)
        return self.ngrams or self.embedding or self.tokens or 1 + self.flags_missing

    @property
    def inputs(self) -> InputColumn:
        if self.tokens:
            return InputColumn(self.name, "tokens", self.width)
        if self.embedding:
            return InputColumn(self.name, "embedding", self.width)
        if self.sparse and self.ngrams:
            return InputColumn(self.name, "text", self.width, NGRAMS)
        if self.sparse:
            return InputColumn(self.name, "ids", 1, 1 + (self.buckets or len(self.categories)))
        if self.categories:
            return InputColumn(self.name, "categories", self.width)
        return InputColumn(self.name, "plain" if self.ngrams else "number", self.width)


class Time(BaseModel):
    """The column of times, in seconds if they `are_dates`, and the `parts` that it gives as inputs.

    `gap` is the usual time from one of a user's labels to the next.
    """

    name: str
    are_dates: bool
    scaling: Scaling
    gap: float
    parts: list[str]

    @property
    def usual(self) -> float:
        """For a row without a time or a history: about where the fit's train rows ended."""
        return self.scaling.center + 2 * self.scaling.scale

    @property
    def inputs(self) -> list[InputColumn]:
        return [
            InputColumn(self.name, "categories" if part == "weekday" else "plain", _CALENDAR[part])
            for part in self.parts
        ]


class LagInputs(BaseModel):
    """A user's last `count` labels, their mean and their recent mean, each of `width` inputs.

    A flag for no history and the time since the last label follow. `classes` have an input each.
    With `names_last`, the last class is also given as an id.
    """

    name: str
    count: int
    classes: list[int]
    width: int
    names_last: bool

    @property
    def dense_width(self) -> int:
        return (self.count + 2) * self.width + 2


class LabelType(BaseModel):
    """The label's dtype in pandas. For a categorical one, that of its `categories`."""

    dtype: str
    categories: list[str] | None = None
    ordered: bool = False


class Codebook(BaseModel):
    """Output i is `labels[i]`. For regression, the output times `target.scale` plus its center.

    Labels that are `ordered` run from the lowest to the highest. `types` covers the `dropped`
    columns too. `grey_levels` scale an image of over 8 bits to the range from 0 to 1. With an
    `encoder`, an image's inputs are its embedding.

    In a site's copy, the `absent` columns count as missing, and all rows may be the `only_user`'s.
    """

    format: int = CODEBOOK_VERSION
    kind: Literal["table", "images", "tokens"]
    task: Task
    input_shape: tuple[int, ...]
    labels: list[str] = []
    ordered: bool = False
    label_type: LabelType | None = None
    target: Scaling | None = None
    target_unit: str | None = None
    columns: list[Column] = []
    time: Time | None = None
    lags: LagInputs | None = None
    types: dict[str, ColumnType] = {}
    dropped: dict[str, str] = {}
    decimal: Decimal | None = None
    dates: DateOrder | None = None
    encoding: str | None = None
    tokens: Unit | None = None
    grey_levels: Scaling | None = None
    encoder: EncoderInfo | None = None
    base: EncoderInfo | None = None
    absent: list[str] = []
    only_user: str | None = None

    @classmethod
    def read(cls, path: Path) -> Self:
        keys = dict(json.loads(path.read_bytes()))
        if keys.get("format") not in range(1, CODEBOOK_VERSION + 1):
            raise BadInputError(
                f"{path} has format version {keys.get('format')}, and this fedpersonal reads "
                f"up to version {CODEBOOK_VERSION}; upgrade fedpersonal"
            )
        return cls.model_validate(keys)

    def difference_from(self, other: "Codebook") -> str | None:
        """What the two would code differently, in the user's words."""
        inputs = {"scaling", "flags_missing", "categories"}
        ours, theirs = (
            {
                "the label": [book.task, book.labels, book.target and book.target.model_dump()],
                **{f"`{c.name}`": c.model_dump(include=inputs) for c in book.columns},
                "the inputs": [book.input_shape, book.tokens, book.grey_levels],
            }
            for book in (self, other)
        )
        names = sorted(ours | theirs)
        return next((n for n in names if _rounded(ours.get(n)) != _rounded(theirs.get(n))), None)

    @property
    def needed(self) -> list[Column]:
        """The columns that are read."""
        return [column for column in self.columns if column.name not in self.absent]

    @property
    def inputs(self) -> list[InputColumn]:
        """Of a table, in their order."""
        inputs = [column.inputs for column in self.columns]
        inputs += self.time.inputs if self.time else []
        if lags := self.lags:
            inputs.append(InputColumn(lags.name, "lags", lags.dense_width))
            inputs += [InputColumn(lags.name, "ids", 1, 1 + len(self.labels))] * lags.names_last
        return sorted(inputs, key=lambda own: bool(own.size))

    @property
    def data_schema(self) -> Schema:
        scaling = (self.target.scale**2, self.target.center) if self.target else (1.0, 0.0)
        outputs, columns = len(self.labels) or 1, tuple(self.inputs)
        return Schema(
            self.task,
            self.input_shape,
            outputs,
            *scaling,
            columns=columns,
            ordered=self.ordered,
            encoder=self.encoder,
            base=self.base,
        )

    def numbers_of(self, names: list[str], unknown: int = UNKNOWN_LABEL) -> np.ndarray:
        numbers = {label: number for number, label in enumerate(self.labels)}
        return np.array([numbers.get(name, unknown) for name in names], np.int64)


def _rounded(described: object) -> object:
    """Sums that are taken in another order differ in their last digits."""
    text = json.dumps(described, default=str)
    return json.loads(text, parse_float=lambda number: f"{float(number):.6g}")
