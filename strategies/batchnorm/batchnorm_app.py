"""Users whose sensors each have an offset of their own, and a network with BatchNorm."""

from statistics import fmean

import torch
from flwr.app import ArrayRecord, Context
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp
from torch import nn

from fedpersonal.clients import UserData, serve
from fedpersonal.strategies import AFML, AdvPL

FEATURES, CLASSES, USERS_PER_NODE = 8, 4, 5


class Network(nn.Module):
    """AFML and AdvPL find its head, `classifier`, by running it."""

    def __init__(self) -> None:
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(FEATURES, 32), nn.BatchNorm1d(32), nn.ReLU())
        self.classifier = nn.Linear(32, CLASSES)

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        return self.classifier(self.encoder(inputs))


def readings(user: int) -> UserData:
    random = torch.Generator().manual_seed(user)
    labels = torch.randint(CLASSES, (100,), generator=random)
    offset = torch.randn(FEATURES, generator=random)
    inputs = 3 * torch.eye(FEATURES)[labels] + offset + torch.randn(100, FEATURES, generator=random)
    train, validation, test = zip(
        inputs.split([41, 19, 40]), labels.split([41, 19, 40]), strict=True
    )
    return UserData(train, validation, test)


def load_users(context: Context) -> dict[str, UserData]:
    first = USERS_PER_NODE * int(context.node_config["partition-id"])
    return {f"sensor {user}": readings(user) for user in range(first, first + USERS_PER_NODE)}


client = ClientApp()
serve(client, Network(), load_users)

server = ServerApp()


@server.main()
def main(grid: Grid, context: Context) -> None:
    if context.run_config["strategy"] == "advpl":
        strategy = AdvPL(budget=100, selector_steps=30, joint_steps=60)
    else:
        strategy = AFML(server_rate=0.02, evaluate_every=10)
    torch.manual_seed(0)
    initial = ArrayRecord(Network().state_dict())
    rounds = int(context.run_config["rounds"])
    result = strategy.start(grid=grid, initial_arrays=initial, num_rounds=rounds)
    scores = strategy.personalize(grid, result.arrays)
    print(f"Mean test accuracy: {fmean(scores.values()):.3f}")
