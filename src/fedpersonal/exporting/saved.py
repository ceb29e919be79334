"""Finding the model to export in the folder of a fit, a site, a run or a node."""

import json
import math
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from torch import nn

from fedpersonal import records
from fedpersonal.config.experiment import Trial
from fedpersonal.config.files import read_experiment
from fedpersonal.config.own import IN_MEMORY, OwnSettings
from fedpersonal.datasets.own import load, reading_anew
from fedpersonal.datasets.own.codebook import Codebook, Scaling
from fedpersonal.datasets.own.dataset import OwnDataset
from fedpersonal.datasets.own.history import History
from fedpersonal.errors import BadInputError, RunFailedError
from fedpersonal.experiments.runner import open_trial
from fedpersonal.experiments.saved_models import REMEDY, ModelFolder, network_of, restored
from fedpersonal.fitting.adaptation import grid_of
from fedpersonal.fitting.additions import stored_dataset
from fedpersonal.fitting.fitted import Fitted
from fedpersonal.fitting.recipes import SHARED
from fedpersonal.fitting.stored_rows import StoredRows
from fedpersonal.methods.advpl.borrowing import Borrowing
from fedpersonal.models.blend import BlendedModel
from fedpersonal.schema import Schema
from fedpersonal.settings import nearest
from fedpersonal.storage import open_tensors


@dataclass(frozen=True)
class Saved:
    """`shares` are its methods', by label. Only someone's own data has a `book` and `settings`.

    `width` is half the interval of a fit's shared network.
    """

    user: str | None
    model: nn.Module
    schema: Schema
    shares: dict[str, float]
    book: Codebook | None = None
    settings: OwnSettings | None = None
    history: History | None = None
    width: float = math.nan
    note: str = ""

    @property
    def kind(self) -> str:
        """What a row is."""
        schema = self.schema
        if self.book:
            return self.book.kind
        if schema.base and schema.task.reads_tokens:
            return "text"
        return "images" if schema.encoder and not schema.columns else "array"

    @property
    def target(self) -> Scaling | None:
        return self.book.target if self.book else None


def is_fit(folder: Path) -> bool:
    return any(
        (folder / name).exists()
        for name in (records.ARGUMENTS, records.SELECTION, records.SITES, records.INVITATIONS)
    )


def saved_model(path: Path, user: str | None, method: str | None) -> Saved:
    if path.is_file() and path.suffix == ".safetensors":
        return _of_trial(path, user, method)
    if not path.is_dir():
        raise BadInputError(f"{path} is no folder; name that of a fit, a site, a run or a node")
    return _of_fit(Fitted(path), user, method) if is_fit(path) else _of_run(path, user, method)


def _of_file(file: Path, user: str | None, model: nn.Module) -> Saved:
    notes = open_tensors(file, REMEDY)[1]
    shares = notes.get("shares") or {notes["method"]["label"]: 1.0}
    return Saved(user, model, Schema(**notes["schema"]), shares)


def _of_run(folder: Path, user: str | None, method: str | None) -> Saved:
    models, is_run = ModelFolder(folder, method), (folder / records.MANIFEST).exists()
    if is_run:
        _check_method(
            folder, method, [trial.method for trial in records.read_manifest(folder).cells]
        )
    if is_run and user is not None and not models.find(user):
        raise BadInputError(
            f"{folder} has no model for the user {user!r}; a run keeps those of its users only "
            "with `save_personal_models`"
        )
    file = models.file_of(user)
    return _with_codebook(_of_file(file, user, network_of(file, REMEDY)), folder)


def _of_trial(file: Path, user: str | None, method: str | None) -> Saved:
    """For a run with several seeds or sweep points. Its codebook is that of the first."""
    if user is not None or method is not None:
        raise BadInputError(f"{file} is one model, so leave out --user and --method")
    model = network_of(file, REMEDY)
    saved = _of_file(file, open_tensors(file, REMEDY)[1].get("user"), model)
    for folder in (own for own in file.parents[2:4] if (own / records.MANIFEST).exists()):
        trials = list(records.read_manifest(folder).trials.values())
        for trial in (trial for trial in trials if file.is_relative_to(folder / trial.models)):
            if (trial.seed, trial.sweep) == (trials[0].seed, trials[0].sweep):
                return _with_codebook(saved, folder)
    return saved


def _with_codebook(saved: Saved, folder: Path) -> Saved:
    """If the folder has all that it takes to code raw rows. A node's lacks a history for lags."""
    if not (path := folder / records.CODEBOOK).exists():
        return saved
    with records.reading(path):
        if "kind" not in json.loads(path.read_bytes()):  # that of a built-in data set
            return saved
        book = Codebook.read(path)
    if not (folder / records.CONFIG).exists():
        return saved if book.lags else replace(saved, book=book, settings=OwnSettings(path="."))
    settings = read_experiment(folder / records.CONFIG).dataset
    assert isinstance(settings, OwnSettings)
    history = History.read(folder / records.LABEL_HISTORY, REMEDY) if book.lags else None
    return replace(saved, book=book, settings=settings, history=history)


def _check_method(folder: Path, method: str | None, labels: list[str]) -> None:
    if method is not None and method not in labels:
        raise BadInputError(f"{folder} has no method `{method}`; {nearest(method, labels)}")


def _of_fit(fitted: Fitted, user: str | None, method: str | None) -> Saved:
    folder, settings = fitted.folder, fitted.settings
    if user is None and method not in (None, SHARED):
        raise BadInputError(f"`{method}` makes a model for each user; name one with --user")
    if user is None and not fitted.has_shared_model:
        raise BadInputError(f"{folder} has no shared model, because `{SHARED}` failed")
    if user is not None and not fitted.knows(user):
        alike = fitted.look_alike(user)
        hint = f"did you mean {alike!r}?" if alike else f"its {records.SELECTION} lists them"
        raise BadInputError(f"{folder} has no user {user!r}; {hint}")
    saved = _of_file(fitted.model_of(user), user, fitted.network(user))
    saved = replace(saved, book=fitted.book, settings=settings, history=fitted.history)
    if user is None:
        return replace(saved, width=fitted.shared_width) if fitted.book.target else saved
    if method in (None, records.SELECTED) or [method] == list(saved.shares):
        return saved
    trials = {trial.method.label: trial for trial in fitted_trials(fitted)}
    _check_method(folder, method, list(trials))
    trial, saved = trials[str(method)], replace(saved, shares={str(method): 1.0})
    if isinstance(saved.model, BlendedModel) and str(trial.number) in saved.model.parts:
        return replace(saved, model=saved.model.parts[str(trial.number)])
    return _made_again(fitted, trial, user, saved)


def fitted_trials(fitted: Fitted) -> list[Trial]:
    experiment, recorded = fitted.experiment, fitted.manifest.trials
    first = (trial for trial in experiment.trials if trial.seed == experiment.seeds[0])
    return [trial for trial in first if not recorded[trial.number].error]


def _made_again(fitted: Fitted, trial: Trial, user: str, saved: Saved) -> Saved:
    """A fit keeps only the models that are in a user's blend. Nothing is written to its folder."""
    label, stored = trial.method.label, StoredRows(fitted.folder)
    if isinstance(trial.method, Borrowing):
        raise BadInputError(f"{fitted.folder} has kept no model of {user!r} by `{label}`")
    has_more = user in stored.counts(of_fit=False)
    dataset, rows = None if has_more else _data_of(fitted), "the data of the fit"
    if dataset is None or user not in dataset.splits:
        if not (user in stored.counts(of_fit=True) if user in fitted.users else has_more):
            raise BadInputError(
                f"{fitted.folder} has kept no model of {user!r} by `{label}`, and no rows to make "
                "one from; run `fedpersonal fit DATA --update` with it as --out"
            )
        dataset, rows = stored_dataset(fitted, [user]), "all its stored rows, test rows included"
    grid = grid_of(fitted, dataset)
    evaluation = open_trial(fitted.experiment, trial, fitted.folder, fitted.manifest.id, grid)
    if not (made := dict(evaluation.make_models([user]))):
        raise RunFailedError(f"no model for {user!r}: {evaluation.findings.unsaved.get(user)}")
    tensors = evaluation.common_tensors() | made[user]
    model = restored(dataset.schema, evaluation.arguments or {}, tensors)
    note = f"The fit had not kept this model, so it was made again from {rows}."
    return replace(saved, model=model, note=note)


def _data_of(fitted: Fitted) -> OwnDataset | None:
    """If it is still there, unchanged, and is coded as it was."""
    settings = fitted.settings
    with suppress(BadInputError), reading_anew():
        dataset = None if settings.path == IN_MEMORY else load(settings, fitted.experiment.seeds[0])
        if dataset and dataset.data_hash == fitted.manifest.data_hash:
            return None if dataset.book.difference_from(fitted.book) else dataset
    return None
