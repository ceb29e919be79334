"""A run's finished trials, read from its folder alone."""

from collections import defaultdict
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from statistics import fmean
from typing import Any

from fedpersonal import records
from fedpersonal.config.keys import last_part, method_label
from fedpersonal.records import Manifest, RoundRecord, TrialRecord, sweep_text
from fedpersonal.schema import MetricInfo

# Every user's value, by population and personalization epochs.
Scores = dict[tuple[str, int | None], dict[str, float]]


@dataclass(frozen=True)
class TrialResult:
    record: TrialRecord
    history: list[RoundRecord]
    by_metric: dict[str, Scores]
    predecessor: "TrialResult | None"

    @property
    def scores(self) -> Scores:
        return self.by_metric.get(self.record.metric, {})

    @property
    def final_epochs(self) -> int | None:
        return max(self.record.judged_epochs, default=None)

    def final_scores(self, population: str, metric: str | None = None) -> dict[str, float]:
        return self.by_metric.get(metric or self.record.metric, {}).get(
            (population, self.final_epochs), {}
        )

    @property
    def rounds(self) -> list[RoundRecord]:
        return [line for line in self.history if not line.personal]

    @property
    def validation(self) -> float | None:
        """Of the models that were tested."""
        lines = [
            line for line in self.history if line.personal or line.round == self.record.chosen_round
        ]
        return lines[-1].validation if lines else None


@dataclass(frozen=True)
class Row:
    """One method at one point of the sweep, with a trial for each seed."""

    method: str
    point: dict[str, Any]
    trials: list[TrialResult]
    seeds_redraw_users: bool

    @property
    def name(self) -> str:
        return row_name(self.method, self.point)

    @property
    def swept(self) -> dict[str, Any]:
        """By each key's last part, under which all methods' budgets or rates are one."""
        return {last_part(key): value for key, value in self.point.items()}

    @property
    def variant(self) -> str:
        """The name without the swept keys that all methods share."""
        return row_name(self.method, {k: v for k, v in self.point.items() if method_label(k)})

    @property
    def setting(self) -> str:
        """The swept keys that all methods share."""
        return _point_text({k: v for k, v in self.point.items() if not method_label(k)})


@dataclass(frozen=True)
class Results:
    folder: Path
    manifest: Manifest
    rows: list[Row]

    @property
    def metrics(self) -> list[MetricInfo]:
        return self.manifest.cells[0].metrics

    @property
    def metric(self) -> MetricInfo:
        """The one that chose rounds and settings."""
        return self.metrics[0]

    def best_of(self, labels: list[str]) -> list[str]:
        """The one with the best mean score on validation data or, without any, the first."""
        losses = defaultdict(list)
        for row in (row for row in self.rows if row.method in labels):
            for trial in (trial for trial in row.trials if trial.validation is not None):
                losses[row.method].append(self.metric.as_loss(trial.validation or 0))
        return sorted(losses, key=lambda label: fmean(losses[label]))[:1] or labels[:1]

    @property
    def seeds(self) -> int:
        return max(len(row.trials) for row in self.rows)

    def heading(self, row: Row) -> str:
        """Tables travel without the page, so each shows where a seed diverged or is yet to run."""
        lacking = len(row.trials) < self.seeds
        return row.name + f", {len(row.trials)} of {self.seeds} seeds" * lacking

    @property
    def by_setting(self) -> dict[str, list[Row]]:
        settings = dict.fromkeys(row.setting for row in self.rows)
        return {each: [row for row in self.rows if row.setting == each] for each in settings}

    @property
    def populations(self) -> list[str]:
        scored = (key for row in self.rows for trial in row.trials for key in trial.scores)
        return list(dict.fromkeys(population for population, _ in scored))


def read_results(folder: Path) -> Results:
    manifest = records.read_manifest(folder)
    history = records.read_history(folder, manifest)
    users = iter(records.read_users(folder, manifest))
    found: dict[int, TrialResult] = {}
    for trial in manifest.cells:
        scores: dict[str, Scores] = defaultdict(dict)
        for user in islice(users, trial.user_rows):
            key = user["population"], int(user["epochs"]) if user["epochs"] else None
            scores[user["metric"]].setdefault(key, {})[user["user"]] = float(user["value"])
        predecessor = None if trial.after is None else found[trial.after]
        found[trial.number] = TrialResult(trial, history[trial.key], dict(scores), predecessor)
    rows: dict[tuple[str, str], Row] = {}
    for result in (found[number] for number, trial in manifest.trials.items() if not trial.error):
        method, point = result.record.method, result.record.sweep
        empty = Row(method, point, [], manifest.seeds_redraw_users)
        rows.setdefault((method, sweep_text(point)), empty).trials.append(result)
    return Results(folder, manifest, list(rows.values()))


def row_name(method: str, point: dict[str, Any]) -> str:
    return f"{method} ({_point_text(point)})" if point else method


def _point_text(point: dict[str, Any]) -> str:
    return ", ".join(f"{last_part(key)} {sweep_text(v)}" for key, v in point.items())
