"""The client half of our strategies, for someone else's ClientApp."""

import os
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from flwr.app import ConfigRecord, Context
from flwr.clientapp import ClientApp
from flwr.clientapp.typing import Mod
from torch import nn

from fedpersonal.clients.handlers import add_handlers
from fedpersonal.clients.node import Node
from fedpersonal.core.inputs import input_dtype
from fedpersonal.core.learner import Learner
from fedpersonal.core.network import Network
from fedpersonal.core.stacking import MIN_USERS, Stacking
from fedpersonal.datasets.in_memory import InMemoryDataset, TaskName, UserData, parse_task
from fedpersonal.errors import BadInputError


def serve(
    app: ClientApp,
    network: nn.Module | Callable[[Context], nn.Module],
    data: Callable[[Context], UserData | Mapping[str, UserData]],
    *,
    task: TaskName = "classification",
    state_dir: str | os.PathLike[str] | None = None,
    privacy_mods: Sequence[Mod] = (),
    head: str | None = None,
    imports: Collection[str] = (),
) -> None:
    """Let `app` answer every fedpersonal strategy. Its own handlers stay as they are.

    `data` gives the node's one user, or its users by id. They are trained on the device that
    `network` is on. Their models are kept under `state_dir`, or the node config's `state-dir`.
    `head` names the network's head, where the one that is found is not the one meant. `imports`
    are the methods, metrics and aggregators of your own that the server may name.
    """
    parse_task(task)
    folder = None if state_dir is None else Path(state_dir).expanduser().absolute()

    def open_node(context: Context, config: ConfigRecord) -> Node:
        module = network if isinstance(network, nn.Module) else network(context)
        partition, partitions = (
            int(context.node_config[key]) if key in context.node_config else None
            for key in ("partition-id", "num-partitions")
        )
        users = data(context)
        if isinstance(users, UserData):
            users = {str(context.node_id if partition is None else partition): users}
        dataset = InMemoryDataset(users, task, dtype=input_dtype(module))
        device = next(module.parameters()).device
        resident = Network(module, dataset.example().to(device), dataset.schema.fields, head)
        learner = Learner(resident, dataset.schema.task)
        try:
            outputs = learner.predict(resident.weights(), resident.example).shape[-1]
        except (RuntimeError, LookupError, TypeError) as error:
            raise BadInputError(
                f"the network cannot map a batch of inputs to a tensor: {error}"
            ) from None
        stacking = Stacking.one_by_one("the node has few users")
        if len(dataset.users) >= MIN_USERS:
            stacking = Stacking.choose(learner, device.type)
        schema = replace(dataset.schema, outputs=outputs)
        load = dataset.by_id.__getitem__
        return Node(
            partition,
            partitions,
            lambda: dataset.users,
            load,
            resident,
            stacking,
            schema,
            folder=folder,
        )

    add_handlers(app, open_node, privacy_mods, [imports] if isinstance(imports, str) else imports)
