"""Small federations that run AdvPL and its baselines."""

from dataclasses import replace

import torch
from flwr.app import ArrayRecord
from helpers import BUILT_IN, Federation, examples, network, strategy_of, user

from fedpersonal import protocol
from fedpersonal.methods import Call
from fedpersonal.schema import Schema, Task

TESTED_APART = "context-mixing", "forest", "knn-per", "nearest", "ngram-cache", "ngram-mix"
TESTED_APART += "boosting", "class-means", "gp", "mixed", "private-counts", "ridge"
PERSONAL = [name for name, m in BUILT_IN.items() if not m.by_epochs and name not in TESTED_APART]
BORROWING = [name for name in PERSONAL if "budget" in type(BUILT_IN[name]).model_fields]
SHARING = [name for name in PERSONAL if name != "pl"]
QUICK = {
    "warm_steps": 2,
    "joint_steps": 4,
    "closing_steps": 2,
    "pooled_steps": 4,
    "selector_steps": 6,
    "code": 4,
    "autoencoder_width": 8,
    "budget": 12,
    "threshold": 0,
}
TOKENS = Schema(Task.NEXT_TOKEN, (5,), 6)


def quick(method):
    return {
        key: value for key, value in QUICK.items() if key in type(BUILT_IN[method]).model_fields
    }


def someone(seed, rows=12):
    own = user(seed, rows, min(rows, 5), kind="lstm")
    return replace(own, validation=examples(6, 500 + seed, "lstm"))


def people(count=4):
    return {f"t{seed}": someone(seed) for seed in range(count)}


class Sharers(Federation):
    """A node that `node_configs` names by its partition is a real one, with that config."""

    def __init__(self, users=None, nodes=2, node_configs=None, schema=TOKENS):
        self._node_configs = node_configs or {}
        super().__init__(users or people(), network("lstm", torch.float32), nodes, schema)

    def _record(self, message, context, call_next):
        config = context.node_config
        if config["partition-id"] in self._node_configs:
            config.pop("simulated", None)
            config.update(self._node_configs[config["partition-id"]])
        return super()._record(message, context, call_next)

    def run(self, method, rounds=0, **settings):
        self.strategy = strategy_of(method, **quick(method) | settings)
        self.result = self.strategy.start(self.grid, ArrayRecord(self.initial), rounds)
        self.server = self.strategy.federation
        self.records, self.ledger = self.server.progress.accounts, self.server.ledger
        self.shared = dict(self.result.arrays.to_torch_state_dict())
        if self.strategy.method.uses_network:
            self.shared = self.strategy.shared_tensors(self.shared)
        return self

    def models(self):
        calls = list(map(Call, self.records))
        results = self.server.call(protocol.EXPORT, calls, self.shared, epochs=[0])
        return {
            f"{call.user} {name}": tensor
            for call, result in zip(calls, results, strict=True)
            for name, tensor in result.tensors.items()
        }

    def tested(self, *users):
        """Each user's result on its test rows."""
        return list(self.strategy.evaluate(users, self.shared, [0]).values())

    def samples_sent(self):
        """Each as (owner, its tokens), read from the replies themselves."""
        sent = []
        for message, reply in self.exchanges(protocol.FETCH):
            asked = protocol.read_body(message.content, protocol.Request).users
            for at, part in protocol.by_number(protocol.read_tensors(reply.content)).items():
                rows = torch.cat([part["inputs"], part["targets"]], 1).tolist()
                sent += [(asked[at], tuple(row)) for row in rows]
        return sent
