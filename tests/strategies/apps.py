"""Flower apps as someone else would write them."""

from collections import OrderedDict

import torch
from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from helpers import examples
from torch import nn

from fedpersonal.clients import UserData, serve
from fedpersonal.runtime.inline import InlineGrid


def network(outputs=3, normed=False):
    torch.manual_seed(0)
    encoder = nn.Sequential(nn.Linear(4, 5), *[nn.BatchNorm1d(5)] * normed, nn.Tanh())
    return nn.Sequential(OrderedDict(encoder=encoder, classifier=nn.Linear(5, outputs)))


def pair(count, seed, regression=False):
    rows = examples(count, seed, dtype=torch.float32)
    return rows.inputs, rows.inputs.sum(1) if regression else rows.targets


def one_user(context, regression=False):
    seed = context.node_config["partition-id"]
    # 41 rows leave a batch of one, which BatchNorm alone would refuse.
    return UserData(*(pair(n, seed + n, regression) for n in (41 + 20 * seed, 7, 9)))


def grid_of(model=None, data=one_user, nodes=3, app=None, **keywords):
    app = app or ClientApp()
    serve(app, model or network(), data, **keywords)
    return InlineGrid(app, nodes)


def start(strategy, grid, model=None, rounds=1):
    initial = ArrayRecord((model or network()).state_dict())
    return strategy.start(grid=grid, initial_arrays=initial, num_rounds=rounds)


def weights(result):
    return dict(result.arrays.to_torch_state_dict())


def ordinary_app(mods=None, count=lambda partition: 10**partition):
    """Partition p adds p + 1 to every value."""
    app = ClientApp()

    @app.train(mods=mods)
    def train(message, context):
        partition = context.node_config["partition-id"]
        assert message.content["config"]["server-round"] >= 1
        state = message.content["arrays"].to_torch_state_dict()
        arrays = ArrayRecord({name: tensor + partition + 1 for name, tensor in state.items()})
        metrics = MetricRecord({"num-examples": count(partition), "loss": partition})
        return Message(RecordDict({"arrays": arrays, "metrics": metrics}), reply_to=message)

    @app.evaluate()
    def evaluate(message, context):
        partition = context.node_config["partition-id"]
        metrics = MetricRecord({"num-examples": 1 + partition, "accuracy": partition / 2})
        return Message(RecordDict({"metrics": metrics}), reply_to=message)

    return app


def spoilt(context):
    own = one_user(context)
    factor = 1 if context.node_config["partition-id"] else torch.nan
    return UserData((own.train[0] * factor, own.train[1]))
