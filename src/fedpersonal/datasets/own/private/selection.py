"""What `dataset.declared` lacks, from three rounds of noisy histograms. No row is read here."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd

from fedpersonal.config.own import Declaration, OwnSettings, Range
from fedpersonal.datasets.own import labels
from fedpersonal.datasets.own.column_types import MAX_RATING_RANGE, is_id_name
from fedpersonal.datasets.own.declared import check_token_unit, declarations, needs_times
from fedpersonal.datasets.own.private.counts import Counts, Histogram
from fedpersonal.datasets.own.source import Header
from fedpersonal.datasets.own.table import key
from fedpersonal.datasets.own.values import spellings
from fedpersonal.errors import BadInputError
from fedpersonal.privacy.budget import SCHEMA_ROUNDS as ROUNDS
from fedpersonal.privacy.settings import PrivacySettings

# Numbers are first placed between these, and then in so many equal bins, twice.
_POWERS = 4.0 ** np.arange(-10, 26)
MAGNITUDES, BINS = [*-_POWERS[::-1], 0.0, *_POWERS], 16
# A bin counts as filled with so many of the noise's standard deviations.
CLEAR = 3.5
TAIL = 0.05
# Of the budget. Between these, as much as lifts all users' weight so far over the noise.
MIN_SHARE, MAX_SHARE, SHARE_FOR_ROWS, WANTED_DEVIATIONS = 0.03, 0.3, 0.15, 80
# config.yaml lists them all.
MAX_SELECTED = 20_000

# So many rounds' budget and some histograms give their counts, and the size of their noise.
Ask = Callable[[int, list[Histogram]], tuple[Counts, float]]


def undeclared(header: Header, settings: OwnSettings) -> list[str]:
    declared = declarations(header, settings)
    names = [*header.inputs, header.label, *[str(header.time)] * needs_times(header, settings)]
    return [name for name in names if name not in declared]


def with_schema_share(
    privacy: PrivacySettings, header: Header, settings: OwnSettings, users: int
) -> PrivacySettings:
    """By the numbers of users and columns, which are no secret, unless the share is given."""
    if not (histograms := 2 * len(undeclared(header, settings))):
        share = 0.0
    elif privacy.schema_share:
        share = privacy.schema_share
    elif privacy.unit == "row":
        share = SHARE_FOR_ROWS
    elif header.kind == "tokens":
        share = MAX_SHARE
    else:
        needed = ROUNDS * histograms * (WANTED_DEVIATIONS * privacy.whole_noise / users) ** 2
        share = round(min(max(needed, MIN_SHARE), MAX_SHARE), 3)
    return privacy.model_copy(update={"schema_share": share})


def select(header: Header, settings: OwnSettings, ask: Ask) -> dict[str, Any]:
    """The keys of `dataset` that make its declaration whole."""
    if header.kind == "tokens":
        check_token_unit(settings)
    selection = _Selection(header, settings, ask)
    found = selection.of_table() if header.kind == "table" else selection.of_labels()
    declared = settings.declared | found
    plain = {n: own.model_dump() if isinstance(own, Range) else own for n, own in declared.items()}
    return {"declared": plain} | ({"task": selection.task} if selection.task else {})


class _Selection:
    def __init__(self, header: Header, settings: OwnSettings, ask: Ask) -> None:
        self._header, self._settings, self._ask = header, settings, ask
        self._names, self.task = undeclared(header, settings), settings.task
        self._types = dict.fromkeys(map(key, settings.categorical), "categories")
        self._types |= {key(name): kind for name, kind in settings.types.items()}

    def of_labels(self) -> dict[str, Declaration]:
        name, tokens = self._header.label, self._header.kind == "tokens"
        # One histogram can take the budget of all rounds, which lowers its threshold.
        counts = self._round(ROUNDS, [Histogram(column=name, of="values")])[name, "values"]
        most = min(self._settings.vocabulary, MAX_SELECTED) if tokens else MAX_SELECTED
        return {name: self._classes(sorted(counts.nlargest(most).index))}

    def of_table(self) -> dict[str, Declaration]:
        header, names = self._header, self._names
        first = self._round(
            1,
            [Histogram(column=name, of="kinds") for name in names if name != header.time]
            + [Histogram(column=name, of="numbers", edges=MAGNITUDES) for name in names],
        )
        clear = CLEAR * self._noise
        types = {name: self._type(name, first.get((name, "kinds")), clear) for name in names}
        found: dict[str, Any] = {n: kind for n, kind in types.items() if kind in ("ids", "text")}
        edges = {name: np.array(MAGNITUDES) for name in names if types[name] == "numbers"}
        named, counts = [name for name in names if types[name] == "categories"], first
        values: dict[str, pd.Series] = dict.fromkeys(named, pd.Series(dtype=float))
        for _ in range(ROUNDS - 1):
            edges = {n: self._narrowed(own, counts[n, "numbers"]) for n, own in edges.items()}
            asked = [Histogram(column=n, of="numbers", edges=list(e)) for n, e in edges.items()]
            counts = self._round(1, asked + [Histogram(column=n, of="values") for n in named])
            values = {n: own.add(counts[n, "values"], fill_value=0) for n, own in values.items()}
        for name, own in edges.items():
            gaps = name in header.inputs and first[name, "kinds"]["missing"] > clear
            if bounds := self._range(own, counts[name, "numbers"]):
                found[name] = Range(low=bounds[0], high=bounds[1], gaps=bool(gaps))
        for name, weights in values.items():
            exact = key(name) in map(key, self._settings.exact)
            kept = list(spellings(weights, exact))[: MAX_SELECTED // len(named)]
            if name == header.label:
                found[name] = self._table_classes(kept, first[name, "kinds"], exact)
            else:  # values that are each too rare to be named may still tell something
                found[name] = kept if len(kept) > 1 else "ids"
        for lacking in {header.label, header.time} & {*names} - found.keys():
            raise _too_few(f"the range of `{lacking}`", f"{lacking}={{low: 0, high: 9}}")
        return found

    def _round(self, rounds: int, asked: list[Histogram]) -> dict[tuple[str, str], pd.Series]:
        if not asked:
            return {}
        counts, self._noise = self._ask(rounds, asked)
        return {
            (each.column, each.of): pd.Series(own, each.bins or sorted(own), dtype=float)
            for each, own in zip(asked, counts, strict=True)
        }

    def _type(self, name: str, kinds: pd.Series | None, clear: float) -> str:
        if kinds is None:  # the times
            return "numbers"
        small, other = kinds["small whole number"], kinds["number"]
        numeric = small + other > kinds[["word", "phrase", "date"]].max()
        if name == self._header.label:
            quantity = numeric and other > min(max(clear, small / 10), small)
            is_quantity = self.task == "regression" if self.task else quantity
            return "numbers" if is_quantity else "categories"
        if given := self._types.get(key(name)):
            return given
        if is_id_name(name):
            return "ids"
        if numeric:
            return "numbers"
        usual = str(kinds[["word", "phrase", "date"]].idxmax())
        return {"word": "categories", "phrase": "text", "date": "dates"}[usual]

    def _filled(self, counts: pd.Series) -> np.ndarray:
        """Without what may be noise. The fullest bin is the best guess where all may be."""
        weights = counts.to_numpy()
        return np.where(weights >= min(CLEAR * self._noise, weights.max()), weights.clip(1e-9), 0)

    def _narrowed(self, edges: np.ndarray, counts: pd.Series) -> np.ndarray:
        """Equal bins over those that hold most numbers. Others count for the first and the last."""
        below = self._filled(counts).cumsum()
        first, last = below.searchsorted(below[-1] * np.array([TAIL / 2, 1 - TAIL / 2]))
        return np.linspace(edges[first], edges[last + 1], BINS + 1)

    def _range(self, edges: np.ndarray, counts: pd.Series) -> tuple[float, float] | None:
        if (
            counts.sum() < CLEAR * self._noise * math.sqrt(BINS)
            and counts.max() < CLEAR * self._noise
        ):
            return None
        below = np.append(0, (self._filled(counts) + 1e-12).cumsum())
        low, high = np.interp([TAIL, 1 - TAIL], below / below[-1], edges)
        digits = 2 - math.floor(math.log10(high - low))
        return round(float(low), digits), round(float(high), digits)

    def _classes(self, names: list[str]) -> list[str]:
        if len(names) < 2:
            label = self._header.label
            raise _too_few(f"two values of `{label}`", f"{label}=[first, second]")
        return names

    def _table_classes(self, names: list[str], kinds: pd.Series, exact: bool) -> list[str]:
        names = self._classes(sorted(names if exact else labels.whole(names)))
        numbers = pd.to_numeric(pd.Series(names), errors="coerce")
        rating = numbers.notna().all() and numbers.max() - numbers.min() <= MAX_RATING_RANGE
        if not self.task and rating and names[2:] and kinds.idxmax() == "small whole number":
            self.task = "ordinal"
        return labels.in_order(names, None) if self.task == "ordinal" else names


def _too_few(what: str, example: str) -> BadInputError:
    return BadInputError(
        f"there is too little data to select {what} at this epsilon; declare that, as in "
        f"--set 'dataset.declared.{example}'. For a few users with many rows each, "
        "consider privacy.unit=row"
    )
