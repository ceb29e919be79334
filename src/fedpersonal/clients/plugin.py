"""The client half of our strategies, for someone else's ClientApp."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import torch
from flwr.app import ConfigRecord, Context
from flwr.clientapp import ClientApp
from flwr.clientapp.typing import Mod
from torch import nn
from torch.utils.data import Dataset, default_collate

from fedpersonal.clients.handlers import add_handlers
from fedpersonal.clients.node import Node
from fedpersonal.core.examples import Examples, TrainRows
from fedpersonal.core.learner import Learner
from fedpersonal.core.stacking import MIN_USERS, Stacking
from fedpersonal.datasets.users import User, support_size
from fedpersonal.errors import BadInputError
from fedpersonal.schema import Role, Schema, Task, UserInfo
from fedpersonal.settings import nearest

Rows = tuple[Any, Any] | Dataset[Any]


@dataclass(frozen=True)
class UserData:
    """One user's rows, each part as `(inputs, targets)` or as a Dataset of such pairs.

    The meta-learning methods adapt on the first `support` share of `train`. `validation` is scored
    between rounds, and `test` only by `personalize`. Unless it `trains`, the user takes no part in
    the rounds and still gets a model.
    """

    train: Rows
    validation: Rows | None = None
    test: Rows | None = None
    support: float = 0.5
    trains: bool = True


def serve(
    app: ClientApp,
    network: nn.Module | Callable[[Context], nn.Module],
    data: Callable[[Context], UserData | Mapping[str, UserData]],
    *,
    task: Literal["classification", "regression", "next-token", "last-token"] = "classification",
    state_dir: str | os.PathLike[str] | None = None,
    privacy_mods: Sequence[Mod] = (),
) -> None:
    """Let `app` answer every fedpersonal strategy. Its own handlers stay as they are.

    `data` gives the node's one user, or its users by id. They are trained on the device that
    `network` is on. Their models are kept under `state_dir`, or the node config's `state-dir`.
    """
    if task not in list(Task):
        raise BadInputError(f"unknown task `{task}`; {nearest(task, Task)}")
    folder = None if state_dir is None else Path(state_dir).expanduser().absolute()
    resident = Learner(network, Task(task)) if isinstance(network, nn.Module) else None

    def open_node(context: Context, config: ConfigRecord) -> Node:
        learner = resident or Learner(network(context), Task(task))
        partition, partitions = (
            int(context.node_config[key]) if key in context.node_config else None
            for key in ("partition-id", "num-partitions")
        )
        given = data(context)
        if isinstance(given, UserData):
            given = {str(context.node_id if partition is None else partition): given}
        return _node(learner, given, partition, partitions, folder)

    add_handlers(app, open_node, privacy_mods)


def _node(
    learner: Learner,
    given: Mapping[str, UserData],
    partition: int | None,
    partitions: int | None,
    folder: Path | None,
) -> Node:
    if not isinstance(given, Mapping) or {type(each) for each in given.values()} != {UserData}:
        raise BadInputError("`data` must return a UserData, or a mapping from ids to them")
    weights = next(learner.module.parameters())
    users, infos = {}, []
    for key, own in given.items():
        name = str(key)
        user = users[name] = _user(name, own, learner.task, weights.dtype)
        role = Role.TRAINING if own.trains else Role.UNSEEN
        infos.append(UserInfo(name, role, len(user.train.all), len(user.validation or ())))
    parts = (part for u in users.values() for part in (u.train.all, u.validation, u.held_out))
    if (some := next(filter(None, parts), None)) is None:
        raise BadInputError(f"the node of user {infos[0].id} has no row at all; leave it out")
    inputs = some.inputs[:1].to(weights.device)
    try:
        outputs = learner.predict(learner.module.state_dict(), inputs)
    except (RuntimeError, IndexError, TypeError) as error:
        raise BadInputError(
            f"the network cannot map a batch of inputs to a tensor: {error}"
        ) from None
    stacking = Stacking.one_by_one("the node has few users")
    if len(users) >= MIN_USERS:
        stacking = Stacking.choose(learner, inputs, weights.device.type)
    schema = Schema(learner.task, tuple(inputs.shape[1:]), outputs.shape[-1])
    return Node(
        partition,
        partitions,
        lambda: infos,
        users.__getitem__,
        learner,
        stacking,
        schema,
        device=weights.device,
        folder=folder,
    )


def _user(name: str, own: UserData, task: Task, dtype: torch.dtype) -> User:
    if not 0 < own.support < 1:
        raise BadInputError(f"user {name}: `support` must be between 0 and 1, not {own.support}")
    train, validation, test = (
        _examples(f"user {name}, `{part}`", getattr(own, part), task, dtype)
        for part in ("train", "validation", "test")
    )
    rows = train or Examples(torch.empty(0), torch.empty(0))
    support = max(support_size(len(rows), own.support), 0)
    return User(TrainRows(rows, support), test or rows[:0], validation)


def _examples(where: str, rows: Rows | None, task: Task, dtype: torch.dtype) -> Examples | None:
    pair: Any = rows
    if isinstance(rows, Dataset):
        items = [rows[at] for at in range(len(pair))]
        pair = default_collate(items) if items else None
    if pair is None:
        return None
    if not isinstance(pair, tuple | list) or len(pair) != 2:
        raise BadInputError(f"{where}: give (inputs, targets), or a Dataset of such pairs")
    inputs, targets = map(torch.as_tensor, pair)
    if len(inputs) != len(targets):
        raise BadInputError(f"{where}: it has {len(inputs)} inputs and {len(targets)} targets")
    if task is not Task.REGRESSION and targets.is_floating_point() and len(targets):
        raise BadInputError(f"{where}: classes must be integers; or give task='regression'")
    targets = targets.to(dtype if task is Task.REGRESSION else torch.int64)
    return Examples(inputs.to(dtype) if inputs.is_floating_point() else inputs, targets) or None
