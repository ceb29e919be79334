"""What a fit's folder says beyond a run's, and the plain words for it."""

from dataclasses import dataclass
from functools import cached_property
from statistics import fmean

import yaml
from pydantic import BaseModel

from fedpersonal import records
from fedpersonal.report import diagnostics as names
from fedpersonal.report import measures
from fedpersonal.report.diagnostics import Diagnostics, read_diagnostics
from fedpersonal.report.results import Results, Row
from fedpersonal.report.sites import SiteRecord, SiteRecords
from fedpersonal.schema import EncoderInfo
from fedpersonal.storage import read_table

FLOORS = {"shared": "one model shared by all users", "local": "each user learning alone"}
# Classes are uneven if the commonest has this many times the rows of the rarest.
UNEVEN = 2
MAX_NAME = 40


def is_fit(results: Results) -> bool:
    selected = any(row.method == records.SELECTED for row in results.rows)
    return (selected and (results.folder / records.SELECTION).exists()) or is_hosted(results)


def is_hosted(results: Results) -> bool:
    """Whether it is an organizer's, which has no user's model or score."""
    return (results.folder / records.SITES).exists()


class Scale(BaseModel):
    center: float
    scale: float


class Inputs(BaseModel):
    name: str
    ngrams: int = 0


class Labels(BaseModel):
    """The part of codebook.json that a report needs. A server cannot import the data's side."""

    kind: str
    labels: list[str] = []
    target: Scale | None = None
    target_unit: str | None = None
    input_shape: tuple[int, ...] = ()
    columns: list[Inputs] = []
    encoder: EncoderInfo | None = None
    base: EncoderInfo | None = None


@dataclass(frozen=True)
class Floor:
    """For each user whom both scored, the kept model's score and the floor's."""

    label: str
    scores: dict[str, tuple[float, float]]

    @property
    def name(self) -> str:
        return FLOORS.get(self.label, self.label)

    @property
    def gaps(self) -> list[float]:
        return [kept - floor for kept, floor in self.scores.values()]

    @property
    def means(self) -> tuple[float, float]:
        kept, floor = zip(*self.scores.values(), strict=True)
        return fmean(kept), fmean(floor)


class FitResults:
    def __init__(self, results: Results) -> None:
        self.results, self.metric, self._folder = results, results.metric, results.folder

    @cached_property
    def kept(self) -> Row:
        return next(row for row in self.results.rows if row.method == records.SELECTED)

    @cached_property
    def sites(self) -> dict[str, SiteRecord]:
        """Empty except at an organizer."""
        return SiteRecords.read(self._folder).sites if is_hosted(self.results) else {}

    @cached_property
    def diagnostics(self) -> Diagnostics | None:
        return read_diagnostics(self._folder)

    @cached_property
    def book(self) -> Labels:
        with records.reading(path := self._folder / records.CODEBOOK):
            return Labels.model_validate_json(path.read_bytes())

    @cached_property
    def users(self) -> list[dict[str, str]]:
        with records.reading(path := self._folder / records.SELECTION):
            return list(read_table(path))

    @cached_property
    def label(self) -> str | None:
        """The name of the column that is predicted."""
        with records.reading(path := self._folder / records.CONFIG):
            name = yaml.safe_load(path.read_bytes())["dataset"]["label"]
        return None if name is None else shortened(name)

    @property
    def rows_noun(self) -> str:
        return "rows" if self.book.kind == "table" else self.book.kind

    def floors(self, population: str = "seen") -> list[Floor]:
        """The one on which the kept models gain least comes first."""
        ours = _by_name(self.kept, population)
        found = [
            Floor(row.method, scores)
            for row in self.results.rows
            if row.method in self.results.manifest.baselines
            for theirs in [_by_name(row, population)]
            if (scores := {user: (ours[user], theirs[user]) for user in ours if user in theirs})
        ]
        return sorted(found, key=lambda floor: -self.metric.as_loss(fmean(floor.gaps)))

    @property
    def is_uneven(self) -> bool:
        assert self.diagnostics
        if self.book.target or self.book.kind == "tokens":
            return False
        rows = [count for label, count in self.diagnostics.class_rows.items() if label >= 0]
        return len(rows) > 1 and max(rows) >= UNEVEN * min(rows)

    def class_name(self, number: int) -> str:
        if number < 0:
            return "(one that is new to the fit)"
        name = self.book.labels[number]
        return shortened(name) if name.strip() else repr(name)

    def in_unit(self, amount: float) -> str:
        unit = self.book.target_unit or ""
        number = as_number(amount)
        return f"{number} percentage points" if unit == "%" else f"{number} {unit}".strip()

    def predictors(self) -> dict[str, str]:
        """Who answered the test rows, by its name in diagnostics.json."""
        assert self.diagnostics
        scores = self.diagnostics.scores
        answer = "token" if self.book.kind == "tokens" else "answer"
        usual = "mean" if self.book.target else f"commonest {answer}"
        of_sites = self.results.manifest.layout.get("engine") == records.SITES_ENGINE
        everyone = "the site's users" if of_sites else "all users"
        ahead = ", one step ahead"
        kept = ahead * (names.FROZEN in scores) + ", frozen" * (names.LEARNING in scores)
        words = {
            names.KEPT: f"the kept models{kept}",
            names.FROZEN: "the kept models, with the history frozen",
            names.LEARNING: "the kept models, learning from each token",
            names.LAST: f"the user's last {answer}{ahead * (names.LAST_FROZEN in scores)}",
            names.LAST_FROZEN: "the user's last answer, with the history frozen",
            names.OWN_USUAL: f"the user's own {usual}",
            names.USUAL: f"the {usual} of {everyone}",
        }
        return {name: text for name, text in words.items() if name in scores}


def _by_name(row: Row, population: str) -> dict[str, float]:
    return {user: score for (_, user), score in measures.by_user(row, population).items()}


def as_number(value: float) -> str:
    """Three digits, and no exponent for amounts such as prices."""
    return f"{value:,.0f}" if 99.5 <= abs(value) < 1e12 else f"{value:#.3g}"


def shortened(name: str) -> str:
    return name if len(name) <= MAX_NAME else name[: MAX_NAME - 1] + "…"


def capitalized(text: str) -> str:
    return text[:1].upper() + text[1:]
