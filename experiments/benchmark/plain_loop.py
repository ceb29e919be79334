"""The loop that a researcher would write, in one process with a thread for each core.

Usage: python -m benchmark.plain_loop WORKLOAD FOLDER [channels-last]
"""

import sys
from pathlib import Path

import joblib
import torch
from torch import nn
from torch.func import functional_call

from benchmark.workloads import Log, Workload, loss, train_one_epoch


def fedavg(work: Workload, network: nn.Module, log: Log) -> None:
    for server_round in range(1, work.rounds + 1):
        shared = {name: tensor.clone() for name, tensor in network.state_dict().items()}
        mean = {name: torch.zeros_like(tensor) for name, tensor in shared.items()}
        for user in work.cohort(server_round):
            network.load_state_dict(shared)
            train_one_epoch(network, work.rows(user), work.method)
            for name, tensor in network.state_dict().items():
                mean[name].add_(tensor, alpha=1 / work.cohort_size)
        network.load_state_dict(mean)
        log.round_done()


def maml(work: Workload, network: nn.Module, log: Log) -> None:
    method = work.method
    optimizer = torch.optim.Adam(network.parameters(), method.server_rate)
    for server_round in range(1, work.rounds + 1):
        optimizer.zero_grad()
        for user in work.cohort(server_round):
            support, query = work.rows(user).support, work.rows(user).query
            weights = dict(network.named_parameters())
            for _ in range(*method.loss_after_epochs):
                inner = loss(functional_call(network, weights, support.inputs), support.targets)
                slopes = torch.autograd.grad(inner, list(weights.values()), create_graph=True)
                pairs = zip(weights.items(), slopes, strict=True)
                weights = {name: w - method.inner_rate * slope for (name, w), slope in pairs}
            outer = loss(functional_call(network, weights, query.inputs), query.targets)
            (outer / work.cohort_size).backward()
        optimizer.step()
        log.round_done()


if __name__ == "__main__":
    torch.set_num_threads(joblib.cpu_count())
    work, log = Workload(sys.argv[1]), Log(Path(sys.argv[2]))
    network = work.network(channels_last="channels-last" in sys.argv[3:])
    (maml if work.method.name == "fedmaml" else fedavg)(work, network, log)
    log.finish(network.state_dict())
