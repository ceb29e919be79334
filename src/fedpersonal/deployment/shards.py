"""A federation's folder: the server's app, and each node's shard."""

from pathlib import Path

import yaml

from fedpersonal.config.experiment import Experiment
from fedpersonal.datasets.loader import load_dataset
from fedpersonal.datasets.shards import write_shard
from fedpersonal.errors import BadInputError
from fedpersonal.experiments.own_data import write_codebook
from fedpersonal.storage import replace_file

SERVER, SHARD, APP = "server", "shard.safetensors", "app"

_PROJECT = """\
[project]
name = "federation"
version = "1.0.0"
description = "Runs the fedpersonal that is installed on each machine"
license = "Apache-2.0"

[tool.flwr.app]
publisher = "fedpersonal"

[tool.flwr.app.components]
serverapp = "flower_app:server_app"
clientapp = "flower_app:client_app"

[tool.flwr.app.config]
experiment = "experiment.yaml"
set = ""
out = ""
"""
_MODULE = """\
from pathlib import Path

from fedpersonal.client_app import app as client_app
from fedpersonal.server_app import app_in

server_app = app_in(Path(__file__).parent)

__all__ = ["client_app", "server_app"]
"""


def node_folder(federation: Path, partition: int) -> Path:
    return federation / f"node-{partition}"


def node_folders(federation: Path) -> list[Path]:
    count = len(list(federation.glob(f"node-*/{SHARD}")))
    folders = [node_folder(federation, partition) for partition in range(count)]
    if not folders or not all(map(Path.is_dir, [*folders, federation / SERVER / APP])):
        raise BadInputError(f"{federation} is not a folder as `fedpersonal shard` wrote it")
    return folders


def write_shards(experiment: Experiment, nodes: int, federation: Path) -> list[Path]:
    """The users and their rows are those of the experiment's first seed."""
    if federation.exists() and (federation.is_file() or any(federation.iterdir())):
        raise BadInputError(f"{federation} is not empty; choose another folder")
    if swept := [key for key in experiment.sweep if key.startswith("dataset.")]:
        raise BadInputError(f"sweep: shards hold one data set; give `{swept[0]}` one value")
    dataset = load_dataset(experiment.dataset, experiment.seeds[0])
    if nodes > len(dataset.users):
        raise BadInputError(f"--nodes {nodes}: the data has only {len(dataset.users)} users")
    for partition in range(nodes):
        folder = node_folder(federation, partition)
        folder.mkdir(mode=0o700, parents=True)
        write_shard(folder / SHARD, dataset, experiment.dataset, partition, nodes)
        write_codebook(folder, dataset.codebook)
    app = federation / SERVER / APP
    settings = yaml.safe_dump(experiment.resolved(), sort_keys=False, allow_unicode=True)
    files = {"pyproject.toml": _PROJECT, "flower_app.py": _MODULE, "experiment.yaml": settings}
    for name, text in files.items():
        replace_file(app / name, text)
    return node_folders(federation)
