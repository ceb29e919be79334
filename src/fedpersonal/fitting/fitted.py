"""A finished fit, and new data read in the way that it read its own."""

import math
import sys
from collections.abc import Collection, Sequence
from functools import cached_property
from pathlib import Path

import pandas as pd
from torch import nn

from fedpersonal import records
from fedpersonal.config.files import overridden, read_experiment
from fedpersonal.config.own import IN_MEMORY, OwnSettings
from fedpersonal.datasets.own import read_source
from fedpersonal.datasets.own.codebook import Codebook
from fedpersonal.datasets.own.history import History
from fedpersonal.datasets.own.source import Source
from fedpersonal.datasets.own.table_source import TableSource
from fedpersonal.datasets.own.values import likeness
from fedpersonal.errors import BadInputError
from fedpersonal.experiments.saved_models import network_of
from fedpersonal.fitting.blending import blend_file
from fedpersonal.fitting.checksums import REMEDY, damage, damaged_files
from fedpersonal.fitting.recipes import SHARED
from fedpersonal.storage import load_tensors, model_file, open_tensors, read_table
from fedpersonal.terminal_text import harmless

# How a file is written may differ from file to file. All else is as it was fitted.
OF_THE_FILE = "decimal", "dates", "encoding", "sheet", "missing", "user", "label"


class Fitted:
    def __init__(self, folder: Path) -> None:
        self.folder, self.manifest = folder, records.read_manifest(folder)
        self.models = folder / records.MODELS / records.SELECTED
        if any((folder / name).exists() for name in (records.SITES, records.INVITATIONS)):
            raise BadInputError(f"{folder} is an organizer's; the models are in the sites' folders")
        if all(trial.method != records.SELECTED for trial in self.manifest.cells):
            raise BadInputError(
                f"{folder} is not a finished fit; run `fedpersonal fit` with it as --out"
            )
        self.require(folder / records.CODEBOOK, folder / records.SELECTION)
        self.experiment = read_experiment(folder / records.CONFIG)
        with records.reading(path := folder / records.CODEBOOK):
            self.book = Codebook.read(path)

    @property
    def settings(self) -> OwnSettings:
        assert isinstance(self.experiment.dataset, OwnSettings)
        return self.experiment.dataset

    @property
    def damaged(self) -> list[Path]:
        return damaged_files(self.folder)

    def require(self, *files: Path) -> None:
        for file in damaged_files(self.folder, files):
            if file in files:
                raise damage(file)

    def read(
        self, data: Path | pd.DataFrame, overrides: Sequence[str]
    ) -> tuple[Source, OwnSettings]:
        allowed = [f"dataset.{key}" for key in OF_THE_FILE]
        for override in overrides:
            if override.partition("=")[0].strip() not in allowed:
                raise BadInputError(f"--set {override}: here only {', '.join(allowed)} can be set")
        frame = data if isinstance(data, pd.DataFrame) else None
        keys = self.experiment.dataset.model_dump() | dict.fromkeys(
            ["decimal", "encoding", "sheet"]
        )
        keys["path"] = str(data) if frame is None else IN_MEMORY
        if keys.pop("partitioner"):
            keys["user"] = "user"
        settings = OwnSettings.parse(overridden({"dataset": keys}, overrides)["dataset"], "dataset")
        source = read_source(settings, self.book, frame)
        source.history = self.history
        for note in source.notes:
            print(harmless(f"Note: {note}"), file=sys.stderr)
        return source, settings

    @property
    def history(self) -> History | None:
        """The users' labels with their times, if the fit has lags."""
        return History.read(self.folder / records.LABEL_HISTORY, REMEDY) if self.book.lags else None

    def add_to_history(self, source: Source, users: Collection[str], replace: bool = False) -> None:
        """Stores these users' labelled rows, beside or in place of those that are stored."""
        if (stored := self.history) and isinstance(source, TableSource):
            if replace:
                stored = stored.of_users(sorted({*stored.users} - {*users}))
            rows = source.own_history(self.book).of_users(users)
            stored.joined(rows.take(~rows.is_in(stored))).write(self.folder / records.LABEL_HISTORY)

    @cached_property
    def users(self) -> dict[str, int]:
        """Those who were in the fit, with their numbers of train rows."""
        with records.reading(path := self.folder / records.SELECTION):
            rows = read_table(path)
            return {row["user"]: int(row["train"]) for row in rows}

    @cached_property
    def _by_likeness(self) -> dict[str, str]:
        return {likeness(user): user for user in self.users}

    def look_alike(self, stranger: str) -> str | None:
        """A user of the fit whose id may be meant, as 302 may by 302.0."""
        return self._by_likeness.get(likeness(stranger))

    @property
    def has_shared_model(self) -> bool:
        trials = self.manifest.trials.values()
        return not next(trial for trial in trials if trial.method == SHARED).error

    @cached_property
    def shared_width(self) -> float:
        """Half of a shared network's interval. It is NaN in a fit of 207e003, which has none."""
        file = blend_file(self.folder, self.experiment.seeds[0])
        self.require(file)
        return float(load_tensors(file, REMEDY)[0]["shared width"]) if file.exists() else math.nan

    def model_of(self, user: str | None) -> Path:
        return self.models / model_file(user)

    def shares(self, user: str) -> dict[str, float]:
        """Of each method in the user's blend."""
        return dict(open_tensors(self.model_of(user), REMEDY)[1]["shares"])

    def knows(self, user: str) -> bool:
        return user in self.users or self.model_of(user).exists()

    def network(self, user: str | None) -> nn.Module:
        """Without a user, the shared one."""
        adapted = user is not None and user not in self.users
        remedy = "run `fedpersonal adapt --append` on that user's rows again" if adapted else REMEDY
        return network_of(self.model_of(user), remedy)
