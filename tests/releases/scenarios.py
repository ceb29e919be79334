"""The runs that the fixtures hold, so that a release and today's code run the same ones."""

import json
import random
from pathlib import Path
from unittest.mock import patch

import numpy as np
from PIL import Image

from fedpersonal.client_app import app
from fedpersonal.config.files import read_experiment
from fedpersonal.experiments.folder import RunFolder
from fedpersonal.experiments.launch import launch
from fedpersonal.experiments.runner import run_experiment
from fedpersonal.runtime.inline import InlineGrid

STAGES = {"warm_steps": 2, "joint_steps": 4, "closing_steps": 2}
BORROWING = STAGES | {"budget": 12}
SELECTING = BORROWING | {"selector_steps": 6, "code": 4, "autoencoder_width": 8}
COMMON = [
    "rounds=4",
    "users_per_round=4",
    "evaluation={every: 2, epochs: [0, 1, 2]}",
    "runtime={engine: inline, device: cpu}",
    "save_personal_models=[unseen]",
]
DIGITS = [
    *COMMON,
    "dataset={name: digits, training_users: 6, validation_users: 3, unseen_users: 1, zeta: 1,"
    " examples_per_user: 20, validation_share: 0.2}",
    "model={latent: 4, hidden: 6}",
]
# Gentle rates, because bold ones amplify another processor's rounding within a few rounds.
GENTLE = {"local_rate": 0.03, "finetune_rate": 0.03}
RUNS = {
    "digits": [
        *DIGITS,
        "methods="
        + str(
            [
                {"name": "fedavg-ft", **GENTLE},
                {"name": "fedavg-ft", "label": "reptile", "reptile_after": 2, **GENTLE},
                {"name": "fedmaml", "inner_rate": 0.05},
                {"name": "fedmaml", "label": "meta-sgd", "learn_rates": True, "adapt": "head"},
                {"name": "fedper-meta", "inner_rate": 0.03, "outer_rate": 0.05},
                {"name": "afml", "inner_rate": 0.05},
                *({"name": name, **GENTLE} for name in ("fedper", "fedrep", "fedbabu", "ditto")),
                {"name": "knn-per", "start": {"name": "fedavg-ft", **GENTLE}},
                {"name": "proto-maml"},
                {"name": "proto-prior", "jitter": 1},
                {"name": "local", "epochs": 3, "rate": 0.03},
                {"name": "local", "label": "after", "epochs": 2, "after": "afml"},
                {"name": "advpl", **SELECTING},
                {"name": "advpl", "label": "useful", "usefulness": True, **SELECTING},
                {"name": "advpl-paper", "threshold": 0, **SELECTING},
                {"name": "pl", **STAGES},
                *({"name": name, **BORROWING} for name in ("pl-rand", "pl-euc", "pl-cos")),
                *({"name": name, **SELECTING} for name in ("pl-sim", "pl-multi")),
                {"name": "global", "pooled_steps": 4},
                {"name": "global-ft", "pooled_steps": 4, "closing_steps": 2},
                {"name": "forest", "trees": 3},
            ]
        ),
    ],
    "tokens": [
        *COMMON,
        "dataset={name: own, path: data/histories, unseen_users: 1, window: 5}",
        "model={name: recurrent, latent: 6, hidden: 4}",
        "evaluation.refit=true",
        "methods="
        + str(
            [
                {"name": "fedavg-ft", **GENTLE},
                {"name": "fedmaml", "inner_rate": 0.05},
                {"name": "advpl", "after": "fedavg-ft", **SELECTING},
                {"name": "ngram"},
                {"name": "ngram-mix", "after": "fedavg-ft"},
            ]
        ),
    ],
    "waves": [
        *COMMON,
        "dataset={name: sinusoid, training_users: 6, validation_users: 3, unseen_users: 1}",
        "model={latent: 4, hidden: 6}",
        "methods=[{name: fedmaml, inner_rate: 0.01}, {name: local, rate: 0.01, epochs: 2}]",
    ],
}
# By name: the methods, and the file after whose n-th writing the run stops.
STOPPED = {
    "in-rounds": ([{"name": "fedper", **GENTLE}, {"name": "afml"}], "000-fedper.safetensors", 1),
    "with-optimizer": ([{"name": "afml"}], "000-afml.safetensors", 1),
    "among-users": ([{"name": "advpl", **SELECTING}], "000-advpl.users.safetensors", 3),
}
ON_NODES = [{"name": "ditto", **GENTLE}, {"name": "advpl", **SELECTING}]
SMALL_FIT = {"rounds": 4, "evaluation.every": 2, "users_per_round": 3, "runtime.device": "cpu"}
TABLE = {"user": "person", "label": "answer"}
FITS = {
    "classes": ("classes.csv", TABLE, {"model": "mlp", "methods.forest.trees": 3}),
    "quantity": ("quantity.csv", TABLE, {"model": "mlp", "methods.forest.trees": 3}),
    "histories": ("histories", {}, {"model": {"name": "recurrent", "latent": 6, "hidden": 4}}),
    "photos": ("photos", {}, {"dataset.image_size": 4, "model": {"name": "mlp", "hidden": 6}}),
    "leaf": ("leaf.json", {}, {"model": "mlp"}),
    "frozen": ("classes.csv", TABLE, {"model": "releases.networks:partly_frozen"}),
}


class Stop(BaseException):
    pass


def run(out, settings):
    return launch(read_experiment(None, settings), Path(out))


def with_methods(methods):
    return [*DIGITS, f"methods={methods}"]


def until_written(name, times, work):
    """Stops `work` as a kill would, right after a file has been replaced so many times."""
    replace, left = Path.replace, [times]

    def replacing(partial, path):
        if left[0]:
            replace(partial, path)
            left[0] -= Path(path).name == name
        if not left[0]:
            raise Stop

    with patch.object(Path, "replace", replacing):
        try:
            work()
        except Stop:
            return
    raise AssertionError(f"{name} was not written {times} times")


def on_nodes(federation, out):
    """As on SuperNodes, nothing but the disk lasts from one message to the next."""
    grid = InlineGrid(app, 2)
    deliver = grid.deliver

    def afresh(message):
        context = grid._host.context(message.metadata.dst_node_id)
        shard = Path(federation, f"node-{context.node_id - 2}", "shard.safetensors")
        context.state.clear()
        context.node_config.clear()
        context.node_config.update({"shard": str(shard), "share-samples": 999})
        return deliver(message)

    grid.deliver = afresh
    experiment = read_experiment(Path(federation, "server/app/experiment.yaml"))
    with RunFolder.open(Path(out).absolute(), experiment) as folder, folder.running({}):
        run_experiment(experiment, folder, grid)


def write_data(folder, users):
    """Invented rows of each kind that `fit` reads."""
    chance, classes, quantity, leaf = random.Random(len(users)), [], [], {}
    for place, user in enumerate(users):
        sizes = [round(chance.uniform(1, 2), 2) for _ in range(15)]
        for size in sizes:
            row = f"{user},{size},{chance.choice(['Köln', 'Paris', ''])}"
            classes.append(f"{row},{'tall' if size > 1.3 + place / 10 else 'short'}\n")
            quantity.append(f"{row},{50 + 20 * size + place + chance.random():.2f}\n")
        leaf[user] = {"x": [[size, 1 / size] for size in sizes], "y": [int(s > 1.5) for s in sizes]}
        commands = chance.choices(["ls", "cd", "make", "git", "vi"], [5, 3, 1 + place, 2, 1], k=40)
        (folder / "histories").mkdir(parents=True, exist_ok=True)
        (folder / "histories" / f"{user}.txt").write_text("\n".join(commands) + "\n")
        for shade, label in ((60, "dark"), (190, "light")):
            (images := folder / "photos" / user / label).mkdir(parents=True)
            for number in range(4):
                pixels = [shade + chance.randrange(-60, 60) for _ in range(16)]
                Image.fromarray(np.uint8(pixels).reshape(4, 4)).save(images / f"{number}.png")
    for name, rows in (("classes.csv", classes), ("quantity.csv", quantity)):
        (folder / name).write_text("person,size,city,answer\n" + "".join(rows), "utf-8")
    content = {"users": users, "num_samples": [15] * len(users), "user_data": leaf}
    (folder / "leaf.json").write_text(json.dumps(content))
