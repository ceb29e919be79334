"""A simulated node, which takes its share of a built-in data set."""

from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache

import torch
from flwr.app import ConfigRecord, Context

from fedpersonal import protocol
from fedpersonal.clients.node import Node
from fedpersonal.config.experiment import Job
from fedpersonal.datasets import load_population
from fedpersonal.datasets.users import User
from fedpersonal.learning.devices import choose_device, reuse_freed_memory
from fedpersonal.learning.learner import Learner
from fedpersonal.learning.stacking_rule import Stacking
from fedpersonal.models.networks import build_network

# Of rows that one worker keeps on its GPU.
RESIDENT_BYTES = 2**30


def open_simulated_node(context: Context, config: ConfigRecord) -> Node:
    partition, partitions = (
        int(context.node_config[key]) for key in ("partition-id", "num-partitions")
    )
    whole = _node_of_all_users(str(config[protocol.JOB]))
    return replace(
        whole,
        partition=partition,
        partitions=partitions,
        users=lambda: whole.users()[partition::partitions],
    )


@lru_cache(maxsize=1)
def _node_of_all_users(job_json: str) -> Node:
    """One copy of the data and the network, however many nodes this process serves."""
    reuse_freed_memory()
    job = Job.model_validate_json(job_json)
    population, device = load_population(job.dataset, job.seed), choose_device(job.device)
    network = build_network(population.schema, job.seed, **job.model.network).to(device)
    learner = Learner(network, population.schema.task)
    positions = {user.id: position for position, user in enumerate(population.users)}
    load = ResidentUsers(lambda user: population.load(positions[user]), device)
    stacking = Stacking.one_by_one("runtime.stack_users is off")
    if job.stack_users:
        inputs = load(population.users[0].id).train.all.inputs[:1]
        stacking = Stacking.choose(learner, inputs, device.type)
    return Node(
        partition=0,
        partitions=1,
        users=lambda: population.users,
        load_user=load,
        learner=learner,
        stacking=stacking,
        schema=population.schema,
        data_hash=population.data_hash,
        device=device,
        serves_anyone=True,
    )


class ResidentUsers:
    """Keeps users' rows on the device while there is room. Sampling is uniform, so none leaves."""

    def __init__(self, load: Callable[[str], User], device: torch.device) -> None:
        self._load, self._device = load, device
        self._room = RESIDENT_BYTES
        self._kept: dict[str, User] = {}

    def __call__(self, name: str) -> User:
        if name in self._kept:
            return self._kept[name]
        user = self._load(name)
        if self._device.type == "cpu":
            return user
        user = user.to(self._device)
        parts = user.train.all, user.held_out
        size = sum(part.inputs.nbytes + part.targets.nbytes for part in parts)
        if size <= self._room:
            self._kept[name], self._room = user, self._room - size
        return user
