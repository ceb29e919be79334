"""Opening a node of our own app: a real one on its shard, or a simulated one on its share."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache
from pathlib import Path

import torch
from flwr.app import ConfigRecord, Context

from fedpersonal import protocol
from fedpersonal.clients.consent import is_simulated
from fedpersonal.clients.node import Node
from fedpersonal.config.experiment import Job
from fedpersonal.config.keys import first_difference
from fedpersonal.config.own import OwnSettings
from fedpersonal.core.devices import choose_device, reuse_freed_memory
from fedpersonal.core.learner import Learner
from fedpersonal.core.stacking import Stacking
from fedpersonal.datasets.embedded import as_model_reads
from fedpersonal.datasets.loader import load_dataset
from fedpersonal.datasets.shards import Shard
from fedpersonal.datasets.users import FederatedDataset, User, UserList
from fedpersonal.errors import BadInputError
from fedpersonal.models.factory import initial_network

SHARD, SCRATCH = "shard", "scratch-dir"
# Of rows that one worker keeps on its GPU. Half as many are kept in main memory.
RESIDENT_BYTES = 2**30
# Making a small user's tensors takes a third as long as training it, and few users soon come again.
FEW_USERS, FEW_BYTES = 5000, 2**25


def open_node(context: Context, config: ConfigRecord) -> Node:
    own, job_json = context.node_config, str(config[protocol.JOB])
    if SHARD in own:
        return _node_of_shard(Path(str(own[SHARD])).absolute(), job_json)
    # Only a simulation, whose nodes are the server's own processes, may be told what to read.
    if not is_simulated(own):
        raise BadInputError(
            f"node config: a real node needs `{SHARD}`, a file that `fedpersonal shard` wrote"
        )
    partition, partitions = (int(own[key]) for key in ("partition-id", "num-partitions"))
    whole = _node_of_all_users(job_json)
    return replace(
        whole,
        partition=partition,
        partitions=partitions,
        users=lambda: whole.users()[partition::partitions],
        scratch=Path(str(own[SCRATCH]), str(partition)) if SCRATCH in own else None,
    )


def _node_of_shard(path: Path, job_json: str) -> Node:
    job, shard = Job.model_validate_json(job_json), Shard(path)
    if difference := first_difference(shard.settings, job.dataset.identity, "dataset"):
        raise BadInputError(
            f"the shard of node {shard.partition} is of other data: {difference}; "
            "give the settings that it was written with, or write new shards"
        )
    node = node_of(shard, job)
    return replace(node, partition=shard.partition, partitions=shard.partitions, folder=path.parent)


def forget_data() -> None:
    """Someone's own files may have changed since this process last ran on them."""
    _node_of_all_users.cache_clear()


@lru_cache(maxsize=1)
def _node_of_all_users(job_json: str) -> Node:
    """One copy of the data and the network, however many nodes this process serves."""
    job = Job.model_validate_json(job_json)
    node = node_of(load_dataset(job.dataset, job.seed), job)
    return replace(node, serves_anyone=True)


def node_of(dataset: FederatedDataset, job: Job) -> Node:
    reuse_freed_memory()
    dataset, device = as_model_reads(dataset, job), choose_device(job.device)
    arguments = job.model.network(dataset.schema)
    network = initial_network(
        dataset.schema, job.seed, arguments, dataset.example().to(device), job.model.head
    )
    users = UserList.of(dataset.users)
    load: Callable[[str], User] = lambda user: dataset.load(users.position(user))  # noqa: E731
    # Someone's own rows take longer to encode than a method of sums takes to use them.
    if device.type != "cpu" or isinstance(job.dataset, OwnSettings):
        load = ResidentUsers(load, device, RESIDENT_BYTES // (2 if device.type == "cpu" else 1))
    elif len(dataset.users) <= FEW_USERS:
        load = ResidentUsers(load, device, FEW_BYTES)

    def prefetch(names: Sequence[str]) -> None:
        if users.numbered:
            dataset.prefetch(at for at in map(users.numbered.number, names) if at is not None)

    stacking = Stacking.one_by_one("runtime.stack_users is off")
    if job.stack_users:
        learner = Learner(network, dataset.schema.task)
        stacking = Stacking.choose(learner, device.type, always=job.stack_users == "always")
    return Node(
        partition=0,
        partitions=1,
        users=lambda: users.listed,
        numbered=users.numbered,
        prefetch=prefetch,
        load_user=load,
        network=network,
        stacking=stacking,
        schema=dataset.schema,
        data_hash=dataset.data_hash,
        network_arguments=arguments,
        failure_rate=job.failure_rate,
    )


class ResidentUsers:
    """Keeps users' rows on the device while there is room. Sampling is uniform, so none leaves."""

    def __init__(self, load: Callable[[str], User], device: torch.device, room: int) -> None:
        self._load, self._device, self._room = load, device, room
        self._kept: dict[str, User] = {}

    def __call__(self, name: str) -> User:
        if name in self._kept:
            return self._kept[name]
        user = self._load(name).to(self._device)
        parts = filter(None, (user.train.all, user.validation, user.held_out))
        size = sum(part.inputs.nbytes + part.targets.nbytes for part in parts)
        if size <= self._room:
            self._kept[name], self._room = user, self._room - size
        return user
