"""A program written against 207e003, which uses each of its public names and arguments."""

from collections import OrderedDict

import torch
from flwr.app import ArrayRecord
from flwr.clientapp import ClientApp
from torch import nn

import fedpersonal
from fedpersonal.clients import UserData, serve
from fedpersonal.runtime.inline import InlineGrid  # in place of Flower's own nodes
from fedpersonal.strategies import AFML, AdvPL, FedAvgFT, FedMAML, FedPerMeta

SCHEDULE = {
    "users_per_round": 3,
    "seed": 1,
    "evaluate_every": 2,
    "evaluate_epochs": [1, 2],
    "quorum": 0.5,
    "max_weight_ratio": 100.0,
    "min_nodes": 2,
    "wait": 5.0,
    "refit": True,
    "run_id": "a run",
}
STAGES = {"warm_steps": 2, "joint_steps": 4, "closing_steps": 2, "selector_steps": 6}
STRATEGIES = {
    "FedAvgFT": lambda: FedAvgFT(ordinary_clients=False, local_rate=0.05, **SCHEDULE),
    "FedMAML": lambda: FedMAML(inner_rate=0.05, learn_rates=True, **SCHEDULE),
    "FedPerMeta": lambda: FedPerMeta(order="exact", outer_rate=0.05, **SCHEDULE),
    "AFML": lambda: AFML(inner_rate=0.05, **SCHEDULE),
    "AdvPL": lambda: AdvPL(start="fedavg-ft", budget=10, **STAGES, **SCHEDULE),
}


def network(seed):
    """With buffers and a frozen layer, which the server and the nodes draw differently."""
    torch.manual_seed(seed)
    frozen = nn.Linear(4, 6).requires_grad_(False)
    encoder = nn.Sequential(frozen, nn.Linear(6, 5, bias=False), nn.BatchNorm1d(5), nn.Tanh())
    return nn.Sequential(OrderedDict(encoder=encoder, classifier=nn.Linear(5, 3)))


def rows(count, seed):
    inputs = torch.randn(count, 4, generator=torch.Generator().manual_seed(seed))
    return inputs, inputs[:, :3].argmax(1)


def users(context):
    first = 2 * context.node_config["partition-id"]
    return {
        f"user {n}": UserData(
            train=rows(20, n),
            validation=rows(6, 10 + n),
            test=rows(9, 20 + n),
            support=0.4,
            trains=n != 3,
        )
        for n in (first, first + 1)
    }


def plug_in(name, folder):
    app, strategy = ClientApp(), STRATEGIES[name]()
    serve(app, network(1), users, task="classification", state_dir=folder, privacy_mods=())
    grid, initial = InlineGrid(app, 2), ArrayRecord(network(0).state_dict())
    result = strategy.start(grid=grid, initial_arrays=initial, num_rounds=2, timeout=60)
    scores = strategy.personalize(grid, result.arrays, timeout=60)
    own = fedpersonal.load_model(folder, "user 3", network=network(2))
    return {
        "arrays": {key: t.tolist() for key, t in result.arrays.to_torch_state_dict().items()},
        "validation": {str(n): dict(m) for n, m in result.evaluate_metrics_clientapp.items()},
        "train keys": {str(n): sorted(m) for n, m in result.train_metrics_clientapp.items()},
        "scores": scores,
        "outputs": own(rows(3, 99)[0]).tolist(),
    }


def use_fit(folder, data, newcomers):
    """`adapt` comes last, because it changes the folder."""
    inputs = fedpersonal.encode(folder, data, settings=())
    found = {
        "predictions": fedpersonal.predict(folder, data, settings={}),
        "shared": fedpersonal.load_model(folder)(inputs[:3]).tolist(),
        "own": fedpersonal.load_model(folder, "bo")(inputs[:3]).tolist(),
        "adapted": fedpersonal.adapt(folder, newcomers, settings=[]),
        "newcomers": fedpersonal.predict(folder, newcomers),
    }
    try:
        fedpersonal.load_model(folder, "nobody", method="local")
    except fedpersonal.BadInputError:
        return found
    raise AssertionError("a stranger has a model")
