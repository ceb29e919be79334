"""A run that we start ourselves: check everything, start an engine, run the trials."""

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, nullcontext
from dataclasses import asdict, replace
from itertools import groupby
from pathlib import Path
from pkgutil import resolve_name
from shutil import rmtree

import torch
from flwr.app import UserConfig
from flwr.serverapp import Grid

from fedpersonal.clients.node_factory import SCRATCH, forget_data
from fedpersonal.config.experiment import Experiment
from fedpersonal.config.own import OwnSettings
from fedpersonal.core.devices import using_threads
from fedpersonal.datasets.embedded import as_model_reads
from fedpersonal.datasets.files import data_folder
from fedpersonal.datasets.loader import data_files, load_dataset
from fedpersonal.datasets.users import UserList
from fedpersonal.errors import BadInputError
from fedpersonal.experiments.folder import RunFolder, new_folder, with_added_seeds
from fedpersonal.experiments.own_data import check_own_data, describe_own_data
from fedpersonal.experiments.runner import run_experiment
from fedpersonal.experiments.terminal import announce
from fedpersonal.metrics import metrics_for
from fedpersonal.models.factory import initial_network, personal_network
from fedpersonal.pretrained.encoders import forget_encoder
from fedpersonal.pretrained.hub import hub_variables
from fedpersonal.records import CHECKPOINTS
from fedpersonal.registry import DATASETS
from fedpersonal.runtime.cluster import joined_cluster
from fedpersonal.runtime.inline import InlineGrid
from fedpersonal.runtime.layout import Layout, Processors, plan_layout
from fedpersonal.runtime.local_ray import local_ray
from fedpersonal.runtime.processes import ProcessGrid
from fedpersonal.strategies.secure_sums import check_nodes, usual_nodes

CLIENT_APP = "fedpersonal.client_app:app"


Work = Callable[[Experiment, RunFolder, Grid], None]


def launch(
    experiment: Experiment,
    out: Path | None,
    client_app: str = CLIENT_APP,
    work: Work = run_experiment,
    is_done: Callable[[RunFolder], bool] = lambda folder: folder.finished,
) -> Path:
    """Returns the finished run's folder. Bad input is refused before anything is written."""
    own = isinstance(experiment.dataset, OwnSettings)
    old = None
    if out:
        experiment = with_added_seeds(out := out.expanduser().absolute(), experiment)
        old = RunFolder(out, experiment)
    if old and is_done(old):
        # Someone's files change, and the old results would pass for the new.
        if own or experiment.dataset.name not in DATASETS.built_in.keys() - {"texts"}:
            old.check_data(_check_data(experiment))
        return old.path
    cohort = max(trial.settings.users_per_round for trial in experiment.trials)
    address, data_hash = experiment.runtime.address, _check_data(experiment)
    with joined_cluster(address) if address else nullcontext(Processors.here()) as processors:
        earlier = old.manifest.layout if old else {}
        layout = plan_layout(experiment.runtime, cohort, processors, earlier.get("engine", ""))
        if not experiment.runtime.nodes:
            # Fewer nodes than before would sum, and so round, in another way.
            nodes = max(layout.nodes, earlier.get("nodes", 0))
            if experiment.privacy.secure_sums:
                nodes = usual_nodes(experiment.privacy, nodes)
            layout = replace(layout, nodes=nodes)
        check_nodes(experiment.privacy, layout.nodes)
        with RunFolder.open(out or new_folder(), experiment) as folder:
            folder.check_data(data_hash)
            if own:
                check_own_data(experiment, folder)
            where = f"{layout}, at {address}" if address else str(layout)
            announce(experiment, folder, f"{where} (engine: {layout.engine})")
            with (
                folder.running(asdict(layout)),
                using_threads(layout.threads),
                _scratch(experiment, folder.path) as config,
                _engine(experiment, layout, client_app, config) as grid,
            ):
                if own:
                    describe_own_data(experiment, folder.path)
                work(experiment, folder, grid)
    return folder.path


def _check_data(experiment: Experiment) -> str:
    """Download, verify and partition now what any trial would stumble over later."""
    hashes = []
    for job, trials in groupby(experiment.trials, lambda trial: trial.job):
        dataset = as_model_reads(load_dataset(job.dataset, job.seed), job)
        schema, arguments = dataset.schema, job.model.network(dataset.schema)
        metrics_for(schema.task, experiment.evaluation.metrics)
        training_users = UserList.of(dataset.users).training_ids
        network = initial_network(schema, job.seed, arguments, dataset.example(), job.model.head)
        for method in (trial.method for trial in trials):
            personal_network(network, schema, method.architecture)
            method.check_network(network.info)
            if method.uses_network and any(column.size for column in schema.columns):
                raise BadInputError(
                    f"dataset.sparse: the network of `{method.label}` cannot read sparse inputs"
                )
            method.check_users(training_users)
        hashes.append(dataset.data_hash)
    return hashes[0]


@contextmanager
def _scratch(experiment: Experiment, folder: Path) -> Iterator[UserConfig]:
    """The node config that puts lazy users' state on disk. A cluster has no disk in common."""
    lazy = any(getattr(trial.settings.dataset, "lazy", False) for trial in experiment.trials)
    path = folder / CHECKPOINTS / "nodes"
    rmtree(path, ignore_errors=True)  # a killed run's, which is ahead of its checkpoint
    try:
        yield {SCRATCH: str(path)} if lazy and not experiment.runtime.address else {}
    finally:
        rmtree(path, ignore_errors=True)


@contextmanager
def _engine(
    experiment: Experiment, layout: Layout, client_app: str, config: UserConfig
) -> Iterator[Grid]:
    if layout.engine == "inline":
        forget_data()
        yield InlineGrid(resolve_name(client_app), layout.nodes, config)
        return
    if layout.engine == "processes":
        forget_data()
        with closing(ProcessGrid(resolve_name(client_app), layout, config)) as forks:
            yield forks
        return
    joined = experiment.runtime.address is not None
    gpus = torch.cuda.device_count() if layout.gpus_per_worker else 0
    # Named outright, because the workers get another HOME.
    variables = {"FEDPERSONAL_DATA": str(data_folder()), **hub_variables()}
    forget_encoder()
    with nullcontext() if joined else local_ray(layout, gpus, variables):
        from fedpersonal.runtime.ray_grid import RayGrid

        grid = RayGrid(client_app, layout, data_files(experiment.dataset) if joined else (), config)
        grid.await_workers()
        yield grid
