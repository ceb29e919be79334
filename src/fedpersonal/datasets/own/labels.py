"""A table's classes: their names, and their type in a DataFrame."""

import re
from typing import Any

import pandas as pd
from pandas.api.types import is_bool_dtype, is_numeric_dtype, pandas_dtype

from fedpersonal.datasets.own.codebook import LabelType
from fedpersonal.datasets.own.frames import texts_of
from fedpersonal.datasets.own.values import meaning, places_in
from fedpersonal.errors import BadInputError
from fedpersonal.terminal_text import some

_PLAIN_TYPES = {
    "bool": r"(?i)true|false",
    "int64": r"-?(0|[1-9]\d{0,17})",
    "float64": r"-?(0|[1-9]\d{0,14})(\.\d+)?",
}


def whole(names: list[str]) -> list[str]:
    """Where a program has written every class as 1.0 is written, the class is 1."""
    found = [re.fullmatch(r"(-?\d+)([.,]0+)?", name) for name in names]
    return [each[1] for each in found if each] if all(found) else names


def in_order(names: list[str], kind: LabelType | None) -> list[str]:
    """As the label's categories are, or else as numbers."""
    if kind and kind.ordered and kind.categories:
        ranks = places_in(kind.categories, names, exact=False, unknown=-1)
    else:
        digits = pd.Series(names).str.replace(",", ".").str.extract(r"(-?\d+\.?\d*)", expand=False)
        ranks = digits.astype(float).to_numpy()
    if pd.isna(ranks).any():
        raise BadInputError(
            f"dataset.task: ordinal labels are numbers, and these are {some(names)}"
        )
    return [names[at] for at in ranks.argsort(kind="stable")]


def label_type(dtype: Any) -> LabelType | None:
    """None where the label was stored without a type of its own."""
    if isinstance(dtype, pd.CategoricalDtype):
        names = texts_of(dtype.categories.to_series()).tolist()
        kind = str(dtype.categories.dtype)
        return LabelType(dtype=kind, categories=names, ordered=bool(dtype.ordered))
    return None if dtype in (None, object) else LabelType(dtype=str(dtype))


def typed_labels(labels: list[str], kind: LabelType | None) -> pd.Series:
    """Without a `kind`, of the type that pandas would read them as."""
    if kind is None:
        fitting = (
            t for t, rule in _PLAIN_TYPES.items() if all(re.fullmatch(rule, x) for x in labels)
        )
        return _typed(labels, next(fitting, "str"))
    if kind.categories is None:
        return _typed(labels, kind.dtype)
    dtype = pd.CategoricalDtype(pd.Index(_typed(kind.categories, kind.dtype)), kind.ordered)
    codes = places_in(kind.categories, labels, exact=False, unknown=-1)
    return pd.Series(pd.Categorical.from_codes(codes.tolist(), dtype=dtype))


def _typed(names: list[str], dtype_name: str) -> pd.Series:
    texts = pd.Series(names, dtype="str")
    try:
        dtype = pandas_dtype(dtype_name)
        if is_bool_dtype(dtype):
            return (texts.map(meaning) == "1").astype(dtype)
        return (pd.to_numeric(texts) if is_numeric_dtype(dtype) else texts).astype(dtype)
    except (TypeError, ValueError):  # such as intervals, which pandas does not read from text
        return texts
