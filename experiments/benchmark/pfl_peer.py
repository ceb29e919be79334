"""pfl-research's FederatedAveraging, in one process or as one of several.

Usage: python -m benchmark.pfl_peer WORKLOAD FOLDER
"""

import os
import sys
from pathlib import Path
from typing import Any

import torch
from pfl.aggregate.simulate import SimulatedBackend
from pfl.algorithm import FederatedAveraging, NNAlgorithmParams
from pfl.callback.base import TrainingProcessCallback
from pfl.data import FederatedDataset
from pfl.data.dataset import Dataset
from pfl.hyperparam import NNEvalHyperParams, NNTrainHyperParams
from pfl.metrics import Metrics, Weighted
from torch import Tensor, nn

from benchmark.workloads import Log, Workload, loss


class WithLoss(nn.Module):
    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def loss(self, inputs: Tensor, targets: Tensor) -> Tensor:
        return loss(self.network(inputs), targets)

    @torch.no_grad()
    def metrics(self, inputs: Tensor, targets: Tensor) -> dict[str, Weighted]:
        return {"loss": Weighted(self.loss(inputs, targets).item(), 1)}


class AfterRound(TrainingProcessCallback):
    def __init__(self, log: Log) -> None:
        self._log = log

    def after_central_iteration(self, *_: Any, **__: Any) -> tuple[bool, Metrics]:
        self._log.round_done()
        return False, Metrics()


def main(name: str, folder: Path) -> None:
    # Beside a GPU pfl asks for NCCL, which refuses processes that share a card. It connects them
    # when its models are imported.
    connect = torch.distributed.init_process_group
    torch.distributed.init_process_group = lambda **given: connect(**given | {"backend": "gloo"})
    from pfl.model.pytorch import PyTorchModel

    work = Workload(name)
    method, network, log = work.method, work.network(), Log(folder)
    model = PyTorchModel(
        WithLoss(network), torch.optim.SGD, torch.optim.SGD(network.parameters(), 1)
    )

    def dataset_of(user: str) -> Dataset:
        rows = work.rows(user).all
        rows = rows[torch.randperm(len(rows))]
        return Dataset((rows.inputs, rows.targets))

    cohorts = (user for at in range(1, sys.maxsize) for user in work.cohort(at))
    users = FederatedDataset(dataset_of, cohorts.__next__)
    first = os.environ.get("PFL_WORKER_RANK", "0") == "0"
    FederatedAveraging().run(
        NNAlgorithmParams(
            central_num_iterations=work.rounds,
            evaluation_frequency=work.rounds + 1,
            train_cohort_size=work.cohort_size,
            val_cohort_size=0,
        ),
        SimulatedBackend(users, users),
        model,
        NNTrainHyperParams(
            local_num_epochs=1,
            local_learning_rate=method.local_rate,
            local_batch_size=method.batch_size,
        ),
        NNEvalHyperParams(local_batch_size=None),
        callbacks=[AfterRound(log)] * first,
        send_metrics_to_platform=False,
    )
    if first:
        log.finish(network.state_dict())


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
