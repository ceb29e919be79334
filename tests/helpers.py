"""Small federations and experiments, made of the real parts."""

import csv
import json
import sqlite3
from collections import OrderedDict
from contextlib import closing, nullcontext
from dataclasses import replace
from unittest.mock import patch

import pytest
import torch
from flwr.app import ArrayRecord
from flwr.clientapp import ClientApp
from torch import nn

from fedpersonal import protocol
from fedpersonal.clients.handlers import add_handlers
from fedpersonal.clients.node import Node
from fedpersonal.config.files import read_experiment
from fedpersonal.core.examples import Examples, TrainRows
from fedpersonal.core.inputs import blank_row
from fedpersonal.core.learner import Learner
from fedpersonal.core.network import Network
from fedpersonal.core.stacking import Stacking
from fedpersonal.datasets.users import User
from fedpersonal.experiments import runner
from fedpersonal.experiments.launch import launch
from fedpersonal.methods import Call, Client, Method
from fedpersonal.models.factory import build_network
from fedpersonal.registry import METHODS
from fedpersonal.runtime.inline import InlineGrid
from fedpersonal.schema import Role, Schema, Task, UserInfo
from fedpersonal.storage import deserialized, load_tensors
from fedpersonal.strategies import PersonalizedStrategy
from fedpersonal.strategies.schedule import Schedule

# Those for adapters refuse the networks here, and have tests of their own.
BUILT_IN = {name: Method.resolve(name) for name in METHODS.built_in if "lora" not in name}
FEDERATED = [name for name, method in BUILT_IN.items() if method.federated and method.uses_network]
OF_THE_PAPER = ["fedavg-ft", "fedmaml", "fedper-meta", "afml"]
VARIANTS = [
    *((name, {}) for name in FEDERATED),
    ("fedavg-ft", {"reptile_after": 0}),
    ("fedmaml", {"order": "first-order"}),
    ("fedmaml", {"adapt": "head"}),
    ("fedmaml", {"learn_rates": True}),
    ("fedmaml", {"learn_rates": True, "adapt": "head"}),
    ("proto-maml", {"adapt": "all"}),
    ("fedper-meta", {"order": "exact"}),
    ("fedper-meta", {"order": "first-order"}),
]

DEVICES = [
    "cpu",
    pytest.param(
        "cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
    ),
]

SCHEMAS = {
    "mlp": Schema(Task.CLASSIFICATION, (4,), 3),
    "vgg": Schema(Task.CLASSIFICATION, (1, 4, 4), 3),
    "lstm": Schema(Task.NEXT_TOKEN, (5,), 6),
}

TINY = [
    "dataset={name: digits, training_users: 12, validation_users: 4, unseen_users: 5,"
    " examples_per_user: 20}",
    # Gentle rates: bold ones amplify rounding within a few rounds.
    "methods=[{name: fedavg-ft, local_rate: 0.03}, {name: fedmaml, inner_rate: 0.05},"
    " {name: fedper-meta, inner_rate: 0.03, outer_rate: 0.05}, afml, {name: local, epochs: 8}]",
    "model={latent: 8, hidden: 12}",
    "rounds=4",
    "users_per_round=4",
    "evaluation={every: 2, epochs: [0, 1, 2]}",
    "runtime={engine: inline}",
]


def matrix(cases, usual):
    """Parameters, of which those that are not `usual` run only under `make test-all`."""
    rows = [case if isinstance(case, tuple) else (case,) for case in cases]
    return [pytest.param(*row, marks=[] if usual(*row) else pytest.mark.exhaustive) for row in rows]


def network(kind="mlp", dtype=torch.float64):
    widths = {"channels": [4, 16], "convolutions": 1} if kind == "vgg" else {}
    model = build_network(SCHEMAS[kind], 0, kind, latent=5, hidden=7, **widths).to(dtype)
    # The last layer starts at zero, which would hide every gradient below it.
    nn.init.normal_(
        model.classifier[-1].weight, std=0.3, generator=torch.Generator().manual_seed(0)
    )
    return model


def split_network(*encoder_layers):
    """A network of the tests' own, for SCHEMAS["mlp"]."""
    torch.manual_seed(0)
    encoder = nn.Sequential(nn.Linear(4, 5), *encoder_layers, nn.Tanh())
    return nn.Sequential(OrderedDict(encoder=encoder, classifier=nn.Linear(5, 3))).double()


def examples(count, seed=0, kind="mlp", dtype=torch.float64):
    schema, generator = SCHEMAS[kind], torch.Generator().manual_seed(seed)
    shape = (count, *schema.input_shape)
    if schema.task is Task.NEXT_TOKEN:
        return Examples(*torch.randint(schema.outputs, (2, *shape), generator=generator))
    inputs = torch.randn(shape, generator=generator, dtype=dtype)
    return Examples(inputs, torch.randint(schema.outputs, (count,), generator=generator))


def token_rows(stream, window):
    """A row for each token, with zeros before the first."""
    return Examples(nn.functional.pad(stream, (window, 0)).unfold(0, window, 1)[:-1], stream)


def user(seed, rows=12, support=5, **kind):
    return User(TrainRows(examples(rows, seed, **kind), support), examples(8, 1000 + seed, **kind))


def unequal_users(kind="mlp"):
    shapes = [(7, 2), (13, 7), (8, 3), (14, 2), (10, 9)]
    return {
        f"{role}{seed}": replace(
            user(seed + 10 * (role == "v"), rows, support, kind=kind),
            held_out=examples(rows - 3, 50 + seed, kind),
        )
        for role in "tv"
        for seed, (rows, support) in enumerate(shapes)
    }


def with_other_held_out_rows(someone):
    rows = someone.held_out
    return replace(someone, held_out=Examples(-rows.inputs, (rows.targets + 1) % 3))


def learner_of(model, kind="mlp", device="cpu"):
    """`kind` is a key of SCHEMAS, or a Schema."""
    schema = SCHEMAS.get(kind, kind)
    return Learner(Network(model.to(device), blank_row(schema).to(device)), schema.task)


def client_of(learner, weights, rows, kind="mlp", generator=None, **more):
    """What a method sees of one user, with its own working copy of `weights`."""
    weights, generator = learner.working_copy(weights), generator or torch.Generator()
    return Client(learner, weights, rows, generator, SCHEMAS.get(kind, kind), **{"round": 1} | more)


def strategy_of(method, **settings):
    schedule = {key: settings.pop(key) for key in Schedule.model_fields if key in settings}
    return PersonalizedStrategy({"name": method, **settings}, **schedule)


def task_of(message):
    if message.metadata.message_type == protocol.REGISTER:
        return protocol.REGISTER
    return protocol.read_body(message.content, protocol.Request).task


class Federation:
    """Users whose id starts with `v` are validation users, with `u` unseen, and others train."""

    def __init__(
        self, users=None, model=None, nodes=2, schema=SCHEMAS["mlp"], device="cpu", stack=None
    ):
        self.users = users or {f"t{seed}": user(seed) for seed in range(4)} | {"v0": user(9)}
        self.model = model or network()
        self.initial = {name: tensor.clone() for name, tensor in self.model.state_dict().items()}
        roles = {"v": Role.VALIDATION, "u": Role.UNSEEN}
        infos = [
            UserInfo(
                name,
                roles.get(name[0], Role.TRAINING),
                len(own.train.all),
                len(own.validation or ()),
            )
            for name, own in self.users.items()
        ]
        learner = learner_of(self.model, schema, device)
        self.stacking = Stacking.one_by_one("as the test asks")
        if stack:  # the kind of device whose rule decides
            self.stacking = Stacking.choose(learner, stack, always=True)

        def open_node(context, config):
            at = context.node_config["partition-id"]
            users = lambda: infos[at::nodes], self.users.__getitem__
            return Node(at, nodes, *users, learner.network, self.stacking, schema)

        self.traffic = []
        self.app = ClientApp(mods=[self._record])
        add_handlers(self.app, open_node)
        self.grid = InlineGrid(self.app, nodes)

    def _record(self, message, context, call_next):
        reply = call_next(message, context)
        self.traffic.append((message, reply))
        return reply

    def start(self, method, rounds=1, evaluate_fn=None, **settings):
        """Through Flower's own loop."""
        self.strategy = strategy_of(method, **settings)
        initial = ArrayRecord(self.initial)
        self.result = self.strategy.start(self.grid, initial, rounds, evaluate_fn=evaluate_fn)
        return dict(self.result.arrays.to_torch_state_dict())

    def exchanges(self, task):
        """The messages of one task, each with its reply."""
        return [pair for pair in self.traffic if task_of(pair[0]) == task]

    def exported(self, weights, name, epochs=2, server_round=1):
        shared, call = self.strategy.shared_tensors(weights), self.strategy.federation.call
        (result,) = call(protocol.EXPORT, [Call(name)], shared, epochs=[epochs], round=server_round)
        return result.tensors


def assert_same(first, second, tolerance=0.0):
    assert first.keys() == second.keys()
    torch.testing.assert_close(first, second, rtol=0, atol=tolerance)


def distance(first, second):
    return max(float((first[name] - second[name]).abs().max()) for name in first)


def run(out, *overrides, report=False, **arguments):
    """The report would be most of a tiny run's time."""
    with nullcontext() if report else patch.object(runner, "write_report"):
        return launch(read_experiment(None, [*TINY, *overrides]), out, **arguments)


def as_flags(overrides):
    return [word for override in overrides for word in ("--set", override)]


def user_rows(folder):
    with (folder / "users.csv").open(encoding="utf-8") as file:
        return list(csv.DictReader(file))


def history(folder, without=("seconds",)):
    """Whole lines only, since a run may be writing the next."""
    lines = map(json.loads, (folder / "history.jsonl").read_text().split("\n")[:-1])
    return [{key: value for key, value in line.items() if key not in without} for line in lines]


def manifest(folder):
    return json.loads((folder / "run.json").read_text())


def saved_tensors(folder, part="models"):
    files = {path: load_tensors(path, "")[0] for path in (folder / part).rglob("*.safetensors")}
    for path in (folder / part).glob("*.sqlite"):
        with closing(sqlite3.connect(path)) as database:
            rows = database.execute("SELECT user, state FROM states")
            files |= {path / user: deserialized(state) for user, state in rows}
    return {
        f"{path.relative_to(folder)}:{name}": tensor
        for path in sorted(files)
        for name, tensor in files[path].items()
    }


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def plays(roles=("ANNA", "BORIS", "CLEO", "DIRK")):
    """A file in Project Gutenberg's layout, in which each role says a few lines."""
    speeches = "".join(f"{role}.\n{f'I am {role.lower()}, and say so. ' * 4}\n\n" for role in roles)
    return (
        f"  Contents\n\n  A PLAY\n\n\nA PLAY\n\nACT I\n\nSCENE I. A room\n\n{speeches}*** END OF IT"
    )
