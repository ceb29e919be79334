"""Flower's own FedAvg with a SuperNode for each user, as its PyTorch quickstart has it."""

from functools import cache
from pathlib import Path

from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvg
from torch import nn

from benchmark.workloads import Log, Workload, train_one_epoch

PYPROJECT = """
[project]
name = "stock"
version = "1.0.0"
description = "Stock FedAvg"
license = "Apache-2.0"

[tool.flwr.app]
publisher = "fedpersonal"
components.serverapp = "benchmark.flower_peer:server"
components.clientapp = "benchmark.flower_peer:client"
config = {workload = "", out = ""}
"""

server = ServerApp()
client = ClientApp()


@cache
def _loaded(name: str) -> tuple[Workload, nn.Module]:
    work = Workload(name)
    return work, work.network()


@client.train()
def train(message: Message, context: Context) -> Message:
    work, network = _loaded(context.run_config["workload"])
    rows = work.rows(work.users[context.node_config["partition-id"]])
    network.load_state_dict(message.content["arrays"].to_torch_state_dict())
    train_one_epoch(network, rows, work.method)
    metrics = MetricRecord({"num-examples": len(rows.all)})
    content = RecordDict({"arrays": ArrayRecord(network.state_dict()), "metrics": metrics})
    return Message(content, reply_to=message)


@server.main()
def main(grid: Grid, context: Context) -> None:
    work, network = _loaded(context.run_config["workload"])
    log = Log(Path(context.run_config["out"]))
    strategy = FedAvg(
        fraction_train=work.cohort_size / len(work.users),
        fraction_evaluate=0,
        min_train_nodes=work.cohort_size,
        min_available_nodes=len(work.users),
    )
    result = strategy.start(
        grid,
        ArrayRecord(network.state_dict()),
        work.rounds,
        evaluate_fn=lambda server_round, _: log.round_done() if server_round else None,
    )
    log.finish(result.arrays.to_torch_state_dict())
