"""The records that a run folder holds, and reading them back."""

import csv
import json
import re
import uuid
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, Field, ValidationError, field_validator

from fedpersonal.errors import BadInputError
from fedpersonal.privacy.budget import PrivacyRecord
from fedpersonal.schema import EncoderInfo, MetricInfo
from fedpersonal.storage import FORMAT_VERSION, check_format, read_table

CONFIG, MANIFEST, HISTORY, USERS = "config.yaml", "run.json", "history.jsonl", "users.csv"
SELECTED, CODEBOOK = "selected", "codebook.json"
SELECTION, SPLITS, UNDERSTOOD = "selection.csv", "splits.csv", "data.txt"
REPEATS, DIAGNOSTICS = "repeats.json", "diagnostics.json"
# Of a machine in a federation, and of an organizer.
CONNECTION, INVITATIONS = "connection", "invitations"
LABEL_HISTORY, SITES = "labels.safetensors", "sites.json"
TABLES, FIGURES = "tables", "figures"
MODELS, CHECKPOINTS, VALIDATION = "models", "checkpoints", "validation"
REPORT, ERROR, LOCK = "report.html", "error.txt", ".lock"
CHECKSUMS, ARGUMENTS, SHARING, ROWS = "checksums.json", "arguments.json", "sharing", "stored-rows"
ROWS_OF_FIT, ADDED_ROWS = f"{ROWS}/fit.parquet", f"{ROWS}/added.parquet"
# All that a run or a fit writes: single files, and folders of others.
FILES = (
    *(CONFIG, MANIFEST, HISTORY, USERS, CODEBOOK, SELECTION, SPLITS, UNDERSTOOD, REPEATS),
    *(DIAGNOSTICS, LABEL_HISTORY, REPORT, ERROR, CHECKSUMS, ARGUMENTS, ROWS_OF_FIT, ADDED_ROWS),
    SITES,
)
FOLDERS = TABLES, FIGURES, MODELS, CHECKPOINTS, VALIDATION, SHARING, ROWS
FIGURE_FILE = re.compile(
    r"((users|sorted|sweep|gains)-(un)?seen|curves|helped|calibration)(-\d+)?\.pdf"
)

# The layout's engine, at the organizer and at each site.
SITES_ENGINE = "sites"
# In place of its stacking, for a trial whose predecessor failed.
NOT_RUN = "it did not run"

USER_COLUMNS = ["method", "seed", "user", "population", "epochs", "examples", "metric", "value"]

_FIRST_METRICS = {
    "accuracy": MetricInfo("accuracy", "Accuracy", higher_is_better=True, percent=True),
    "mse": MetricInfo("mse", "Mean squared error", higher_is_better=False),
}

Status = Literal["running", "finished", "failed", "interrupted"]


class OfTrial(BaseModel):
    method: str
    seed: int
    sweep: dict[str, Any]

    @property
    def key(self) -> tuple[str, int, str]:
        return self.method, self.seed, sweep_text(self.sweep)


class RoundRecord(OfTrial):
    """A line of history.jsonl."""

    round: int
    personal: bool = False
    train_loss: float | None = None
    validation: float | None = None
    validation_by_epochs: dict[int, float] = {}
    users: int = 0
    applied: bool = True
    stacked: int = 0
    bytes_down: int = 0
    bytes_up: int = 0
    message_bytes_down: int = 0
    message_bytes_up: int = 0
    flops: int = 0
    seconds: float
    failed: dict[str, str] = {}
    skipped: dict[str, str] = {}


class Sharing(BaseModel):
    """Samples that moved, the selector's mean AUC, and how many users have a note."""

    samples: int
    auc: float | None
    noted: int


class TrialRecord(OfTrial):
    """A finished trial. Its rows in users.csv follow those of the trial before it.

    `after` is the number of the trial whose shared model it started from. `metric` is the first of
    `metrics`. With `retry`, the `error` may pass, and the next command runs the trial again.
    """

    number: int
    metric: str
    metrics: list[MetricInfo]
    encoder: EncoderInfo | None = None
    after: int | None = None
    chosen_round: int
    judged_epochs: list[int]
    stacking: str
    layout: dict[str, Any]
    packages: dict[str, str]
    models: str
    history_lines: int
    user_rows: int
    unscored: dict[str, str]
    unsaved: dict[str, str] = {}
    sharing: Sharing | None = None
    error: str | None = None
    retry: bool = False


class Repeats(BaseModel):
    """repeats.json, where a fit's test rows are copies of rows that it learned from.

    `score_without` them is the kept models', as a mean over users. It is on the other test rows,
    unless they were so few that all was `fitted_again` without duplicates.
    """

    format: int = FORMAT_VERSION
    test_rows: int
    repeated: int
    score_without: float | None
    fitted_again: bool = False


class Manifest(BaseModel):
    """run.json."""

    format: int = FORMAT_VERSION
    id: str = Field(default_factory=lambda: uuid.uuid4().hex)
    status: Status = "running"
    error: str | None = None
    started: str
    packages: dict[str, str] = {}
    layout: dict[str, Any] = {}
    dataset: str
    data_hash: str | None = None
    seeds_redraw_users: bool = False
    planned_cells: int
    privacy: PrivacyRecord | None = None
    baselines: list[str] = []
    # The methods of which the best on validation data became the baseline.
    floors: list[str] = []
    cells: list[TrialRecord] = []

    @field_validator("cells", mode="before")
    @classmethod
    def _complete(cls, cells: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """The first release had its trials in order, and one of two metrics."""
        return [
            {"number": at, "metrics": [_FIRST_METRICS.get(cell["metric"])]} | cell
            for at, cell in enumerate(cells)
        ]

    @property
    def trials(self) -> dict[int, TrialRecord]:
        """By number and in its order, whereas `cells` are in the order in which they ended."""
        return dict(sorted((record.number, record) for record in self.cells))


def sweep_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value)


def read_manifest(folder: Path) -> Manifest:
    path = folder / MANIFEST
    if not path.is_file():
        hint = f"; see {folder / ERROR}" if (folder / ERROR).is_file() else ""
        if (folder / CONNECTION).is_dir():
            hint += "; if a run is under way, `fedpersonal status` shows how far it is"
        raise BadInputError(f"{folder} is not a run folder: it has no {MANIFEST}{hint}")
    with reading(path):
        keys = dict(json.loads(path.read_bytes()))
        check_format(keys, path)
        return Manifest.model_validate(keys)


def read_history(folder: Path, manifest: Manifest) -> dict[tuple[str, int, str], list[RoundRecord]]:
    """By trial, up to any line that a crash cut short. Only unfinished trials may lack lines."""
    path, history = folder / HISTORY, defaultdict(list)
    with reading(path):
        with suppress(FileNotFoundError, ValidationError), path.open("rb") as file:
            for line in map(RoundRecord.model_validate_json, file):
                history[line.key].append(line)
        for trial in manifest.cells:
            exactly(trial.history_lines, history[trial.key])
    return history


def read_users(folder: Path, manifest: Manifest) -> list[dict[str, str]]:
    path, rows = folder / USERS, sum(trial.user_rows for trial in manifest.cells)
    with reading(path):
        found = exactly(rows, list(islice(read_table(path), rows)))
        for row in found:
            _ = int(row["epochs"] or 0), float(row["value"]), row["population"], row["metric"]
        return found


def exactly(count: int, found: list[Any]) -> list[Any]:
    if len(found) != count:
        raise ValueError(f"it has {len(found)} of its {count} records")
    return found


@contextmanager
def reading(path: Path) -> Iterator[None]:
    try:
        yield
    except BadInputError:
        raise
    except (OSError, ValueError, TypeError, KeyError, csv.Error) as error:
        cause = error.errors()[0]["msg"] if isinstance(error, ValidationError) else error
        raise BadInputError(
            f"{path} is missing or was changed ({cause}); restore it, or run in a new folder"
        ) from None
