"""The short list of methods that `fit` tries, sized by the data and never by a score."""

from collections.abc import Sequence
from typing import Any

from fedpersonal.config.experiment import Experiment, parse_dataset
from fedpersonal.config.files import overridden, parse_experiment
from fedpersonal.config.own import OwnSettings
from fedpersonal.datasets.own import load
from fedpersonal.datasets.own.dataset import OwnDataset
from fedpersonal.errors import BadInputError
from fedpersonal.methods.base import Method, SGDMethod
from fedpersonal.records import SELECTED
from fedpersonal.schema import Role, Task
from fedpersonal.settings import listed

SHARED, LOCAL = "shared", "local"
# About how many rows a method passes through its network, over all users and epochs.
ROWS_TO_TRAIN = {"table": 4_000_000, "tokens": 1_000_000, "images": 300_000}
DEFAULT_EPOCHS, MAX_EPOCHS = 5, 60
# Beyond so many users, a forest for each would take most of the time and of the disk.
MANY_USERS = 200


def plan(dataset: dict[str, Any], overrides: Sequence[str]) -> Experiment:
    of_data = [each for each in overrides if each.strip().startswith(("dataset", "seeds"))]
    given = overridden({"dataset": {"name": "own", **dataset}}, of_data)
    settings, seed = parse_dataset(given["dataset"]), listed(given.get("seeds", 0))[:1]
    if not isinstance(settings, OwnSettings):
        raise BadInputError(
            "dataset.name: `fit` is for your own data; use `run` for a built-in set"
        )
    if settings.validation_users or settings.unseen_users or not settings.validation_share:
        raise BadInputError(
            "dataset: `fit` chooses on each user's validation rows, so it needs a "
            "`validation_share`, and no `validation_users` or `unseen_users`"
        )
    data = load(settings, seed[0] if seed and type(seed[0]) is int else 0)
    if not any(user.validation_rows for user in data.users):
        raise BadInputError(f"{settings.path}: no user has three labelled rows; is --user right?")
    usual, methods = _settings(data), _methods(data)
    keys = overridden({**usual, "dataset": given["dataset"], "methods": methods}, overrides)
    named = [m.get("label") or m.get("name") if isinstance(m, dict) else m for m in keys["methods"]]
    floors = [
        m for m in _methods(data) if m["label"] in (SHARED, LOCAL) and m["label"] not in named
    ]
    keys["methods"] = [*floors, *keys["methods"]]
    keys["methods"] = list(map(_adapting, keys["methods"]))
    if isinstance(keys["evaluation"], dict):
        keys["evaluation"]["against"] = [SHARED, LOCAL]
    experiment = parse_experiment(keys)
    _check(experiment)
    return experiment


def _adapting(given: Any) -> Any:
    """A method that is only named is judged after it has adapted."""
    method = Method.resolve(given)
    if isinstance(method, SGDMethod) and method.epochs is None:
        return method.model_dump(exclude_unset=True) | {"epochs": DEFAULT_EPOCHS}
    return given


def _check(experiment: Experiment) -> None:
    labels = {method.label: method for method in experiment.methods}
    if experiment.sweep:
        raise BadInputError("sweep: `fit` does not sweep; list a method twice, each with a `label`")
    if SELECTED in labels or not labels[SHARED].federated:
        raise BadInputError(f"methods: `{SHARED}` must be federated, and none may be `{SELECTED}`")
    if "seen" not in experiment.evaluation.populations:
        raise BadInputError("evaluation.populations: `fit` scores its users, who are `seen`")


def _settings(data: OwnDataset) -> dict[str, Any]:
    populations = ["seen"] + ["unseen"] * any(user.role is Role.UNSEEN for user in data.users)
    return {
        "rounds": 200,
        "users_per_round": 10 if data.book.kind == "images" else 20,
        "max_weight_ratio": None,
        "evaluation": {"every": 20, "epochs": [0], "populations": populations, "refit": True},
        "runtime": {"engine": "inline"},
    }


def _methods(data: OwnDataset) -> list[dict[str, Any]]:
    kind, users = data.book.kind, data.users
    rows = sum(user.train_rows for user in users)
    epochs = min(max(ROWS_TO_TRAIN[kind] // rows, 2), MAX_EPOCHS)
    # Squared error has no bound on its gradient, and bends more than cross-entropy.
    rate = 0.01 if data.schema.task is Task.REGRESSION else 0.5 if kind == "tokens" else 0.1
    batch = {"batch_size": 64 if kind == "tokens" else 32}
    steps = {"table": 3, "tokens": 4, "images": 1}[kind]
    reptile = {"reptile_after": 0, "reptile_steps": steps, "local_rate": rate / 10}
    reptile["reptile_rate"] = 0.003 if kind == "images" else 0.01
    tuning = {"after": SHARED, "rate": rate / 2, "epochs": max(epochs // 3, 1)}
    methods = [
        {"name": "fedavg-ft", "label": SHARED, "epochs": 0, **batch, **reptile},
        {"name": "local", "label": "fine-tuned", **batch, **tuning},
        {"name": "local", "label": LOCAL, "rate": rate, "epochs": epochs, **batch},
    ]
    if kind == "table":
        trees = 100 if len(users) <= MANY_USERS else 25
        methods.append({"name": "forest", "label": "forest", "trees": trees})
    if kind == "tokens":
        methods.append({"name": "ngram", "label": "ngram", "pooled_weight": 0.0})
        methods.append({"name": "ngram-mix", "label": "ngram-mix", "after": SHARED})
    return methods
