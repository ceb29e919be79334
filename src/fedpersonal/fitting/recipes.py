"""The short list of methods that `fit` tries, sized by the data and never by a score."""

from collections.abc import Sequence
from dataclasses import replace
from statistics import median
from typing import Any, NamedTuple

from fedpersonal.config.experiment import Experiment, parse_dataset
from fedpersonal.config.files import overridden, parse_experiment, parse_yaml
from fedpersonal.config.keys import method_label
from fedpersonal.config.models import ModelSettings
from fedpersonal.config.own import OwnSettings
from fedpersonal.datasets.own import load
from fedpersonal.errors import BadInputError
from fedpersonal.fitting.adapters import (
    adapted_model,
    inputs_for_adapter,
    keys_for_model,
    with_adapters,
)
from fedpersonal.methods.base import Method, SGDMethod
from fedpersonal.privacy.settings import PrivacySettings
from fedpersonal.records import SELECTED
from fedpersonal.schema import Role, Schema, Task, UserInfo
from fedpersonal.settings import listed

SHARED, LOCAL = "shared", "local"
# The labels that only the recipe with networks has.
OF_NETWORKS = "fine-tuned", "ngram", "ngram-mix"
# About how many rows a method passes through its network, over all users and epochs.
ROWS_TO_TRAIN = {"table": 4_000_000, "tokens": 1_000_000, "images": 300_000}
DEFAULT_EPOCHS, MAX_EPOCHS = 5, 60
# Beyond so many users, a forest for each would take most of the time and of the disk.
MANY_USERS = 200
# The same for a Gaussian process. With fewer train rows, it is little more than the user's mean.
MAX_GP_USERS, MIN_GP_ROWS = 1000, 20
# The sums of `boosting` and of `mixed` grow with the classes.
MAX_BOOSTED_CLASSES, MAX_MIXED_CLASSES = 30, 100
# What `fit` asks of the data beyond what an experiment does.
INPUTS = {"ngrams": True, "calendar": True, "lags": 3}
COUNTED_WINDOW, ADAPTERS_BATCH = 64, 16
# What a private fit takes each user's train rows to be, and the rounds of its network.
SUPPOSED_ROWS, PRIVATE_ROUNDS = 100, 30

Keys = dict[str, Any]


class Outline(NamedTuple):
    """All that a recipe knows of the data: as much as a server may."""

    kind: str
    schema: Schema
    users: Sequence[UserInfo]


def plan(dataset: Keys, overrides: Sequence[str], first_release: bool = False) -> Experiment:
    """With `first_release`, as 207e003 planned it, so that its fits can be resumed and repaired."""

    def outline_of(keys: Keys) -> Outline:
        data = load(own_settings(keys), first_seed(overrides))
        return Outline(data.book.kind, data.schema, data.users)

    networks = first_release or names_networks(overrides)
    outline = outline_of(dataset_keys(dataset, overrides, networks, "table", first_release))
    networks |= needs_networks(outline)
    keys = dataset_keys(dataset, overrides, networks, outline.kind, first_release)
    if not any(user.validation_rows for user in outline.users):
        raise BadInputError(f"{keys['path']}: no user has three labelled rows; is --user right?")
    return experiment_for(outline_of(keys), keys, overrides, networks, first_release)


def first_seed(overrides: Sequence[str]) -> int:
    seed = listed(overridden({}, _starting("seeds", overrides)).get("seeds", 0))[:1]
    return seed[0] if seed and type(seed[0]) is int else 0


def privacy_of(overrides: Sequence[str]) -> PrivacySettings:
    """A fit is of real people's data, so its noise has no seed unless that is asked for."""
    given = overridden({}, _starting("privacy", overrides)).get("privacy", {})
    privacy = PrivacySettings.parse(given, "privacy")
    unseeded = privacy.epsilon and "seeded" not in given
    return privacy.model_copy(update={"seeded": False}) if unseeded else privacy


def as_planned(users: Sequence[UserInfo], privacy: PrivacySettings) -> Sequence[UserInfo]:
    """Under an epsilon, settings that followed the numbers of rows would tell them."""
    if not privacy.epsilon:
        return users
    return [replace(user, train_rows=SUPPOSED_ROWS) for user in users]


def private_rounds(users: Sequence[UserInfo], privacy: PrivacySettings) -> Keys:
    """Each round costs, and a larger sum hides a user better."""
    return {"rounds": PRIVATE_ROUNDS, "users_per_round": len(users)} if privacy.epsilon else {}


def with_selected(
    dataset: Keys, overrides: Sequence[str], selected: Keys, privacy: PrivacySettings
) -> tuple[Keys, list[str]]:
    """With what private selection has found, which includes all that the settings declared."""
    kept = [each for each in overrides if not (selected and _starting("dataset.declared", [each]))]
    return dataset | selected, [*kept, f"privacy.schema_share={privacy.schema_share or 0}"]


def dataset_keys(
    dataset: Keys, overrides: Sequence[str], networks: bool, kind: str, first_release: bool = False
) -> Keys:
    counted = kind == "tokens" and not networks
    usual = INPUTS | ({"window": COUNTED_WINDOW} if counted else {"sparse": not networks})
    usual |= inputs_for_adapter(overrides, kind)
    given = {"dataset": {"name": "own", **({} if first_release else usual), **dataset}}
    keys = dict(overridden(given, _starting("dataset", overrides))["dataset"])
    model = overridden({}, _starting("model", overrides)).get("model")
    model = {"name": model} if isinstance(model, str) else model
    if isinstance(model, dict) and "name" in model:
        keys |= keys_for_model(ModelSettings.parse(model, "model"), keys.get("encoder"))
    unit = privacy_of(overrides).unit
    return keys | ({"privacy_unit": unit} if unit else {})


def names_networks(overrides: Sequence[str]) -> bool:
    """Whether the settings speak of a network, or of keys that the floors have only as networks."""
    privacy = privacy_of(overrides)
    with_sums = _with_sums("table", privacy) + _with_sums("tokens", privacy) + _with_heads()
    for override in overrides:
        key = override.partition("=")[0].strip()
        if key.partition(".")[0] == "model":
            return True
        if key == "methods":
            named = listed(parse_yaml(override.partition("=")[2], f"--set {override}"))
            others = (given for given in named if given not in (SHARED, LOCAL))
            if any(given in OF_NETWORKS or Method.resolve(given).uses_network for given in others):
                return True
        elif (label := method_label(key)) in (SHARED, LOCAL, *OF_NETWORKS):
            kinds = (type(Method.resolve(m)) for m in with_sums if m["label"] == label)
            if not any(key.split(".")[-1] in kind.model_fields for kind in kinds):
                return True
            if key.split(".")[-1] in ("rate", "batch_size"):  # networks had these first
                return True
    return False


def needs_networks(outline: Outline) -> bool:
    many = outline.kind == "table" and outline.schema.outputs > MAX_MIXED_CLASSES
    return many or outline.kind == "images"


def experiment_for(
    outline: Outline,
    dataset: Keys,
    overrides: Sequence[str],
    networks: bool,
    first_release: bool = False,
) -> Experiment:
    privacy = privacy_of(overrides)
    outline = outline._replace(users=as_planned(outline.users, privacy))
    usual = _with_networks(outline) if networks else _with_sums(outline.kind, privacy)
    if outline.kind == "images" and dataset.get("encoder") and not names_networks(overrides):
        usual = _with_heads()
    if networks and not (first_release or needs_networks(outline)) and outline.kind == "table":
        usual += (
            [{"name": "mixed", "label": "mixed"}]
            if privacy.epsilon
            else _with_sums("table", privacy)[2:-1]
        )
    settings = _settings(outline, networks, first_release)
    if adapted_model(overrides):
        own = with_adapters(outline.users, ADAPTERS_BATCH)
        settings |= own | {"evaluation": settings["evaluation"] | own["evaluation"]}
        usual = own["methods"]
    if networks:
        settings |= private_rounds(outline.users, privacy)
    labels = {method_label(each.partition("=")[0].strip()) for each in overrides}
    methods = [m for m in usual if m["label"] in labels or first_release or _suits(m, outline)]
    keys = overridden({**settings, "dataset": dataset, "methods": methods}, overrides)
    keys["privacy"] = privacy.model_dump(exclude_unset=True)
    keys["methods"] = listed(keys["methods"])
    named = [m.get("label") or m.get("name") if isinstance(m, dict) else m for m in keys["methods"]]
    floors = [m for m in usual if m["label"] in (SHARED, LOCAL) and m["label"] not in named]
    keys["methods"] = list(map(_adapting, [*floors, *keys["methods"]]))
    if isinstance(keys["evaluation"], dict):
        keys["evaluation"]["against"] = [SHARED, LOCAL]
    experiment = parse_experiment(keys)
    _check(experiment)
    return experiment


def _starting(key: str, overrides: Sequence[str]) -> list[str]:
    return [each for each in overrides if each.strip().startswith(key)]


def own_settings(dataset: Keys) -> OwnSettings:
    if not isinstance(settings := parse_dataset(dataset), OwnSettings):
        raise BadInputError(
            "dataset.name: `fit` is for your own data; use `run` for a built-in set"
        )
    if settings.validation_users or settings.unseen_users or not settings.validation_share:
        raise BadInputError(
            "dataset: `fit` chooses on each user's validation rows, so it needs a "
            "`validation_share`, and no `validation_users` or `unseen_users`"
        )
    return settings


def _adapting(given: Any) -> Any:
    """A method that is only named is judged after it has adapted."""
    method = Method.resolve(given)
    if isinstance(method, SGDMethod) and method.epochs is None:
        return method.model_dump(exclude_unset=True) | {"epochs": DEFAULT_EPOCHS}
    return given


def _check(experiment: Experiment) -> None:
    shared = next(method for method in experiment.methods if method.label == SHARED)
    if experiment.sweep:
        raise BadInputError("sweep: `fit` does not sweep; list a method twice, each with a `label`")
    if any(method.label == SELECTED for method in experiment.methods) or not (
        shared.federated or shared.shrinks
    ):
        raise BadInputError(f"methods: `{SHARED}` must be federated, and none may be `{SELECTED}`")
    if "seen" not in experiment.evaluation.populations:
        raise BadInputError("evaluation.populations: `fit` scores its users, who are `seen`")


def _settings(outline: Outline, networks: bool, first_release: bool) -> Keys:
    populations = ["seen"] + ["unseen"] * any(user.role is Role.UNSEEN for user in outline.users)
    evaluation = {"every": 20, "epochs": [0], "populations": populations, "refit": True}
    if not first_release and outline.schema.task is not Task.REGRESSION:
        evaluation["metrics"] = ["log-loss", "accuracy"]
    return {
        "rounds": 200,
        "users_per_round": 10 if outline.kind == "images" else 20,
        "max_weight_ratio": None,
        "evaluation": evaluation,
        "runtime": {"engine": "inline", "stack_users": networks},
    }


def _suits(method: Keys, outline: Outline) -> bool:
    schema, rows = outline.schema, median(user.train_rows for user in outline.users)
    if method["name"] == "boosting":
        return schema.dense_width > 0 and schema.outputs <= MAX_BOOSTED_CLASSES
    if method["name"] == "gp":
        return schema.dense_width > 0 and len(outline.users) <= MAX_GP_USERS and rows >= MIN_GP_ROWS
    return method["name"] != "forest" or needs_networks(outline)


def _with_sums(kind: str, privacy: PrivacySettings) -> list[Keys]:
    if privacy.epsilon:
        return _with_private_sums(kind, privacy)
    if kind == "tokens":
        return [
            {"name": "context-mixing", "label": SHARED, "own_counts": False},
            {"name": "ngram-cache", "label": LOCAL},
            {"name": "context-mixing", "label": "context-mixing", "after": SHARED},
        ]
    return [
        {"name": "mixed", "label": SHARED, "effects": False},
        {"name": "ridge", "label": LOCAL},
        {"name": "mixed", "label": "mixed"},
        {"name": "boosting", "label": "boosting"},
        {"name": "gp", "label": "gp"},
        {"name": "forest", "label": "forest"},  # only if a setting speaks of it
    ]


def _with_private_sums(kind: str, privacy: PrivacySettings) -> list[Keys]:
    """The shared part is paid for once, and serves both the floor and the personal models."""
    if kind == "tokens":
        return [
            {"name": "private-counts", "label": SHARED, "own_counts": False},
            {"name": "ngram-cache", "label": LOCAL},
            {"name": "private-counts", "label": "private-counts", "after": SHARED},
        ]
    variances = {"variance_steps": 0} if privacy.unit == "row" else {}
    return [
        {"name": "mixed", "label": SHARED, "effects": False},
        {"name": "ridge", "label": LOCAL},
        {"name": "mixed", "label": "mixed", "after": SHARED, **variances},
        {"name": "forest", "label": "forest"},  # only if a setting speaks of it
    ]


def _with_heads() -> list[Keys]:
    """For the embeddings of images."""
    return [
        {"name": "lda", "label": SHARED, "own_rows": False},
        {"name": "class-means", "label": LOCAL},
        {"name": "lda", "label": "lda", "after": SHARED},
    ]


def _with_networks(outline: Outline) -> list[Keys]:
    kind, schema, users = outline
    rows = sum(user.train_rows for user in users)
    epochs = min(max(ROWS_TO_TRAIN[kind] // rows, 2), MAX_EPOCHS)
    # Squared error has no bound on its gradient, and bends more than cross-entropy.
    rate = 0.01 if schema.task is Task.REGRESSION else 0.5 if kind == "tokens" else 0.1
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
