"""An ordinary Flower client, to test the Grids apart from our methods."""

import os
import time
from pathlib import Path

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp

app = ClientApp()


@app.train()
def train(message, context):
    (weights,) = message.content["arrays"].to_numpy_ndarrays()
    arrays = ArrayRecord([np.asarray(weights + context.node_config["partition-id"])])
    metrics = MetricRecord({"num-examples": 1})
    return Message(RecordDict({"arrays": arrays, "metrics": metrics}), reply_to=message)


@app.query()
def obey(message, context):
    orders = message.content["orders"]
    if "raise" in orders:
        raise KeyError("as ordered")
    if "die" in orders:
        os._exit(1)
    if "die once" in orders and not Path(orders["die once"]).exists():
        Path(orders["die once"]).touch()
        os._exit(1)
    time.sleep(orders.get("sleep", 0))
    seen = context.state.setdefault("seen", ConfigRecord({"messages": 0}))
    seen["messages"] += 1
    return Message(RecordDict({"seen": ConfigRecord(dict(seen))}), reply_to=message)
