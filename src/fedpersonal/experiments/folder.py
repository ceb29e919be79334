"""The run folder, from the side that writes it."""

import fcntl
import os
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from importlib import metadata
from itertools import chain, count
from pathlib import Path
from typing import Any

import yaml

from fedpersonal import records
from fedpersonal.config.experiment import Experiment, Trial
from fedpersonal.config.files import read_experiment
from fedpersonal.config.keys import first_difference
from fedpersonal.errors import BadInputError, RunFailedError
from fedpersonal.privacy.budget import Budget, PrivacyRecord
from fedpersonal.records import Manifest, RoundRecord, Status, TrialRecord
from fedpersonal.storage import PARTIAL, replace_file, write_table, writing

PACKAGES = ("fedpersonal", "flwr", "ray", "torch", "numpy")


def new_folder() -> Path:
    stamp = datetime.now().strftime("%Y-%m-%d_%H-%M-%S")
    for attempt in count(1):
        path = Path("runs", stamp if attempt == 1 else f"{stamp}_{attempt}").absolute()
        with _creating(path), suppress(FileExistsError):
            path.mkdir(parents=True)
            break
    return path


def with_added_seeds(path: Path, experiment: Experiment) -> Experiment:
    """As the run in `path` must have it, if its seeds are all of that run's, and perhaps more."""
    with _creating(path):
        is_run = (path / records.MANIFEST).exists() and not _is_fit(path)
    if not is_run:
        return experiment
    records.read_manifest(path)  # which says so if a later release wrote it
    stored = read_experiment(path / records.CONFIG)
    added = [seed for seed in experiment.seeds if seed not in stored.seeds]
    if not set(stored.seeds) <= set(experiment.seeds) or not (added or stored.added_seeds):
        return experiment
    if added and stored.privacy.epsilon:
        raise BadInputError(
            f"seeds: the trials in {path} share all of its `privacy.epsilon`, so none is left "
            "for another seed; choose another folder"
        )
    seeds = {"seeds": stored.seeds + added, "added_seeds": stored.added_seeds + added}
    return Experiment.parse(experiment.model_dump(exclude_unset=True) | seeds)


class RunFolder:
    def __init__(self, path: Path, experiment: Experiment, has_other_files: bool = False) -> None:
        """Reads and checks what is there, and writes nothing."""
        self.path, self._experiment = path, experiment
        self.is_new = (
            not (path / records.MANIFEST).exists() if has_other_files else _is_unused(path)
        )
        if self.is_new:
            started = datetime.now().astimezone().isoformat(timespec="seconds")
            self.manifest = Manifest(
                started=started,
                dataset=experiment.dataset.name,
                seeds_redraw_users=experiment.dataset.seeds_redraw_users,
                planned_cells=len(experiment.trials),
                baselines=experiment.baselines,
                privacy=PrivacyRecord.of(experiment.privacy),
            )
            return
        if not (path / records.MANIFEST).exists():
            raise BadInputError(f"{path} holds files that are not a run; choose another folder")
        self.manifest = records.read_manifest(path)
        stored = read_experiment(path / records.CONFIG)
        there, here = _results_depend_on(stored), _results_depend_on(experiment)
        added = experiment.added_seeds[len(stored.added_seeds) :]
        if added and not (_is_fit(path) or stored.privacy.epsilon):
            there |= {"seeds": stored.seeds + added, "added_seeds": stored.added_seeds + added}
        if difference := first_difference(there, here):
            raise BadInputError(
                f"{path} holds a run with other settings: {difference.removeprefix('order.')}; "
                f"choose another folder, or resume it with the settings in its {records.CONFIG}"
            )

    @classmethod
    @contextmanager
    def open(cls, path: Path, experiment: Experiment) -> Iterator["RunFolder"]:
        cls(path, experiment)  # refuse before even a lock file lands in someone's folder
        with locked(path):
            yield cls(path, experiment)

    @property
    def finished(self) -> bool:
        manifest = self.manifest
        return manifest.status == "finished" and manifest.planned_cells >= len(
            self._experiment.trials
        )

    @property
    def budget(self) -> Budget | None:
        record = self.manifest.privacy
        return Budget(self._experiment.privacy, record, self.save_manifest) if record else None

    def check_data(self, data_hash: str) -> None:
        if self.manifest.data_hash not in (None, data_hash):
            name = getattr(self._experiment.dataset, "path", self.manifest.dataset)
            raise BadInputError(
                f"{self.path} was begun on another copy of {name}, with other contents"
                f"{self._experiment.or_other_encoder}; restore that copy, or choose another folder"
            )
        self.manifest.data_hash = data_hash

    @contextmanager
    def running(self, layout: dict[str, Any]) -> Iterator[None]:
        """Keeps the status true, however the block ends. Trials to retry become pending again."""
        self.manifest.layout, self.manifest.planned_cells = layout, len(self._experiment.trials)
        self.manifest.packages = {name: _version(name) for name in PACKAGES}
        self.manifest.cells = [trial for trial in self.manifest.cells if not trial.retry]
        self._user_rows: list[dict[str, Any]] = records.read_users(self.path, self.manifest)
        settings = yaml.safe_dump(self._experiment.resolved(), sort_keys=False, allow_unicode=True)
        replace_file(self.path / records.CONFIG, settings)
        self._set_status("running")
        (self.path / records.ERROR).unlink(missing_ok=True)
        try:
            yield
        except Exception as error:
            with suppress(OSError):  # a full disk must not hide the error that it caused
                _write_error(self.path, error)
                self._set_status("failed", str(error) or type(error).__name__)
            raise
        except BaseException:
            with suppress(OSError):
                self._set_status("interrupted")
            raise
        self._set_status("finished")

    def _set_status(self, status: Status, error: str | None = None) -> None:
        self.manifest.status, self.manifest.error = status, error
        self.save_manifest()

    def save_manifest(self) -> None:
        replace_file(self.path / records.MANIFEST, self.manifest.model_dump_json(indent=2) + "\n")

    def rewind_history(self, trial: Trial, lines: int) -> None:
        """Of this trial's lines, keep those that its checkpoint holds."""
        history = records.read_history(self.path, self.manifest)
        own = history[trial.method.label, trial.seed, records.sweep_text(trial.point)]
        with records.reading(self.path / records.HISTORY):
            own[:] = records.exactly(lines, own[:lines])
        replace_file(self.path / records.HISTORY, "".join(map(_line, chain(*history.values()))))

    def log_round(self, record: RoundRecord, *, durably: bool) -> None:
        path = self.path / records.HISTORY
        with writing(path), path.open("a", encoding="utf-8") as file:
            file.write(_line(record))
            if durably:
                file.flush()
                os.fsync(file.fileno())

    def finish_trial(self, trial: TrialRecord, rows: list[dict[str, Any]]) -> None:
        point = {key: records.sweep_text(value) for key, value in trial.sweep.items()}
        self._user_rows += [row | point for row in rows]
        columns = [*records.USER_COLUMNS, *self._experiment.sweep]
        table = [[row.get(column) for column in columns] for row in self._user_rows]
        write_table(self.path / records.USERS, columns, table)
        self.manifest.cells.append(trial)
        self.save_manifest()


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """The system drops the lock with its process, so a killed run never blocks the next."""
    with _creating(path):
        path.mkdir(parents=True, exist_ok=True)
        lock = (path / records.LOCK).open("a")
    with lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise BadInputError(f"another run is writing {path}; choose another folder") from None
        yield


def note_refusal(path: Path, error: BadInputError) -> None:
    """Say why a run never began, unless the folder is in other use."""
    with suppress(BadInputError):
        if _is_unused(path):
            with locked(path):
                _write_error(path, error)


def _write_error(path: Path, error: Exception) -> None:
    explained = isinstance(error, BadInputError | RunFailedError)
    text = f"{error}\n" if explained else "".join(traceback.format_exception(error))
    replace_file(path / records.ERROR, text)


def _is_fit(path: Path) -> bool:
    return (path / records.ARGUMENTS).exists() or (path / records.SELECTION).exists()


def _is_unused(path: Path) -> bool:
    """Empty, but for what a run that never began can leave."""
    with _creating(path):
        names = {child.name for child in path.iterdir()} if path.exists() else set()
    left_over = {records.LOCK, records.ERROR, records.CONFIG}
    left_over |= {name + PARTIAL for name in (records.CONFIG, records.MANIFEST, records.ERROR)}
    return not names or (records.LOCK in names and names <= left_over)


@contextmanager
def _creating(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise BadInputError(f"cannot use {path} as a run folder: {error.strerror}") from None


def _results_depend_on(experiment: Experiment) -> dict[str, Any]:
    settings = experiment.resolved()
    del settings["runtime"]
    settings["dataset"].pop("path", None)  # the data's hash tells whether it is the same
    methods = {method["label"]: method for method in settings["methods"]}
    # The order of methods and of swept keys decides the order of trials.
    order = {"methods": list(methods), "swept keys": list(settings["sweep"])}
    return {"order": order} | settings | {"methods": methods}


def _line(record: RoundRecord) -> str:
    return record.model_dump_json() + "\n"


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:  # `flwr run` can run the app without installing it
        return "not installed"
