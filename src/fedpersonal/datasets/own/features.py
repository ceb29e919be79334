"""How a column becomes a network's inputs: learned from its statistics, applied to its rows."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple
from unicodedata import normalize
from zlib import crc32

import numpy as np

from fedpersonal.datasets.own.codebook import Column, Scaling
from fedpersonal.datasets.own.column_types import MAX_CATEGORIES, MAX_IDS, MAX_ONE_HOT
from fedpersonal.datasets.own.ngrams import DENSE_WIDTH, WIDTHS, Ngrams
from fedpersonal.datasets.own.statistics import Statistics
from fedpersonal.datasets.own.values import Values, meaning, places_in

EMPTY, CONSTANT = "it is empty", "it is constant"
RARE = "no site has one of its values in enough rows"
# This share of a column's texts may have more n-grams than its inputs hold.
MAX_SHARE_CUT = 0.02


def numeric_column(name: str, numbers: Statistics, rows: float, unit: str) -> Column | str:
    """Or why it is left out."""
    if not numbers.sums["filled"]:
        return EMPTY
    gaps = numbers.sums["filled"] < rows
    if numbers.counts.tolist() == [rows]:
        return CONSTANT
    return Column(name=name, scaling=_scaling(numbers), flags_missing=gaps, unit=unit)


def _scaling(numbers: Statistics) -> Scaling:
    """By the quartiles, which no outlier moves. Where values are not all counted, by the sums."""
    if numbers.counts.sum() < numbers.sums["filled"]:
        return standard_scaling(numbers)
    values = np.repeat(numbers.counts.index.to_numpy(), numbers.counts)
    low, center, high = np.quantile(values, [0.25, 0.5, 0.75])
    return Scaling(center=center, scale=high - low or np.abs(values - center).mean() or 1.0)


def standard_scaling(numbers: Statistics) -> Scaling:
    mean, deviation = numbers.mean_and_deviation()
    return Scaling(center=mean, scale=deviation or 1.0)


def categorical_column(
    name: str, names: list[str], exact: bool, sparse: bool, withheld: bool
) -> Column | str:
    """Of categories with the commonest first; sites may have `withheld` others. Or why not."""
    if not any(names):
        return RARE if withheld else EMPTY
    if len(names) == 1 and not withheld:
        return CONSTANT
    sparse &= len(names) > MAX_ONE_HOT
    commonest = {normalize("NFKC", text) for text in names[: MAX_IDS if sparse else MAX_CATEGORIES]}
    return Column(name=name, categories=sorted(commonest), exact=exact, sparse=sparse)


def text_column(name: str, texts: Statistics, sparse: bool) -> Column:
    enough = (width for width in WIDTHS[:-1] if texts.share(f"over {width}") <= MAX_SHARE_CUT)
    width = next(enough, WIDTHS[-1]) if sparse else DENSE_WIDTH
    return Column(name=name, ngrams=width, sparse=sparse)


class Feature(NamedTuple):
    """`inputs` gives some rows' inputs. `notes` tell which rows are unlike the fit's."""

    inputs: Callable[[np.ndarray], np.ndarray]
    notes: dict[str, np.ndarray]
    sparse: bool = False


def numeric_feature(column: Column, values: Values) -> Feature:
    assert column.scaling
    numbers = values.distinct.to_numpy()
    missing = np.isnan(numbers)
    scaled = np.where(missing, 0, np.arcsinh(column.scaling.standard(numbers)))
    inputs = np.column_stack([scaled, missing][: column.width]).astype(np.float32)
    filled = f"`{column.name}` is missing, which it never was in the fit: its median was filled in"
    return Feature(
        lambda rows: inputs[values.codes[rows]],
        {} if column.flags_missing else {filled: missing[values.codes]},
    )


def categorical_feature(column: Column, values: Values) -> Feature:
    places = values.map(lambda texts: places_in(column.categories, texts, column.exact, -1))
    new = {f"the fit knows no such value of `{column.name}`": places < 0}
    if column.sparse:
        return Feature(lambda rows: places[rows, None] + 1, new, sparse=True)
    return Feature(lambda rows: places[rows, None] == np.arange(column.width), new)


def hashed_feature(column: Column, values: Values) -> Feature:
    def buckets(texts: Iterable[str]) -> list[int]:
        return [crc32((t if column.exact else meaning(t)).encode()) % column.buckets for t in texts]

    places = values.map(buckets)
    return Feature(lambda rows: places[rows, None] + 1, {}, sparse=True)


def text_feature(column: Column, values: Values) -> Feature:
    ngrams = Ngrams(values.distinct)
    inputs = ngrams.sparse if column.sparse else ngrams.dense
    return Feature(lambda rows: inputs(values.codes[rows], column.width), {}, column.sparse)


def encode(features: Sequence[Feature], rows: np.ndarray) -> np.ndarray:
    in_order = sorted(features, key=lambda feature: feature.sparse)
    return np.concatenate([feature.inputs(rows) for feature in in_order], 1, dtype=np.float32)
