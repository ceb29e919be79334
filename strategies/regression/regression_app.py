"""Each user's target is a wave with a height and a shift of its own."""

from statistics import fmean

import torch
from flwr.app import ArrayRecord, Context
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp
from torch import nn

import fedpersonal
from fedpersonal.clients import UserData, serve
from fedpersonal.strategies import FedMAML

USERS_PER_NODE = 10
# In the working directory of the SuperNode, or in a simulation of the SuperLink.
MODELS = "wave-models"


def network() -> nn.Module:
    return nn.Sequential(nn.Linear(1, 32), nn.Tanh(), nn.Linear(32, 1))


def wave(user: int) -> UserData:
    random = torch.Generator().manual_seed(user)
    height, shift = torch.rand(2, generator=random) * 2
    inputs = torch.rand(80, 1, generator=random) * 4 - 2
    targets = height * inputs.sin() + shift
    return UserData(train=(inputs[:40], targets[:40]), test=(inputs[40:], targets[40:]))


def load_users(context: Context) -> dict[str, UserData]:
    first = USERS_PER_NODE * int(context.node_config["partition-id"])
    return {f"wave {user}": wave(user) for user in range(first, first + USERS_PER_NODE)}


client = ClientApp()
serve(client, network(), load_users, task="regression", state_dir=MODELS)

server = ServerApp()


@server.main()
def main(grid: Grid, context: Context) -> None:
    strategy = FedMAML(inner_rate=0.05, server_rate=0.03)
    torch.manual_seed(0)
    initial = ArrayRecord(network().state_dict())
    rounds = int(context.run_config["rounds"])
    result = strategy.start(grid=grid, initial_arrays=initial, num_rounds=rounds)
    scores = strategy.personalize(grid, result.arrays)
    print(f"Mean test error: {fmean(scores.values()):.3f}")


if __name__ == "__main__":  # afterwards, on a node
    own = fedpersonal.load_model(MODELS, "wave 0", network=network())
    print(f"The model of wave 0 at x = 1: {own(torch.ones(1, 1)).item():.3f}")
