"""A client as in Flower's tutorials. Only the server's strategy is ours."""

import torch
from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import DifferentialPrivacyServerSideFixedClipping
from torch import nn

from fedpersonal.strategies import FedAvgFT

client = ClientApp()


def points(seed: int) -> tuple[torch.Tensor, torch.Tensor]:
    inputs = torch.randn(100, 2, generator=torch.Generator().manual_seed(seed))
    return inputs, (inputs.sum(1) > 0).long()


def received(arrays: ArrayRecord) -> nn.Module:
    network = nn.Linear(2, 2)
    network.load_state_dict(arrays.to_torch_state_dict())
    return network


@client.train()
def train(message: Message, context: Context) -> Message:
    network = received(message.content["arrays"])
    inputs, labels = points(int(context.node_config["partition-id"]))
    optimizer = torch.optim.SGD(network.parameters(), lr=0.5)
    for _ in range(5):
        optimizer.zero_grad()
        nn.functional.cross_entropy(network(inputs), labels).backward()
        optimizer.step()
    metrics = MetricRecord({"num-examples": len(labels)})
    content = RecordDict({"arrays": ArrayRecord(network.state_dict()), "metrics": metrics})
    return Message(content, reply_to=message)


server = ServerApp()


@server.main()
def main(grid: Grid, context: Context) -> None:
    strategy = FedAvgFT(ordinary_clients=True, evaluate_every=0)
    if noise := float(context.run_config["noise"]):
        strategy = DifferentialPrivacyServerSideFixedClipping(
            strategy, noise_multiplier=noise, clipping_norm=1.0, num_sampled_clients=2
        )
    initial = ArrayRecord(nn.Linear(2, 2).state_dict())
    rounds = int(context.run_config["rounds"])
    result = strategy.start(grid=grid, initial_arrays=initial, num_rounds=rounds)
    inputs, labels = points(seed=1000)
    right = received(result.arrays)(inputs).argmax(1) == labels
    print(f"Mean test accuracy: {right.float().mean():.3f}")
