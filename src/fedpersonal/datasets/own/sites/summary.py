"""All that a site tells of its data before training, as JSON and in plain words."""

from typing import Annotated, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from fedpersonal.config.own import ColumnType, TaskName, Unit
from fedpersonal.datasets.own.limits import MAX_CELLS
from fedpersonal.errors import BadInputError
from fedpersonal.terminal_text import harmless, some

# No value is named, and nothing is summed, unless the site has it in so many rows.
MIN_ROWS = 5
MAX_VALUES_SHOWN = 30

Rows = Annotated[int, Field(ge=0, le=MAX_CELLS)]
Counts = dict[str, Rows]


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)


class NumberSummary(_Strict):
    """Outliers were pulled in first. `blocks` are rounded means of neighbouring values, with sizes.

    `deviations` is the sum of squared differences from the mean.
    """

    unit: str
    whole: Rows
    mean: float
    deviations: Annotated[float, Field(ge=0)]
    blocks: Annotated[list[tuple[float, Annotated[Rows, Field(ge=1)]]], Field(min_length=1)]
    counts_rows: bool

    @property
    def rows(self) -> int:
        return sum(size for _, size in self.blocks)


class ColumnSummary(_Strict):
    """`sums` say what the cells look like. `withheld` counts the distinct values not named.

    A column with too few values has only its name.
    """

    name: str
    type: ColumnType | None = None
    sums: dict[str, Annotated[float, Field(ge=0)]] = {}
    values: Counts = {}
    withheld: Rows = 0
    numbers: NumberSummary | None = None


class TimeSummary(_Strict):
    name: str
    are_dates: bool
    sums: dict[str, float]
    counts: Counts


class TableSummary(_Strict):
    """`task` is what a numeric label suggests. `order` is that of an ordered pandas category.

    `label_rows` counts the train and validation rows.
    """

    columns: list[ColumnSummary]
    label: ColumnSummary
    label_rows: Rows
    task: TaskName | None
    order: list[str]
    time: TimeSummary | None


class ImageSummary(_Strict):
    shape: tuple[int, int, int]
    grey: bool
    levels: tuple[float, float] | None


class SiteSummary(_Strict):
    """`rows` are the train rows. `labels` are classes or tokens, of those and validation rows."""

    format: Literal[1] = 1
    users: Rows
    rows: Rows
    labels: Counts
    table: TableSummary | None = None
    images: ImageSummary | None = None
    tokens: Unit | None = None

    @classmethod
    def parse(cls, text: str | bytes, site: str) -> Self:
        try:
            return cls.model_validate_json(text)
        except ValidationError as error:
            where = ".".join(map(str, error.errors()[0]["loc"][:3]))
            raise BadInputError(
                f"the summary of the site `{site}` cannot be read (at `{where:.80}`); "
                "install the same version of fedpersonal on every machine"
            ) from None

    @property
    def kind(self) -> str:
        return "a table" if self.table else "images" if self.images else "tokens"


def revealed(summary: SiteSummary) -> list[str]:
    """A line for each thing that the summary tells."""
    lines = [
        f"That the data is {summary.kind}, with {summary.users:,} user(s) and "
        f"{summary.rows:,} train row(s). No user is named, and no test row is looked at.",
        f"A value is named, with its number of rows, only if {MIN_ROWS} or more rows have it.",
    ]
    if summary.tokens:
        lines.append(f"Tokens, which are {summary.tokens}: {_named(summary.labels)}.")
    elif summary.labels or summary.images:
        lines.append(f"Classes: {_named(summary.labels)}.")
    if images := summary.images:
        levels = ", and the rough range of their grey levels" * bool(images.levels)
        lines.append(f"The images' size, whether they are all grey{levels}.")
    if table := summary.table:
        lines += [f"That {table.label_rows:,} row(s) are to train or validate on."]
        lines += [f"The label {_described(table.label)}"]
        lines += [f"The column {_described(column)}" for column in table.columns]
        if time := table.time:
            dates = "; the numbers of rows by month, weekday and hour" * bool(time.counts)
            sums = "; its mean and spread, and the usual gap between rows" * bool(time.sums)
            lines.append(f"The time `{time.name}`: its name and type{sums}{dates}.")
    return list(map(harmless, lines))


def _named(counts: Counts) -> str:
    return some([value or "(missing)" for value in counts], MAX_VALUES_SHOWN) or "none"


def _described(column: ColumnSummary) -> str:
    if not column.type:
        return f"`{column.name}`: its name alone, since it has under {MIN_ROWS} values."
    told = ["how many cells are filled, numeric, long or distinct"]
    if numbers := column.numbers:
        unit = f" in {numbers.unit}" * bool(numbers.unit)
        told.append(f"the mean{unit} and the spread, with outliers pulled in")
        told.append(
            f"{len(numbers.blocks)} rounded mean(s) of {MIN_ROWS} or more neighbouring values"
        )
    if column.values.keys() - {""}:
        told.append(f"the values {_named(column.values)}")
    return f"`{column.name}` ({column.type}): {'; '.join(told)}."
