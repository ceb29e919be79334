"""`fit`, `predict`, `adapt` and `encode`, for Python and the command line alike."""

import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fedpersonal.core.devices import using_threads
from fedpersonal.errors import BadInputError
from fedpersonal.experiments.launch import launch
from fedpersonal.experiments.terminal import show_results
from fedpersonal.fitting.adaptation import adapt_users
from fedpersonal.fitting.fitted import Fitted
from fedpersonal.fitting.predictions import predictions
from fedpersonal.fitting.recipes import plan
from fedpersonal.fitting.selection import is_fitted, run_and_select
from fedpersonal.report.results import read_results

AnyPath = str | os.PathLike[str]
# Dotted keys with their values, or `KEY=VALUE` as on the command line.
Changes = Mapping[str, Any] | Sequence[str]


def fit(
    data: AnyPath,
    *,
    user: str | None = None,
    label: str | None = None,
    drop: str | Sequence[str] = (),
    time: str | None = None,
    out: AnyPath | None = None,
    settings: Changes = (),
) -> Path:
    """Give each user of `data` a model. Returns the folder that holds them and the report."""
    columns = {"user": user, "label": label, "time": time}
    dataset = {"path": str(_path(data)), "drop": [drop] if isinstance(drop, str) else list(drop)}
    experiment = plan(dataset | columns, _overrides(settings))
    place = None if out is None else _path(out)
    folder = launch(experiment, place, work=run_and_select, is_done=is_fitted)
    show_results(read_results(folder))
    return folder


def predict(folder: AnyPath, data: AnyPath, *, settings: Changes = ()) -> dict[str, list[Any]]:
    """Columns such as `prediction` and `probability`, with a row for each row of `data`."""
    fitted = Fitted(_path(folder))
    with using_threads(1):
        return predictions(fitted, fitted.read(_path(data), _overrides(settings))[0])


def adapt(folder: AnyPath, data: AnyPath, *, settings: Changes = ()) -> dict[str, str]:
    """Add a model to `folder` for each new user of `data`. Returns the method of each."""
    fitted = Fitted(_path(folder))
    with using_threads(1):
        return adapt_users(fitted, *fitted.read(_path(data), _overrides(settings)))


def encode(folder: AnyPath, data: AnyPath, *, settings: Changes = ()) -> torch.Tensor:
    """The rows of `data` as inputs for the networks that `load_model` gives."""
    fitted = Fitted(_path(folder))
    source, _ = fitted.read(_path(data), _overrides(settings))
    return torch.from_numpy(source.encoder(fitted.book)(np.arange(len(source))))


def _path(given: AnyPath) -> Path:
    if not isinstance(given, str | os.PathLike):
        raise BadInputError(f"expected a path, not a {type(given).__name__}; save it to a file")
    return Path(given).expanduser().absolute()


def _overrides(settings: Changes) -> list[str]:
    if isinstance(settings, Mapping):
        return [
            f"{key}={json.dumps(value, ensure_ascii=False, default=str)}"
            for key, value in settings.items()
        ]
    return [settings] if isinstance(settings, str) else list(settings)
