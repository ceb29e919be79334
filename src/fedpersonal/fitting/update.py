"""`fit --update`: a new fit is made beside the old one, and takes its place once it is whole."""

import json
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self

import yaml
from pydantic import BaseModel

from fedpersonal import records
from fedpersonal.config.experiment import Experiment
from fedpersonal.config.own import OwnSettings
from fedpersonal.core.devices import using_threads
from fedpersonal.datasets.own import load
from fedpersonal.errors import BadInputError
from fedpersonal.experiments.folder import RunFolder, locked
from fedpersonal.experiments.swap import STAGING, files_of_run, link_files, swap
from fedpersonal.fitting.additions import carry_over
from fedpersonal.fitting.fitted import Fitted
from fedpersonal.fitting.stored_rows import StoredRows
from fedpersonal.storage import (
    FORMAT_VERSION,
    check_format,
    model_file,
    open_tensors,
    read_table,
    replace_file,
)
from fedpersonal.terminal_text import harmless, some

EARLIER = "earlier"
# With less than this share of the old fit's rows, the data may be the new rows alone.
MIN_SHARE = 0.9


class Arguments(BaseModel):
    """arguments.json: what `fit` was given. config.yaml also has what it sized by the data."""

    format: int = FORMAT_VERSION
    columns: dict[str, Any] = {}
    settings: list[str] = []

    @classmethod
    def read(cls, folder: Path) -> Self:
        if (path := folder / records.ARGUMENTS).exists():
            with records.reading(path):
                keys = dict(json.loads(path.read_bytes()))
                check_format(keys, path)
                return cls.model_validate(keys)
        if not is_finished_fit(folder):
            return cls()
        print("The folder does not record its command, so the methods are chosen anew")
        with records.reading(path := folder / records.CONFIG):
            keys = yaml.safe_load(path.read_bytes())
            given = OwnSettings.parse(keys["dataset"]).model_dump(
                exclude_defaults=True, exclude={"path"}
            )
            kept = ["seeds"] + ["model"] * (keys["model"]["name"] != "auto")
            return cls(columns=given, settings=[f"{k}={json.dumps(keys[k])}" for k in kept])

    def write(self, folder: Path) -> None:
        replace_file(
            folder / records.ARGUMENTS, self.model_dump_json(indent=1, fallback=str) + "\n"
        )

    def changed_by(self, other: "Arguments") -> "Arguments":
        columns = {key: value for key, value in other.columns.items() if value}
        anew = [*map(_key, other.settings), *(f"dataset.{key}" for key in [*columns, "path"])]
        kept = [each for each in self.settings if _key(each) not in anew]
        return Arguments(columns=self.columns | columns, settings=[*kept, *other.settings])


def _key(setting: str) -> str:
    return setting.partition("=")[0].strip()


def is_fit(folder: Path) -> bool:
    """Finished or not."""
    return (folder / records.ARGUMENTS).exists() or is_finished_fit(folder)


def is_finished_fit(folder: Path) -> bool:
    return (folder / records.MANIFEST).exists() and any(
        trial.method == records.SELECTED for trial in records.read_manifest(folder).cells
    )


def obstacle(folder: Path, experiment: Experiment) -> str | None:
    """Why the run in the folder, if there is one, is not this experiment's."""
    assert isinstance(experiment.dataset, OwnSettings)
    if not (folder / records.MANIFEST).exists():
        return None
    data_hash = load(experiment.dataset, experiment.seeds[0]).data_hash
    try:
        # The data comes first, since some settings follow from it.
        if records.read_manifest(folder).data_hash not in (None, data_hash):
            return (
                f"{folder} was begun on another copy of {experiment.dataset.path}, with other "
                f"contents{experiment.or_other_encoder}; restore that copy, "
                "or choose another folder"
            )
        RunFolder(folder, experiment)
    except BadInputError as error:
        return str(error)
    return None


def discard_staged(folder: Path) -> None:
    """What a killed update left, where there turns out to be nothing to update."""
    if (folder / STAGING).exists():
        with locked(folder):
            shutil.rmtree(folder / STAGING)


def update_fit(folder: Path, experiment: Experiment, fit_into: Callable[[Path], object]) -> None:
    with locked(folder):
        staged = folder / STAGING / folder.resolve().name  # a report is headed by its folder's name
        if obstacle(staged, experiment) or not (staged / records.MANIFEST).exists():
            shutil.rmtree(folder / STAGING, ignore_errors=True)
        if is_fit(folder):
            print(f"Updating {folder}, whose models can be used until the new ones are whole")
        fit_into(staged)
        if is_finished_fit(folder) and (reason := _carry_over(folder, staged)):
            earlier = keep_earlier(folder)
            print(harmless(f"{reason} The old fit is kept, with all its models, in {earlier}"))
        swap(folder, staged)


def keep_earlier(folder: Path) -> Path:
    """Returns where the folder's run now is too."""
    manifest = records.read_manifest(folder)
    earlier = folder / EARLIER / f"{manifest.started[:10]}-{manifest.id[:8]}"
    link_files(files_of_run(folder), folder, earlier)
    return earlier


def _carry_over(old: Path, new: Path) -> str | None:
    """Returns why the old fit is still needed, if it is."""
    if (old / records.ADDED_ROWS).exists():
        try:
            with using_threads(1):
                carry_over(Fitted(old), Fitted(new))
        except BadInputError as error:
            print(harmless(f"The new fit could not take over the users of `adapt`: {error}"))
    return _reason_to_keep(old, new)


def _reason_to_keep(old: Path, new: Path) -> str | None:
    """Where the data has shrunk, or `adapt` gave a user more rows than the new fit has."""
    now = StoredRows(new).counts(of_fit=False) | StoredRows(new).counts(of_fit=True)
    try:
        added = dict.fromkeys(_adapted_users(old), 1) | StoredRows(old).counts(of_fit=False)
        before = StoredRows(old).counts(of_fit=True)
    except BadInputError:
        return "A file of the old fit is damaged, so it is unknown what rows it had."
    if (has := sum(now.values())) < MIN_SHARE * (had := sum(before.values())):
        return (
            f"The new fit has {has:,} rows, and the old one had {had:,}. An update learns from "
            "DATA alone, so if DATA holds only new rows, run it again with the old ones too."
        )
    if left := [u for u, rows in added.items() if now.get(u, 0) < before.get(u, 0) + rows]:
        return (
            f"The data lacks rows that `adapt` added for {some(sorted(left))}. Give them to the "
            "new fit with `adapt --append`. The shared model answers users that it lacks."
        )
    return None


def _adapted_users(folder: Path) -> list[str]:
    """By their models, since 207e003 stored no rows."""
    with records.reading(path := folder / records.SELECTION):
        fitted = {model_file(row["user"]) for row in read_table(path)}
    files = (folder / name for name in files_of_run(folder))
    models = (f for f in files if f.parent.name == records.SELECTED and f.name not in fitted)
    return [user for file in models if (user := open_tensors(file, "")[1].get("user"))]
