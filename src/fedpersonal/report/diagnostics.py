"""diagnostics.json: how a fit's kept models did on the test rows.

Apart from `format`, every number is a sum over users, so files that share a codebook can be added.
"""

import json
from collections import Counter
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

from pydantic import BaseModel

from fedpersonal import records
from fedpersonal.storage import FORMAT_VERSION, check_format

# Who answers: the kept models in three ways, and rules that need no model.
KEPT, FROZEN, LEARNING = "kept", "history-frozen", "learning"
OWN_USUAL, USUAL, LAST, LAST_FROZEN = "users-usual", "usual", "last", "last-frozen"
# The width of a bin of log odds, and of a bin of a quantity in standard scale.
ODDS_STEP, QUANTITY_STEP = 0.02, 0.1


class Mean(NamedTuple):
    total: float
    size: int

    @property
    def value(self) -> float:
        return self.total / self.size


class Bin(NamedTuple):
    """Rows with about the same prediction: the sums of the predictions and the outcomes."""

    rows: int
    predicted: float
    observed: float


class Scores(BaseModel):
    """By metric, over rows and over users. `hits` counts the right answers for each class.

    `bins` hold the quantity in standard scale, the probability of the second of two classes, or
    that of the likeliest of many.
    """

    by_row: dict[str, Mean]
    by_user: dict[str, Mean]
    hits: dict[int, int] = {}
    bins: dict[int, Bin] = {}


class Importance(BaseModel):
    """The `loss` of some rows, and its `rise` in each when a column gets another row's value.

    Of the `users` with several rows, the column varies among the rows of `users_varying`.
    """

    rows: int = 0
    loss: float = 0
    rise: float = 0
    rise_squared: float = 0
    users: int = 0
    users_varying: int = 0


class Diagnostics(BaseModel):
    """`pairs` counts rows by their true class or bin, and then by the predicted one.

    `variation` has the sums of a quantity and of its square, in standard scale.
    """

    format: int = FORMAT_VERSION
    users: int = 0
    rows: int = 0
    scores: dict[str, Scores] = {}
    pairs: dict[int, dict[int, int]] = {}
    variation: tuple[float, float] | None = None
    importance: dict[str, Importance] = {}

    def __add__(self, other: "Diagnostics") -> "Diagnostics":
        ours, theirs = (each.model_dump(exclude={"format"}) for each in (self, other))
        return Diagnostics.model_validate(_added(ours, theirs))

    def fits(self, classes: int) -> bool:
        """Whether another machine's sums have all that a report reads, and no unknown class."""
        needed = {"accuracy"} if classes else {"mae", "mse"}
        means = (m for own in self.scores.values() for m in (own.by_row | own.by_user).values())
        named = (number for true, own in self.pairs.items() for number in (true, *own))
        return (
            {KEPT, OWN_USUAL, USUAL} <= self.scores.keys()
            and all(needed <= own.by_row.keys() for own in self.scores.values())
            and all(mean.size > 0 for mean in means)
            and (all(number < classes for number in named) if classes else bool(self.variation))
        )

    @property
    def class_rows(self) -> Counter[int]:
        return Counter({true: sum(own.values()) for true, own in self.pairs.items()})

    def balanced_accuracy(self, name: str) -> float:
        hits = self.scores[name].hits
        return fmean(hits.get(label, 0) / rows for label, rows in self.class_rows.items())

    def auc(self, name: str) -> float | None:
        """Of two classes. Rows in one bin count as tied."""
        area = positives = negatives = 0.0
        for _, (rows, _, observed) in sorted(self.scores[name].bins.items()):
            area += observed * (negatives + (rows - observed) / 2)
            positives, negatives = positives + observed, negatives + rows - observed
        return area / (positives * negatives) if positives and negatives else None

    def r_squared(self, name: str, scale: float) -> float | None:
        assert self.variation
        mean, square = (total / self.rows for total in self.variation)
        if (variance := square - mean**2) < 1e-12:
            return None
        return 1 - self.scores[name].by_row["mse"].value / (variance * scale**2)

    def calibration(self, groups: int) -> list[Bin]:
        """The kept models' bins, joined into at most so many groups of about the same size."""
        bins = [own for _, own in sorted(self.scores[KEPT].bins.items())]
        joined: dict[int, list[Bin]] = {}
        before, rows = 0, sum(own.rows for own in bins)
        for own in bins:
            joined.setdefault(int((before + own.rows / 2) * groups / rows), []).append(own)
            before += own.rows
        return [Bin(*map(sum, zip(*own, strict=True))) for own in joined.values()]


def _added(one: Any, other: Any) -> Any:
    if one is None or other is None:
        return other if one is None else one
    if isinstance(one, dict):
        return {key: _added(one.get(key), other.get(key)) for key in one | other}
    return tuple(map(_added, one, other)) if isinstance(one, tuple) else one + other


def read_diagnostics(folder: Path) -> Diagnostics | None:
    """None where there were no test rows, and for a fit of 207e003."""
    if not (path := folder / records.DIAGNOSTICS).exists():
        return None
    with records.reading(path):
        keys = dict(json.loads(path.read_bytes()))
        check_format(keys, path)
        found = Diagnostics.model_validate(keys)
    return found if found.rows else None
