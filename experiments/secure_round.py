"""What a secure round gives when nodes drop out, and what it costs. It prints Markdown."""

import argparse
import logging
import time
from collections.abc import Collection

import numpy as np
import torch
from flwr.app import ArrayRecord, Context, Error, Message
from flwr.clientapp import ClientApp
from flwr.clientapp.typing import ClientAppCallable
from flwr.common.constant import ErrorCode
from scipy import stats
from torch import nn

from fedpersonal import protocol
from fedpersonal.clients import UserData, serve
from fedpersonal.runtime.inline import InlineGrid
from fedpersonal.secure_sums import wire
from fedpersonal.strategies import FedAvgFT

STEPS = "keys", "share", "mask", "unmask"
INPUTS, CLASSES = 999, 100


def step_of(message: Message) -> str:
    if protocol.holds(message.content, wire.SumRequest):
        return protocol.read_body(message.content, wire.SumRequest).step.step
    return "keys" if protocol.holds(message.content, protocol.Request) else "register"


class Round:
    """One of FedAvg, with a user on each node. Those that are `gone` fall silent at a step."""

    def __init__(self, nodes: int, secure: bool, gone: Collection[int] = (), at: str = "") -> None:
        self._gone, self._at, self.masked = gone, at, b""
        torch.manual_seed(0)
        # Dropouts are tried in double precision, so that the fixed point is the only rounding.
        network = nn.Linear(INPUTS, CLASSES).to(torch.float64 if at else torch.float32)
        serve(app := ClientApp(mods=[self._mod]), network, self._rows)
        strategy = FedAvgFT(
            users_per_round=nodes, evaluate_every=0, quorum=0, privacy={"secure_sums": secure}
        )
        started = time.process_time()
        result = strategy.start(InlineGrid(app, nodes), ArrayRecord(network.state_dict()), 1)
        self.seconds, self.metrics = (
            time.process_time() - started,
            result.train_metrics_clientapp[1],
        )
        self.weights = result.arrays.to_numpy_ndarrays()

    @staticmethod
    def _rows(context: Context) -> UserData:
        count = 10 + int(context.node_config["partition-id"])
        random = torch.Generator().manual_seed(count)
        inputs = torch.randn(count, INPUTS, generator=random)
        return UserData(train=(inputs, torch.randint(CLASSES, (count,), generator=random)))

    def _mod(self, message: Message, context: Context, call_next: ClientAppCallable) -> Message:
        step = step_of(message)
        if step == self._at and context.node_config["partition-id"] in self._gone:
            return Message(Error(ErrorCode.NODE_UNAVAILABLE), reply_to=message)
        reply = call_next(message, context)
        if step == "mask":
            self.masked = reply.content.array_records["arrays"]["masked"].data
        return reply


def dropouts() -> None:
    print("| Silent from step | 3 of 9 nodes: those who count | Largest error | 4 of 9 nodes |")
    print("| --- | --- | --- | --- |")
    for at in STEPS:
        secure = Round(9, True, {0, 4, 8}, at)
        plain = Round(9, False, () if at == "unmask" else {0, 4, 8}, "keys")
        pairs = zip(secure.weights, plain.weights, strict=True)
        error = max(np.abs(found - wanted).max() for found, wanted in pairs)
        fewer = "applied" if Round(9, True, {0, 1, 4, 8}, at).metrics["applied"] else "abandoned"
        print(f"| {at} | {secure.metrics['users']} | {error:.1e} | {fewer} |", flush=True)
    test = stats.chisquare(np.bincount(np.frombuffer(secure.masked, np.uint8), minlength=256))
    print(f"\nChi-squared on a node's {len(secure.masked):,} masked bytes: p = {test.pvalue:.2f}\n")


def costs(counts: list[int]) -> None:
    print("| Nodes | CPU seconds, plain | Secure | kB from a node, plain | Secure |")
    print("| --- | --- | --- | --- | --- |")
    for nodes in counts:
        both = Round(nodes, False), Round(nodes, True)
        seconds = (f"{own.seconds:.2f}" for own in both)
        sizes = (f"{own.metrics['message_bytes_up'] / nodes / 1000:.0f}" for own in both)
        print(f"| {nodes} | {' | '.join([*seconds, *sizes])} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("nodes", type=int, nargs="*", default=[3, 10, 30, 100])
    counts = parser.parse_args().nodes
    logging.disable()
    torch.set_num_threads(1)
    dropouts()
    costs(counts)


if __name__ == "__main__":
    main()
