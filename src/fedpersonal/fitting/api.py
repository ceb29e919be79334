"""`fit`, `predict`, `adapt` and `encode`, for Python and the command line alike."""

import json
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, overload

import numpy as np
import pandas as pd
import torch
from flwr.serverapp import Grid

from fedpersonal import records
from fedpersonal.config.experiment import Experiment
from fedpersonal.config.files import read_experiment
from fedpersonal.config.models import EncoderSettings
from fedpersonal.config.own import IN_MEMORY, OwnSettings
from fedpersonal.core.devices import using_threads
from fedpersonal.datasets.own import limits, load, reading_anew
from fedpersonal.datasets.own.summary import summary
from fedpersonal.errors import BadInputError
from fedpersonal.experiments.folder import RunFolder, locked
from fedpersonal.experiments.launch import launch
from fedpersonal.experiments.swap import finish_swap, whole_run
from fedpersonal.experiments.terminal import show_results
from fedpersonal.fitting import texts
from fedpersonal.fitting.additions import add_rows, make_models
from fedpersonal.fitting.fitted import Fitted
from fedpersonal.fitting.predictions import as_frame, predictions
from fedpersonal.fitting.private import check_privately, keep_total, plan_privately
from fedpersonal.fitting.recipes import plan, privacy_of
from fedpersonal.fitting.repair import reopen_if_damaged
from fedpersonal.fitting.selection import is_fitted, run_and_select
from fedpersonal.fitting.stored_rows import store_rows_of_fit
from fedpersonal.fitting.update import Arguments, discard_staged, is_fit, obstacle, update_fit
from fedpersonal.metrics import metrics_for
from fedpersonal.report import write_report
from fedpersonal.report.results import read_results

AnyPath = str | os.PathLike[str]
Data = AnyPath | pd.DataFrame
# Dotted keys with their values, or `KEY=VALUE` as on the command line.
Changes = Mapping[str, Any] | Sequence[str]


def fit(
    data: Data,
    *,
    user: str | None = None,
    label: str | None = None,
    drop: str | Sequence[str] = (),
    time: str | None = None,
    group: str | None = None,
    metric: str | None = None,
    encoder: AnyPath | None = None,
    out: AnyPath | None = None,
    update: bool = False,
    settings: Changes = (),
) -> Path:
    """Give each user of `data` a model. Returns the folder that holds them and the report.

    `encoder` is a pretrained model for photos or text: a Hugging Face name, a folder or `auto`.
    With `update`, the fit in `out` is made again, with its own columns and settings unless given.
    """
    names = [drop] if isinstance(drop, str) else list(drop)
    columns = {"user": user, "label": label, "time": time, "group": group, "drop": names}
    columns, settings = columns | encoder_keys(encoder), with_metric(metric, settings)
    folder = train(data, columns, None if out is None else _path(out), settings, update=update)
    show_results(read_results(folder))
    return folder


def encoder_keys(encoder: AnyPath | None) -> dict[str, str]:
    """A folder goes by its absolute path, so that `--update` finds it from anywhere."""
    if encoder is None:
        return {}
    return {"encoder": EncoderSettings.parse(os.fspath(encoder), "--encoder").name}


def with_metric(metric: str | None, settings: Changes) -> list[str]:
    chosen = overrides_of({"evaluation.metrics": [metric]} if metric else ())
    return [*chosen, *overrides_of(settings)]


def train(
    data: Data,
    columns: dict[str, Any],
    out: Path | None,
    settings: Changes,
    report: bool = True,
    update: bool = False,
) -> Path:
    if out:
        finish_swap(out)
    if out and is_of_sites(out):
        raise BadInputError(
            f"{out} is of a run among sites; to train it again, give `fedpersonal host` and every "
            "site's `fedpersonal join` again, with --update"
        )
    if update and out and texts.is_of_texts(out):
        raise BadInputError(f"--update: {texts.NO_MORE_ROWS}")
    arguments = _arguments(columns, settings, out, update)
    if not update and texts.wants_language_model(arguments.columns, arguments.settings):
        return texts.fit_texts(_data(data), arguments.columns, out, arguments.settings)
    as_before = bool(out and not update and _is_of_first_release(out))
    with _reading_anew(data) as path:
        if privacy_of(arguments.settings).epsilon:
            experiment = plan_privately(path, arguments, out, update)
        else:
            experiment = plan({"path": path, **arguments.columns}, arguments.settings, as_before)
        fit_into = partial(_fit_into, experiment, arguments, report, out)
        if out is None or not (why_not := obstacle(out, experiment)):
            if out and update:
                discard_staged(out)
            return fit_into(out)
        if not (update and is_fit(out)):
            raise BadInputError(why_not + ". To train it again, add --update" * is_fit(out))
        update_fit(out, experiment, fit_into)
        return out


def _arguments(
    columns: dict[str, Any], settings: Changes, out: Path | None, update: bool
) -> Arguments:
    given = Arguments(columns=columns, settings=overrides_of(settings))
    if not update:
        return given
    if out is None:
        raise BadInputError("--update needs the folder of the fit to update, as --out")
    with whole_run(out) as path:
        return Arguments.read(path).changed_by(given)


def _fit_into(
    experiment: Experiment, arguments: Arguments, report: bool, home: Path | None, out: Path | None
) -> Path:
    """An update is made in `out`, and then moves to the fit's `home`."""

    def work(experiment: Experiment, folder: RunFolder, grid: Grid) -> None:
        assert isinstance(experiment.dataset, OwnSettings)
        arguments.write(folder.path)
        store_rows_of_fit(folder.path, load(experiment.dataset, experiment.seeds[0]))
        keep_total(home or folder.path, folder, experiment.privacy, ended=False)
        run_and_select(experiment, folder, grid, report=False)
        keep_total(home or folder.path, folder, experiment.privacy, ended=True)
        if report:
            write_report(read_results(folder.path))
        if (folder.path / records.ADDED_ROWS).exists():  # the fit was damaged, and is rebuilt
            make_models(fitted := Fitted(folder.path), fitted.users)

    if out:
        reopen_if_damaged(out, experiment)
    return launch(experiment, out, work=work, is_done=is_fitted)


def check(
    data: Data,
    columns: dict[str, Any],
    settings: Changes,
    out: Path | None = None,
    update: bool = False,
) -> list[str]:
    """What `fit` would understand of the data."""
    arguments = _arguments(columns, settings, out, update)
    if texts.wants_language_model(arguments.columns, arguments.settings):
        _, tokens = texts.plan_texts(_data(data), arguments.columns, arguments.settings)
        return texts.summary_of_texts(tokens)
    with _reading_anew(data) as path:
        if privacy_of(arguments.settings).epsilon:
            return check_privately(path, arguments)
        experiment = plan({"path": path, **arguments.columns}, arguments.settings)
        assert isinstance(experiment.dataset, OwnSettings)
        dataset = load(experiment.dataset, experiment.seeds[0])
        metrics_for(dataset.schema.task, experiment.evaluation.metrics)
        return summary(dataset, limits.MAX_COLUMNS)


@contextmanager
def _reading_anew(data: Data) -> Iterator[str]:
    """Gives the data's `path`."""
    frame = data if isinstance(data, pd.DataFrame) else None
    path = str(_data(data)) if frame is None else IN_MEMORY
    with reading_anew(frame):
        yield path


def is_of_sites(folder: Path) -> bool:
    return (folder / records.MANIFEST).is_file() and (
        records.read_manifest(folder).layout.get("engine") == records.SITES_ENGINE
    )


def _is_of_first_release(folder: Path) -> bool:
    if not ((folder / records.MANIFEST).is_file() and (folder / records.CONFIG).is_file()):
        return False
    return "ngrams" not in read_experiment(folder / records.CONFIG).dataset.model_fields_set


@overload
def predict(
    folder: AnyPath, data: pd.DataFrame, *, learn: bool = False, settings: Changes = ()
) -> pd.DataFrame: ...


@overload
def predict(
    folder: AnyPath, data: AnyPath, *, learn: bool = False, settings: Changes = ()
) -> dict[str, list[Any]]: ...


def predict(
    folder: AnyPath, data: Data, *, learn: bool = False, settings: Changes = ()
) -> pd.DataFrame | dict[str, list[Any]]:
    """Columns such as `prediction` and `probability`, with a row for each row of `data`.

    Of a DataFrame they are one too, with its index and with labels of their own type. With
    `learn`, a model of tokens learns from each after predicting it. No stored model changes.
    """
    if texts.is_of_texts(_path(folder)):
        if learn:
            raise BadInputError("--learn: only counts learn from each token, and this fit has none")
        return texts.predict_texts(_path(folder), _data(data), overrides_of(settings))
    with _reading(folder) as fitted:
        columns = predictions(fitted, *fitted.read(_data(data), overrides_of(settings)), learn)
    return as_frame(columns, fitted.book, data.index) if isinstance(data, pd.DataFrame) else columns


def adapt(
    folder: AnyPath, data: Data, *, append: bool = False, settings: Changes = ()
) -> dict[str, str]:
    """Add a model to `folder` for each new user of `data`. Returns the method of each.

    With `append`, a known user's model is made again, from its earlier rows and those of `data`.
    """
    finish_swap(path := _path(folder))
    records.read_manifest(path)  # refuse before a lock file lands in someone's folder
    if texts.is_of_texts(path):
        raise BadInputError(texts.NO_MORE_ROWS)
    with locked(path), using_threads(1):
        fitted = Fitted(path)
        return add_rows(fitted, *fitted.read(_data(data), overrides_of(settings)), append)


def encode(folder: AnyPath, data: Data, *, settings: Changes = ()) -> torch.Tensor:
    """The rows of `data` as inputs for the networks that `load_model` gives."""
    with _reading(folder) as fitted:
        source, _ = fitted.read(_data(data), overrides_of(settings))
    return torch.from_numpy(source.encoder(fitted.book)(np.arange(len(source))))


@contextmanager
def _reading(folder: AnyPath) -> Iterator[Fitted]:
    with whole_run(_path(folder)) as path:
        yield Fitted(path)


def _data(given: Data) -> Path | pd.DataFrame:
    return (
        given if isinstance(given, pd.DataFrame) else _path(given, "a pandas DataFrame or a path")
    )


def _path(given: AnyPath, wanted: str = "a path") -> Path:
    if not isinstance(given, str | os.PathLike):
        raise BadInputError(f"expected {wanted}, not a {type(given).__name__}")
    return Path(given).expanduser().absolute()


def _plain(value: Any) -> Any:
    """A grid of settings is often made with NumPy."""
    return value.tolist() if isinstance(value, np.generic | np.ndarray) else str(value)


def overrides_of(settings: Changes) -> list[str]:
    if isinstance(settings, Mapping):
        return [
            f"{key}={json.dumps(value, ensure_ascii=False, default=_plain)}"
            for key, value in settings.items()
        ]
    return [settings] if isinstance(settings, str) else list(settings)
