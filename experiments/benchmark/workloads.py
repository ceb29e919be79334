"""What is timed. Every contender gets its network, first weights, data and cohorts from here."""

import json
import time
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor, nn

from fedpersonal.config.experiment import Experiment
from fedpersonal.core.examples import TrainRows
from fedpersonal.core.seeding import derive_seed, sample_cohort
from fedpersonal.datasets.loader import load_dataset
from fedpersonal.datasets.users import UserList
from fedpersonal.models.factory import build_network
from fedpersonal.schema import Role

SEED = 0
WEIGHTS = "models/000-timed/shared.safetensors"


def pfl_cnn(input_shape: tuple[int, ...], outputs: int) -> nn.Module:
    """The network with which pfl-research's paper compares simulators."""
    channels, height, width = input_shape
    return nn.Sequential(
        *(nn.Conv2d(channels, 32, 3), nn.ReLU(), nn.Conv2d(32, 64, 3), nn.ReLU()),
        *(nn.MaxPool2d(2), nn.Dropout(0.25), nn.Flatten()),
        nn.Linear(64 * (height // 2 - 2) * (width // 2 - 2), 128),
        *(nn.ReLU(), nn.Dropout(0.5), nn.Linear(128, outputs)),
    )


def _settings(
    dataset: dict, model: dict, method: dict, cohort: int, rounds: int, device: str = "cpu"
) -> dict:
    """An ordinary run, with a history line each round and checkpoints among the timed rounds."""
    return {
        "dataset": {"training_users": 500, "validation_users": 0, "unseen_users": 20} | dataset,
        "model": model,
        "methods": [method | {"label": "timed"}],
        "users_per_round": cohort,
        "rounds": rounds,
        "evaluation": {"populations": [], "every": min(20, rounds // 3)},
        "runtime": {"device": device},
    }


_FEDAVG = {"name": "fedavg-ft", "local_epochs": 1, "local_rate": 0.05}
_MAML = {
    "name": "fedmaml",
    "inner_rate": 0.01,
    "loss_after_epochs": 5,
    "server_rate": 1e-3,
    "clip_norm": None,
}
_DIGITS = {"name": "digits", "partition": "iid", "examples_per_user": 20, "seen_test_examples": 1}
_CIFAR = {"name": "cifar100", "partition": "iid", "seen_test_examples": 1}
_PLAYS = {
    "name": "shakespeare",
    "partition": "natural",
    "training_users": 100,
    "window": 40,
    "max_characters": 4100,
}
_SMALL = {"shallow": True, "latent": 64}, _FEDAVG | {"batch_size": 10}, 100
_DITTO = _SMALL[0], _SMALL[1] | {"name": "ditto"}, 100
_MILLION = _DIGITS | {"training_users": 1_000_000, "lazy": True}
_PFL = (
    _CIFAR | {"training_users": 1000, "examples_per_user": 50},
    {"name": "benchmark.workloads:pfl_cnn"},
    _FEDAVG | {"batch_size": 10, "local_rate": 0.1},
    50,
)

SETTINGS = {
    "small": _settings(_DIGITS, *_SMALL, rounds=40),
    "conv": _settings(_CIFAR, {"shallow": True}, _FEDAVG, 10, rounds=20),
    "maml-conv": _settings(_CIFAR, {"shallow": True}, _MAML, 10, rounds=7),
    "maml-lstm": _settings(_PLAYS, {}, _MAML, 10, rounds=7),
    "pfl-cifar": _settings(*_PFL, rounds=12),
    "pfl-cifar-gpu": _settings(*_PFL, rounds=60, device="cuda"),
    "real-nodes": _settings(_DIGITS, *_SMALL, rounds=7),
    "500-users": _settings(_DIGITS, *_SMALL, rounds=400),
    "50000-users": _settings(_DIGITS | {"training_users": 50_000}, *_SMALL, rounds=400),
    "million-users": _settings(_MILLION, *_SMALL, rounds=400),
    "500-ditto": _settings(_DIGITS, *_DITTO, rounds=60),
    "million-ditto": _settings(_MILLION, *_DITTO, rounds=60),
}


class Workload:
    def __init__(self, name: str) -> None:
        self.experiment = Experiment.parse(SETTINGS[name])
        self.method: Any = self.experiment.methods[0]
        self.rounds, self.cohort_size = self.experiment.rounds, self.experiment.users_per_round
        self.dataset = load_dataset(self.experiment.dataset, SEED)
        self.device, self._users = self.experiment.runtime.device, UserList.of(self.dataset.users)
        self.rows = cache(self._rows)

    @cached_property
    def users(self) -> list[str]:
        return sorted(self._users.training_ids)

    def cohort(self, server_round: int) -> list[str]:
        return sample_cohort(self.users, self.cohort_size, SEED, server_round)

    def _rows(self, user: str) -> TrainRows:
        return self.dataset.load(self._users.position(user)).train.to(torch.device(self.device))

    def network(self, channels_last: bool = False) -> nn.Module:
        """Ours, by default in torch's usual memory layout, as a peer's user would write it."""
        seed = derive_seed(SEED, "initial weights")
        schema = self.dataset.schema
        network = build_network(schema, seed, **self.experiment.model.network(schema))
        if self.experiment.model.name == "vgg" and not channels_last:
            network.encoder[0] = nn.Identity()
        return network.to(self.device)

    def test_loss(self, weights: dict[str, Tensor] | None = None) -> float:
        network = self.network().cpu().eval()
        if weights is not None:
            network.load_state_dict(weights)
        unseen = (user.id for user in self._users.listed if user.role is Role.UNSEEN)
        tests = [self.dataset.load(self._users.position(user)).held_out for user in unseen]
        with torch.no_grad():
            return float(sum(loss(network(t.inputs), t.targets) for t in tests)) / len(tests)


def loss(outputs: Tensor, targets: Tensor) -> Tensor:
    return nn.functional.cross_entropy(outputs.flatten(0, -2), targets.flatten())


def train_one_epoch(network: nn.Module, rows: TrainRows, method: Any) -> None:
    optimizer = torch.optim.SGD(network.parameters(), method.local_rate)
    for batch in torch.randperm(len(rows.all)).split(method.batch_size):
        optimizer.zero_grad()
        loss(network(rows.all.inputs[batch]), rows.all.targets[batch]).backward()
        optimizer.step()


class Log:
    """Leaves a peer's times and weights where our own runs leave theirs."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._lap = folder, time.monotonic()
        (folder / WEIGHTS).parent.mkdir(parents=True, exist_ok=True)

    def round_done(self) -> None:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        started, self._lap = self._lap, time.monotonic()
        with (self._folder / "history.jsonl").open("a") as file:
            file.write(json.dumps({"seconds": self._lap - started}) + "\n")

    def finish(self, weights: dict[str, Tensor]) -> None:
        save_file(
            {name: w.cpu().contiguous() for name, w in weights.items()}, self._folder / WEIGHTS
        )
