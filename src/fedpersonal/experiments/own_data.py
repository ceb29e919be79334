"""What a run folder says of someone's own data: how it was read, coded and split."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fedpersonal import records
from fedpersonal.config.experiment import Experiment
from fedpersonal.config.own import OwnSettings
from fedpersonal.errors import BadInputError
from fedpersonal.experiments.folder import RunFolder
from fedpersonal.storage import FORMAT_VERSION, read_table, replace_file, write_table

if TYPE_CHECKING:
    from fedpersonal.datasets.own.dataset import OwnDataset


def check_own_data(experiment: Experiment, folder: RunFolder) -> None:
    """That a run goes on only with its own data, read as it was when the run began."""
    from fedpersonal.datasets.own import load
    from fedpersonal.datasets.own.codebook import Codebook

    settings, seed = experiment.trials[0].settings.dataset, experiment.seeds[0]
    assert isinstance(settings, OwnSettings)
    population = load(settings, seed)
    folder.check_data(population.data_hash)
    try:
        earlier = Codebook.read(folder.path / records.CODEBOOK)
    except (OSError, ValueError, TypeError):  # not written yet, or to be written again
        return
    if earlier.format == population.book.format:
        return
    with records.reading(path := folder.path / records.SPLITS):
        splits = [row["split"] for row in read_table(path) if row["seed"] == str(seed)]
    difference = population.book.difference_from(earlier)
    if difference or splits != [row[-1] for row in population.split_rows(seed)]:
        raise BadInputError(
            f"{folder.path} was begun by an earlier fedpersonal, which read "
            f"{difference or 'the split'} differently; choose another folder"
        )


def describe_own_data(experiment: Experiment, folder: Path) -> None:
    """The splits are every seed's and the rest the first's, all at the sweep's first point."""
    # Here, so that a run on a built-in set does not pay for the readers.
    from fedpersonal.datasets.own import dataset, load, summary

    settings, seeds = experiment.trials[0].settings.dataset, experiment.seeds
    assert isinstance(settings, OwnSettings)
    rows = (row for seed in seeds for row in load(settings, seed).split_rows(seed))
    write_table(folder / records.SPLITS, dataset.SPLIT_COLUMNS, rows)
    first = load(settings, seeds[0])
    write_codebook(folder, first.codebook)
    write_history(folder, first)
    text = "\n".join(summary.summary(first))
    replace_file(folder / records.UNDERSTOOD, text + "\n")
    print(text, flush=True)


def write_history(folder: Path, dataset: "OwnDataset") -> None:
    """One that is there and whole stays, since `adapt` may have added to it."""
    from fedpersonal.datasets.own.history import History
    from fedpersonal.datasets.own.table_source import TableSource

    if dataset.book.lags and isinstance(dataset.source, TableSource):
        try:
            History.read(folder / records.LABEL_HISTORY, "")
        except BadInputError:
            dataset.source.own_history(dataset.book).write(folder / records.LABEL_HISTORY)


def write_codebook(folder: Path, codebook: dict[str, Any]) -> None:
    replace_file(folder / records.CODEBOOK, json.dumps({"format": FORMAT_VERSION, **codebook}))
