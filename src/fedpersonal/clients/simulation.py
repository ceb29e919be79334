"""A simulated node, which takes its share of a built-in data set."""

from functools import lru_cache

import torch
from flwr.app import ConfigRecord, Context

from fedpersonal import protocol
from fedpersonal.clients.node import Node
from fedpersonal.config.experiment import Job
from fedpersonal.datasets import load_population
from fedpersonal.datasets.users import Population
from fedpersonal.learning.devices import choose_device
from fedpersonal.learning.learner import Learner
from fedpersonal.models.networks import build_network


def open_simulated_node(context: Context, config: ConfigRecord) -> Node:
    partition, partitions = (
        int(context.node_config[key]) for key in ("partition-id", "num-partitions")
    )
    population, positions, learner, device = _resident(str(config[protocol.JOB]))
    return Node(
        partition=partition,
        partitions=partitions,
        users=list(population.users[partition::partitions]),
        load_user=lambda user: population.load(positions[user]),
        learner=learner,
        schema=population.schema,
        data_hash=population.data_hash,
        device=device,
    )


@lru_cache(maxsize=1)
def _resident(job_json: str) -> tuple[Population, dict[str, int], Learner, torch.device]:
    """One copy of the data and the network, however many nodes this process serves."""
    job = Job.model_validate_json(job_json)
    population = load_population(job.dataset, job.seed)
    device = choose_device(job.device)
    network = build_network(population.schema, job.seed, **job.model.network).to(device)
    positions = {user.id: position for position, user in enumerate(population.users)}
    return population, positions, Learner(network, population.schema.task), device
