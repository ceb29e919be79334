"""What the tests of whole runs share."""

import shutil
import sys
from contextlib import chdir, contextmanager
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from helpers import assert_same, history, manifest, saved_tensors, user_rows
from methods.advpl.federating import quick
from typer.testing import CliRunner

from fedpersonal import cli, storage
from fedpersonal.experiments.folder import RunFolder
from fedpersonal.metrics import score

FEDPROX = Path(__file__).parents[2] / "strategies/fedprox.py"
MINE = "{name: 'mine:FedProx', mu: 0.1, local_rate: 0.03}"
# A bare label keeps the settings that TINY gave it.
WITH_MINE = f"methods=[fedavg-ft, fedmaml, fedper-meta, afml, local, {MINE}]"


@contextmanager
def beside_fedprox(folder):
    """In `folder`, with the example as mine.py. This process forgets the module afterwards."""
    shutil.copy(FEDPROX, folder / "mine.py")
    try:
        with chdir(folder), patch.object(sys, "path", list(sys.path)):
            yield folder
    finally:
        sys.modules.pop("mine", None)


def methods(*names, **settings):
    return f"methods={[{'name': name, **quick(name), **settings} for name in names]}"


def accuracy(model, schema, rows):
    with torch.no_grad():
        return score(["accuracy"], schema, rows.targets, model(rows.inputs))["accuracy"]


def assert_same_run(folder, unbroken, order=list, parts=("models", "checkpoints")):
    """`order` is applied to the rows of users.csv and to the lines of the history."""
    assert manifest(folder)["status"] == "finished"
    for read in (user_rows, history):
        assert order(map(str, read(folder))) == order(map(str, read(unbroken)))
    for part in parts:
        assert_same(saved_tensors(folder, part), saved_tensors(unbroken, part))
    for path in [*unbroken.glob("sharing/*/users.csv"), *unbroken.glob("validation/*")]:
        assert (folder / path.relative_to(unbroken)).read_text() == path.read_text()
    assert list(folder.rglob(f"*{storage.PARTIAL}")) == []


def outside(name):
    return f"experiments.outside:{name}"


def on_data(name, network=None):
    """The settings for a data set of outside.py, by default with a built-in network."""
    model = f"{{name: '{outside(network)}'}}" if network else "{}"
    return [f"dataset={{name: '{outside(name)}'}}", f"model={model}", "methods=[fedavg-ft]"]


@contextmanager
def stopped_in_round(number):
    """As by Ctrl-C, in the first trial that gets so far."""
    log = RunFolder.log_round

    def logging(folder, record, **options):
        if record.round == number:
            raise KeyboardInterrupt
        log(folder, record, **options)

    with patch.object(RunFolder, "log_round", logging), pytest.raises(KeyboardInterrupt):
        yield


def command(*arguments):
    """In this process."""
    return CliRunner().invoke(cli.app, list(map(str, arguments)))
