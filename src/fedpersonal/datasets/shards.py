"""A data set as one file for each machine, holding that machine's users and no one else's."""

from dataclasses import astuple
from itertools import accumulate
from pathlib import Path

import torch

from fedpersonal.config.datasets import DatasetSettings
from fedpersonal.core.examples import Examples, TrainRows
from fedpersonal.datasets.users import FederatedDataset, User
from fedpersonal.errors import BadInputError
from fedpersonal.schema import Role, Schema, UserInfo
from fedpersonal.storage import open_tensors, save_tensors

PARTS = "train", "validation", "held_out"
REMEDY = "copy it again, or write it anew with `fedpersonal shard`"


def write_shard(
    path: Path,
    dataset: FederatedDataset,
    settings: DatasetSettings,
    partition: int,
    partitions: int,
) -> None:
    """Of the users that a simulation with as many nodes gives to this one."""
    positions = range(partition, len(dataset.users), partitions)
    users = [dataset.load(position) for position in positions]
    by_part = zip(*((u.train.all, u.validation, u.held_out) for u in users), strict=True)
    tensors: dict[str, torch.Tensor] = {}
    ends = {}
    for part, each in zip(PARTS, by_part, strict=True):
        rows = Examples.joined([own for own in each if own] or [users[0].train.all[:0]])
        tensors |= {f"{part}/inputs": rows.inputs, f"{part}/targets": rows.targets}
        ends[part] = list(accumulate((len(own or ()) for own in each), initial=0))
    notes = {
        "partition": partition,
        "partitions": partitions,
        "dataset": settings.identity,
        "data_hash": dataset.data_hash,
        "schema": dataset.schema.as_json(),
        "users": [astuple(dataset.users[position]) for position in positions],
        "support": [user.train.support_size for user in users],
        "ends": ends,
    }
    save_tensors(path, tensors, notes)


class Shard(FederatedDataset):
    """The file is mapped, so a message costs only the users that it names."""

    def __init__(self, path: Path) -> None:
        self._file, notes = open_tensors(path, REMEDY)
        if "partitions" not in notes:
            raise BadInputError(f"{path} is not a shard; {REMEDY}")
        self.partition, self.partitions = notes["partition"], notes["partitions"]
        self.settings, self.data_hash = notes["dataset"], notes["data_hash"]
        self.schema = Schema(**notes["schema"])
        self.users = [UserInfo(name, Role(role), *rows) for name, role, *rows in notes["users"]]
        self._support, self._ends = notes["support"], notes["ends"]

    def load(self, index: int) -> User:
        train, validation, held_out = (self._rows(part, index) for part in PARTS)
        return User(TrainRows(train, self._support[index]), held_out, validation or None)

    def _rows(self, part: str, index: int) -> Examples:
        start, end = self._ends[part][index : index + 2]
        both: list[torch.Tensor] = [
            self._file.get_slice(f"{part}/{side}")[start:end].clone()
            for side in ("inputs", "targets")
        ]
        return Examples(*both)
