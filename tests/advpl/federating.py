"""Small federations that run AdvPL and its baselines."""

from dataclasses import replace

import torch
from flwr.app import ArrayRecord
from helpers import Federation, examples, network, user

from fedpersonal import errands, protocol
from fedpersonal.config.personal import PersonalSettings
from fedpersonal.config.registry import METHODS
from fedpersonal.schema import Schema, Task

PERSONAL = [name for name, m in METHODS.items() if issubclass(m.settings, PersonalSettings)]
PERSONAL = [
    name for name in PERSONAL if name not in ("forest", "knn-per", "ngram-mix")
]  # tested apart
BORROWING = [name for name in PERSONAL if "budget" in METHODS[name].settings.model_fields]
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
        key: value for key, value in QUICK.items() if key in METHODS[method].settings.model_fields
    }


def someone(seed, rows=12):
    own = user(seed, rows, min(rows, 5), kind="lstm")
    return replace(own, validation=examples(6, 500 + seed, "lstm"))


def people(count=4):
    return {f"t{seed}": someone(seed) for seed in range(count)}


class Sharers(Federation):
    """A node that `node_configs` names by its partition is a real one, with that config."""

    def __init__(self, users=None, nodes=2, node_configs=None):
        self._node_configs = node_configs or {}
        super().__init__(users or people(), network("lstm", torch.float32), nodes, TOKENS)

    def _record(self, message, context, call_next):
        config = context.node_config
        if config["partition-id"] in self._node_configs:
            config.pop("simulated", None)
            config.update(self._node_configs[config["partition-id"]])
        return super()._record(message, context, call_next)

    def run(self, method, rounds=0, **settings):
        self.strategy = METHODS[method].load("strategies")(name=method, **quick(method) | settings)
        self.result = self.strategy.start(self.grid, ArrayRecord(self.initial), rounds)
        self.accounts, self.ledger = self.strategy.accounts, self.strategy.ledger
        return self

    def models(self):
        users = list(self.accounts)
        done = zip(users, self.strategy.export(users), strict=True)
        return {f"{name} {key}": t for name, (_, tensors) in done for key, t in tensors.items()}

    def exchanges(self, message_type):
        return [pair for pair in self.traffic if pair[0].metadata.message_type == message_type]

    def samples_sent(self):
        """Each as (owner, its tokens), read from the replies themselves."""
        sent = []
        for message, reply in self.exchanges(errands.FETCH):
            asked = protocol.read_body(message.content, errands.Errands).errands
            for at, part in protocol.by_number(protocol.read_tensors(reply.content)).items():
                rows = torch.cat([part["inputs"], part["targets"]], 1).tolist()
                sent += [(asked[at].user, tuple(row)) for row in rows]
        return sent
