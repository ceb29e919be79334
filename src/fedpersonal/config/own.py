"""The settings of someone's own data."""

import codecs
from numbers import Real
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from fedpersonal.config.datasets import SplitSettings
from fedpersonal.config.models import EncoderSettings
from fedpersonal.settings import Count, Natural, Settings, listed

# The `path` of a DataFrame.
IN_MEMORY = "<DataFrame>"


def _absolute(path: str) -> str:
    return path if path == IN_MEMORY else str(Path(path).expanduser().absolute())


def _as_text(given: Any) -> Any:
    """YAML makes a number of the column 2024, and a truth value of the column `no`."""
    if isinstance(given, bool):
        raise ValueError(
            "YAML reads yes, no, on and off as truth values; put it in quotation marks"
        )
    return str(given) if isinstance(given, Real) else given


def _codec(name: str) -> str:
    try:
        "".encode(name)
        return codecs.lookup(name).name
    except LookupError:
        raise ValueError(f"`{name}` is no encoding; name one such as utf-8 or cp1251") from None


Decimal = Literal["point", "comma"]
DateOrder = Literal["day-first", "month-first", "year-first"]
Unit = Literal["lines", "words", "characters"]
ColumnType = Literal["numbers", "categories", "ids", "dates", "text"]
TaskName = Literal["classification", "ordinal", "regression"]
Text = Annotated[str, BeforeValidator(_as_text)]
Texts = Annotated[list[Text], BeforeValidator(listed)]


class Range(Settings):
    """About nine in ten of a column's numbers lie in it. With `gaps`, some are missing."""

    low: float
    high: float
    gaps: bool = False

    @model_validator(mode="after")
    def _check_order(self) -> Self:
        if not 0 < self.high - self.low < 1e100:
            raise ValueError("`high` must be above `low`")
        return self


def _declaration(given: Any) -> Any:
    """Here, since the errors of a union speak of all its members."""
    if isinstance(given, dict):
        return Range.model_validate(given)
    if isinstance(given, list):
        return list(dict.fromkeys(map(_as_text, given)))
    if not (isinstance(given, Range) or given in ("ids", "text")):
        raise ValueError(
            "give a list of values, a range such as {low: 0, high: 9}, `ids` or `text`"
        )
    return given


Declaration = Annotated[list[str] | Range | Literal["ids", "text"], BeforeValidator(_declaration)]


class OwnSettings(SplitSettings):
    name: Literal["own"] = "own"
    """This data set is your own file or folder."""
    path: Annotated[str, Field(min_length=1), AfterValidator(_absolute)]
    """The file or folder to read. In a YAML file, a relative path starts from that file."""
    user: Text | None = None
    """The column that tells users apart. Without one, each file or subfolder is a user."""
    label: Text | None = None
    """The column to predict."""
    time: Text | None = None
    """A column of dates or numbers. Each user's latest rows by it are the test rows."""
    group: Text | None = None
    """Rows that share a value of this column are all train, all validation or all test rows."""
    drop: Texts = []
    """These columns are left out."""
    keep: Texts = []
    """These columns are inputs even if they count the rows, hold dates or never repeat."""
    categorical: Texts = []
    """These columns hold categories, even if they look like numbers."""
    types: dict[Text, ColumnType] = {}
    """What a column holds, in place of the guess, as in `{shelf: ids, postcode: categories}`."""
    declared: dict[Text, Declaration] = {}
    """The inputs and the label, so that nothing need be learned of them from the rows. A column has
    its values, a range such as `{low: 0, high: 9}`, `ids` or `text`. Tokens and the classes of
    images go under `tokens` and `classes`. A private fit selects and adds what is lacking."""
    privacy_unit: Literal["user", "row"] | None = None
    """With it, no user's or row's part of the split depends on the others. `privacy` sets it."""
    exact: Texts = []
    """In these columns, values that differ only in case or in a number's spelling stay apart."""
    sparse: bool = False
    """Whether free text and columns of over 30 values are given as numbers that name n-grams and
    values. `mixed` reads those, and a network cannot. `fit` sets it unless it trains a network."""
    ngrams: bool = False
    """Whether free text is an input even without `sparse`, as hashed n-grams. `fit` sets it."""
    calendar: bool = False
    """Whether `time` gives a trend, and dates their weekday, season and hour. `fit` sets it."""
    lags: Annotated[int, Field(ge=0, le=100)] = 0
    """With `time`, this many of a user's last labels are inputs, and so are their running means.
    `fit` sets 3."""
    drop_duplicates: bool = False
    """Whether only the first is used of a user's rows that have the same inputs and label."""
    task: TaskName | None = None
    """Whether the label is a class, an ordered class or a quantity. By default, its values tell."""
    missing: Texts = ["?", "NA", "N/A", "#N/A", "NaN", "null"]
    """Beside an empty cell, these stand for a missing value, also in lower or upper case."""
    encoding: Annotated[str, AfterValidator(_codec)] | None = None
    """The encoding of text files, such as `cp1251`. By default it is Unicode or Windows-1252."""
    sheet: Text | None = None
    """The sheet of a workbook to read. By default it is the one that has the named columns."""
    decimal: Decimal | None = None
    """The decimal mark. It is needed only where the file does not show it."""
    dates: DateOrder | None = None
    """The order of a date's parts in the `time` column. It is needed only where none shows it."""
    partitioner: dict[str, Any] | None = None
    """The `name` and arguments of a partitioner of flwr-datasets, which makes up the users."""
    site: Text | None = None
    """The name of the site that holds this part of the data. Without `user`, a single file's rows
    are those of one user with this name. `join` sets it."""
    codebook: Annotated[str, Field(min_length=1), AfterValidator(_absolute)] | None = None
    """The file with the codebook that the sites agreed on, in place of one learned from this data
    alone. `join` sets it."""
    tokens: Unit | None = None
    """What a token of a text is. By default it is a line of a log, and a character of prose."""
    window: Annotated[int, Field(ge=1, le=1000)] = 8
    """The next token is predicted from this many before it."""
    vocabulary: Count = 5000
    """This many of the commonest tokens are kept."""
    image_size: Annotated[int, Field(ge=4, le=256)] = 32
    """Without an `encoder`, images are scaled to a square with this many pixels on a side."""
    encoder: EncoderSettings | None = None
    """A frozen [pretrained encoder](#encoder), whose embeddings are the inputs for images and for
    free text. `fit --encoder` sets it, and so does a pretrained `model`."""
    base: EncoderSettings | None = None
    """The pretrained encoder in which an adapter is trained. Free text is then given in its
    tokens. `model.adapter` sets it."""
    test_share: Annotated[float, Field(ge=0, lt=1)] = 0.2
    """This share of each user's rows is kept for testing."""
    validation_share: Annotated[float, Field(ge=0, lt=1)] = 0.2
    """This share of each user's other rows is kept for validation."""
    validation_users: Natural = 0
    """This many users never train, and serve only for validation."""
    unseen_users: Natural = 0
    """This many users never train, and are scored as newcomers."""

    @property
    def chosen_encoder(self) -> EncoderSettings | None:
        """With a name in place of `auto`. Only a table has a column of labels."""
        if not self.encoder:
            return self.base
        name = self.encoder.name_for("text" if self.label else "images")
        return self.encoder.model_copy(update={"name": name})

    @property
    def identity(self) -> dict[str, Any]:
        # Shards that were written before these keys existed must still match.
        newer = ["types", "exact", "drop_duplicates", "encoding", "sheet"]
        newer += ["group", "sparse", "ngrams", "calendar", "lags", "encoder", "base"]
        newer += ["declared", "privacy_unit"]
        unset = {key for key in newer if not getattr(self, key)} | {"site", "codebook"}
        return {key: value for key, value in super().identity.items() if key not in unset}

    @model_validator(mode="after")
    def _check_users(self) -> Self:
        if self.user and self.partitioner:
            raise ValueError("`partitioner` makes up users; remove it, or `user`")
        if self.privacy_unit == "row" and (self.time or self.drop_duplicates):
            cause = "--time" if self.time else "`drop_duplicates`"
            raise ValueError(
                f"with {cause}, one row decides what becomes of others, so no single row can be "
                "protected; remove it, or set privacy.unit=user"
            )
        return self


class TextsSettings(SplitSettings):
    """Your own texts, for a language model that predicts every next token of a window."""

    networks: ClassVar[tuple[str, ...]] = ("lstm", "recurrent")
    has_tokens: ClassVar[bool | None] = True

    name: Literal["texts"] = "texts"
    path: Annotated[str, Field(min_length=1), AfterValidator(_absolute)]
    """A folder with a text file, or a folder of them, for each user."""
    encoding: Annotated[str, AfterValidator(_codec)] | None = None
    """The files' encoding, such as `cp1251`. By default it is Unicode or Windows-1252."""
    window: Count = 64
    """How many input tokens a row has. They are a pretrained model's own, or else bytes."""
    test_share: Annotated[float, Field(gt=0, lt=1)] = 0.2
    """This share of each user's text, at its end, is kept for testing."""
    validation_share: Annotated[float, Field(ge=0, lt=1)] = 0.15
    validation_users: Natural = 0
    unseen_users: Natural = 0
