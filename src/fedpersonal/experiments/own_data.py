"""What a run folder says of someone's own data: how it was read, coded and split."""

import json
from pathlib import Path
from typing import Any

from fedpersonal import records
from fedpersonal.config.experiment import Experiment
from fedpersonal.config.own import OwnSettings
from fedpersonal.storage import FORMAT_VERSION, replace_file, write_table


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
    text = "\n".join(summary.summary(first))
    replace_file(folder / records.UNDERSTOOD, text + "\n")
    print(text, flush=True)


def write_codebook(folder: Path, codebook: dict[str, Any]) -> None:
    replace_file(folder / records.CODEBOOK, json.dumps({"format": FORMAT_VERSION, **codebook}))
