"""A finished fit, and new data read in the way that it read its own."""

import json
from collections.abc import Sequence
from pathlib import Path

from fedpersonal import records
from fedpersonal.config.files import overridden, read_experiment
from fedpersonal.config.own import OwnSettings
from fedpersonal.datasets.own import read_source
from fedpersonal.datasets.own.codebook import Codebook
from fedpersonal.datasets.own.source import Source
from fedpersonal.errors import BadInputError
from fedpersonal.fitting.recipes import SHARED
from fedpersonal.storage import check_format, model_file, read_table

# How a file is written may differ from file to file. All else is as it was fitted.
OF_THE_FILE = "dataset.decimal", "dataset.missing", "dataset.user", "dataset.label"


class Fitted:
    def __init__(self, folder: Path) -> None:
        self.folder, self.manifest = folder, records.read_manifest(folder)
        self.models = folder / records.MODELS / records.SELECTED
        if all(trial.method != records.SELECTED for trial in self.manifest.cells):
            raise BadInputError(
                f"{folder} is not a finished fit; run `fedpersonal fit` with it as --out"
            )
        self.experiment = read_experiment(folder / records.CONFIG)
        with records.reading(path := folder / records.CODEBOOK):
            keys = dict(json.loads(path.read_bytes()))
            check_format(keys, path)
            self.book = Codebook.model_validate(keys)

    def read(self, data: Path, overrides: Sequence[str]) -> tuple[Source, OwnSettings]:
        for override in overrides:
            if override.partition("=")[0].strip() not in OF_THE_FILE:
                raise BadInputError(
                    f"--set {override}: here only {', '.join(OF_THE_FILE)} can be set"
                )
        keys = self.experiment.dataset.model_dump() | {"path": str(data), "decimal": None}
        if keys.pop("partitioner"):
            keys["user"] = "user"
        settings = OwnSettings.parse(overridden({"dataset": keys}, overrides)["dataset"], "dataset")
        return read_source(settings, self.book), settings

    @property
    def has_shared_model(self) -> bool:
        trials = self.manifest.trials.values()
        return not next(trial for trial in trials if trial.method == SHARED).error

    def model_of(self, user: str | None) -> Path:
        return self.models / model_file(user)

    def fitted_users(self) -> dict[str, int]:
        """With their numbers of train rows."""
        with records.reading(path := self.folder / records.SELECTION):
            return {row["user"]: int(row["train"]) for row in read_table(path)}
