"""A federation's folder: the server's app, and each node's shard."""

from pathlib import Path

import yaml

from fedpersonal.config.experiment import Experiment
from fedpersonal.datasets.adapted import for_an_adapter
from fedpersonal.datasets.loader import load_dataset
from fedpersonal.datasets.shards import write_shard
from fedpersonal.deployment.apps import check_empty, write_app
from fedpersonal.errors import BadInputError
from fedpersonal.experiments.own_data import write_codebook

SERVER, SHARD, APP = "server", "shard.safetensors", "app"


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
    check_empty(federation)
    if swept := [key for key in experiment.sweep if key.startswith("dataset.")]:
        raise BadInputError(f"sweep: shards hold one data set; give `{swept[0]}` one value")
    dataset = load_dataset(experiment.dataset, experiment.seeds[0])
    if experiment.model.adapter and dataset.schema.task.reads_tokens:
        dataset = for_an_adapter(dataset, experiment.trials[0].job)
    if nodes > len(dataset.users):
        raise BadInputError(f"--nodes {nodes}: the data has only {len(dataset.users)} users")
    for partition in range(nodes):
        folder = node_folder(federation, partition)
        folder.mkdir(mode=0o700, parents=True)
        write_shard(folder / SHARD, dataset, experiment.dataset, partition, nodes)
        write_codebook(folder, dataset.codebook)
    settings = yaml.safe_dump(experiment.resolved(), sort_keys=False, allow_unicode=True)
    write_app(federation / SERVER / APP, settings)
    return node_folders(federation)
