"""A codebook from `dataset.declared` and the data's header. No row has a say in it."""

from typing import Any

from fedpersonal.config.own import ColumnType, Declaration, OwnSettings, Range
from fedpersonal.datasets.own import features
from fedpersonal.datasets.own.codebook import (
    OTHER_TOKEN,
    Codebook,
    Column,
    LagInputs,
    Scaling,
    Time,
)
from fedpersonal.datasets.own.embedding import with_encoder
from fedpersonal.datasets.own.inference import MAX_CLASSES_OF_LAGS
from fedpersonal.datasets.own.ngrams import DENSE_WIDTH
from fedpersonal.datasets.own.pictures import image_codebook
from fedpersonal.datasets.own.source import Header, check_classes
from fedpersonal.datasets.own.table import key
from fedpersonal.errors import BadInputError
from fedpersonal.schema import Task
from fedpersonal.settings import nearest

BUCKETS = 2**14
# Nine in ten of a normal distribution lie in a range of about so many standard deviations.
DEVIATIONS = 3.3
# The time since a user's last label is measured against this share of the times' range.
USUAL_GAP = 1 / 30
UNDECLARED = "it is not declared, or too few have one of its values"


def declarations(header: Header, settings: OwnSettings) -> dict[str, Declaration]:
    """By the header's names. Columns that `dataset.types` calls ids or text need no more."""
    names = {key(name): name for name in filter(None, [*header.inputs, header.label, header.time])}
    for name in settings.declared:
        if key(name) not in names.keys() | map(key, settings.drop) and not settings.site:
            raise BadInputError(
                f"dataset.declared: `{name}` is no input or label; {nearest(name, names.values())}"
            )
    typed: dict[str, Any] = {n: own for n, own in settings.types.items() if own in ("ids", "text")}
    given = {key(name): own for name, own in (typed | settings.declared).items()}
    return {name: given[column] for column, name in names.items() if column in given}


def needs_times(header: Header, settings: OwnSettings) -> bool:
    return bool(header.time and (settings.calendar or settings.lags))


def declared_codebook(header: Header, settings: OwnSettings) -> Codebook:
    return with_encoder(_codebook(header, settings), settings)


def _codebook(header: Header, settings: OwnSettings) -> Codebook:
    declared = declarations(header, settings)
    label = declared.get(header.label)
    if not isinstance(label, (list, Range) if header.kind == "table" else list):
        raise BadInputError(
            f"dataset.declared.{header.label}: list its values"
            + ", or give its range as {low: 0, high: 9}" * (header.kind == "table")
            + ". A private `fedpersonal fit` selects them itself, and its config.yaml has them"
        )
    if header.kind == "table":
        return _of_table(header, declared, settings)
    assert isinstance(label, list)
    if header.kind == "images":
        return image_codebook(label, False, header.shape, [], "dataset.declared")
    check_token_unit(settings)
    return Codebook(
        kind="tokens",
        task=Task.LAST_TOKEN,
        input_shape=(settings.window,),
        labels=[OTHER_TOKEN, *sorted({*label} - {OTHER_TOKEN, ""})],
        tokens=settings.tokens,
    )


def check_token_unit(settings: OwnSettings) -> None:
    if not settings.tokens:
        raise BadInputError(
            "dataset.tokens: say what a token is, since a guess would depend on the texts: "
            "lines, words or characters"
        )


def _of_table(header: Header, declared: dict[str, Declaration], settings: OwnSettings) -> Codebook:
    found = {name: _column(name, declared.get(name), settings) for name in header.inputs}
    columns = [own for own in found.values() if isinstance(own, Column)]
    book = Codebook(
        kind="table",
        input_shape=(),
        columns=columns,
        types={column.name: _type(column) for column in columns},
        dropped={name: why for name, why in found.items() if isinstance(why, str)},
        **_outputs(header.label, declared[header.label], settings),
    )
    if header.time and needs_times(header, settings):
        _add_time(book, header, declared.get(header.time), settings)
    book.input_shape = (sum(own.width for own in book.inputs),)
    if not book.inputs:
        raise BadInputError(
            "no column is left to learn from; declare some, as in "
            "--set 'dataset.declared.COLUMN=[red, blue]' or ={low: 0, high: 9}"
        )
    return book


def _scaling(given: Range) -> Scaling:
    return Scaling(center=(given.low + given.high) / 2, scale=(given.high - given.low) / DEVIATIONS)


def _column(name: str, given: Declaration | None, settings: OwnSettings) -> Column | str:
    exact = key(name) in map(key, settings.exact)
    if isinstance(given, Range):
        return Column(name=name, scaling=_scaling(given), flags_missing=given.gaps)
    if given == "text":  # dense, since noise would drown the weight of every single n-gram
        return Column(name=name, ngrams=DENSE_WIDTH)
    if given == "ids":
        if not settings.sparse:
            return "it holds ids, which a network cannot read"
        return Column(name=name, sparse=True, buckets=BUCKETS, exact=exact)
    if not (given and any(given)):
        return UNDECLARED
    return features.categorical_column(name, list(given), exact, settings.sparse, withheld=True)


def _type(column: Column) -> ColumnType:
    if column.categories:
        return "categories"
    return "numbers" if column.scaling else "text" if column.ngrams else "ids"


def _outputs(name: str, given: Declaration, settings: OwnSettings) -> dict[str, Any]:
    if settings.task and isinstance(given, Range) != (settings.task == "regression"):
        wanted = "a range" if settings.task == "regression" else "a list of its classes"
        raise BadInputError(f"dataset.declared.{name}: the task {settings.task} needs {wanted}")
    if isinstance(given, Range):
        return {"task": Task.REGRESSION, "target": _scaling(given)}
    if len(labels := [label for label in given if label]) < 2:
        raise BadInputError(f"dataset.declared.{name}: list at least two classes")
    check_classes(labels, "dataset.declared")
    return {"task": Task.CLASSIFICATION, "labels": labels, "ordered": settings.task == "ordinal"}


def _add_time(
    book: Codebook, header: Header, given: Declaration | None, settings: OwnSettings
) -> None:
    if not isinstance(given, Range):
        raise BadInputError(
            f"dataset.declared.{header.time}: give the range of the times as {{low: 0, high: 9}}, "
            "for dates in seconds since 1970"
        )
    parts = ["trend", *["weekday", "season", "hour"] * header.times_are_dates]
    book.time = Time(
        name=str(header.time),
        are_dates=header.times_are_dates,
        scaling=_scaling(given),
        gap=(given.high - given.low) * USUAL_GAP,
        parts=parts if settings.calendar else [],
    )
    if settings.lags:
        count = len(book.labels)
        classes = list(range(min(count, MAX_CLASSES_OF_LAGS))) if count > 2 else []
        book.lags = LagInputs(
            name=f"earlier {header.label}",
            count=settings.lags,
            classes=classes,
            width=len(classes) + (count <= 2 or book.ordered),
            names_last=False,
        )
