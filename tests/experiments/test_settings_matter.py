"""No documented setting is ignored, and no setting is undocumented."""

from functools import cache
from pathlib import Path

import pytest
from helpers import BUILT_IN, FEDERATED, history, run, saved_tensors, user_rows

from fedpersonal.config.experiment import (
    DATASET_SETTINGS,
    EvaluationSettings,
    Experiment,
    RuntimeSettings,
)
from fedpersonal.config.models import ModelSettings

META = {
    "batch_size": 2,
    "epochs": 7,
    "inner_rate": 0.011,
    "loss_after_epochs": 2,
    "server_optimizer": "sgd",
    "server_rate": 0.05,
    "server_decay": True,
    "clip_norm": 1e-7,
}
MAML = META | {"order": "first-order", "adapt": "head", "learn_rates": True}
AVERAGING = {"batch_size": 2, "epochs": 7, "local_epochs": 1, "local_rate": 0.011}
AVERAGING |= {"finetune_rate": 0.0011}
OF_METHODS = {
    "local": {"batch_size": 2, "rate": 0.7, "epochs": 3, "after": "afml"},
    "fedper": AVERAGING | {"adapt": "all"},
    "fedrep": AVERAGING | {"adapt": "all", "head_epochs": 1},
    "fedbabu": AVERAGING | {"adapt": "head"},
    "ditto": AVERAGING | {"pull": 5, "personal_epochs": 0},
    "proto-maml": MAML | {"adapt": "all", "sharpness": 0.5},
    "proto-prior": {key: value for key, value in META.items() if key != "loss_after_epochs"}
    | {"inner_rate": 3, "server_decay": False, "episodes": 1, "shared_weight": 0}
    | {"jitter": 1, "mirror": True},
    "fedavg-ft": AVERAGING
    | {
        "server_rate": 0.5,
        "reptile_after": 0,
        "reptile_steps": 1,
        "reptile_rate": 0.1,
    },
    "fedper-meta": {
        "batch_size": 2,
        "order": "exact",
        "epochs": 7,
        "local_steps": 1,
        "inner_rate": 0.011,
        "outer_rate": 0.011,
        "clip_norm": 0.01,
        "probe_distance": 0.7,
    },
    "fedmaml": MAML,
    "afml": META
    | {
        "latent_kl_weight": 1,
        "weight_kl_weight": 1,
        "shift_rate": 0.1,
        "kl_reduction": "sum",
        "noise": False,
        "initial_weight_scale": 0.1,
        "initial_latent_scale": 1,
    },
}
OF_THE_REST = {
    "dataset.partition": "iid",
    "dataset.zeta": 1,
    "dataset.support": 0.6,
    "dataset.validation_share": 0.3,
    "dataset.training_users": 7,
    "dataset.validation_users": 0,
    "dataset.unseen_users": 2,
    "dataset.examples_per_user": 30,
    "dataset.seen_test_examples": 9,
    "dataset.max_classes": 2,
    "dataset.relabel": "permute",
    "dataset.augment": False,
    "dataset.lazy": True,
    "dataset.concentration": 0.01,
    "model.name": "vgg",
    "model.size": "full",
    "model.shallow": True,
    "model.latent": 3,
    "model.hidden": 3,
    "model.channels": [4],
    "model.convolutions": 2,
    "rounds": 3,
    "users_per_round": 2,
    "quorum": 1,
    "failure_rate": 0.4,
    "evaluation.refit": True,
    "seeds": 1,
    "evaluation.every": 1,
    "evaluation.epochs": 3,
    "evaluation.metrics": "log-loss",
    "evaluation.populations": ["seen"],
    "save_personal_models": ["unseen"],
}
NEEDS = {
    "methods.local.after": "methods=[afml, local]",
    "methods.proto-prior.batch_size": "methods.proto-prior.inner_rate=3",
    "quorum": "failure_rate=0.3",
    "evaluation.refit": "dataset.validation_share=0.3",
    "methods.fedavg-ft.reptile_steps": "methods.fedavg-ft.reptile_after=1",
    "methods.fedavg-ft.reptile_rate": "methods.fedavg-ft.reptile_after=1",
    "dataset.concentration": "dataset.partition=dirichlet",
    "model.size": "model={}",
    "model.shallow": "model={}",
    "model.channels": "model.name=vgg",
    "model.convolutions": "model.name=vgg",
}
CHANGES = [
    *(
        (method, f"methods.{method}.{key}", value)
        for method, changes in OF_METHODS.items()
        for key, value in changes.items()
    ),
    *(("fedavg-ft", key, value) for key, value in OF_THE_REST.items()),
    ("fedper", "model.head", "classifier.2"),
]


@pytest.fixture(scope="module")
def outcome(tmp_path_factory):
    @cache
    def of(*overrides):
        folder = run(tmp_path_factory.mktemp("run"), "rounds=2", *overrides)
        return (
            [(row["examples"], row["value"]) for row in user_rows(folder)],
            [line["validation"] for line in history(folder)],
            [tensor.numpy().tobytes() for tensor in saved_tensors(folder).values()],
        )

    return of


def cases():
    """A setting that several methods have is exhaustive for all but the first."""
    names = [key.replace(f".{method}.", ".") for method, key, _ in CHANGES]
    for at, change in enumerate(CHANGES):
        marks = [pytest.mark.exhaustive] * (names[at] in names[:at])
        yield pytest.param(*change, id=change[1], marks=marks)


@pytest.mark.parametrize(("method", "key", "value"), list(cases()))
def test_a_setting_changes_the_result(outcome, method, key, value):
    base = [f"methods=[{{name: {method}}}]", *filter(None, [NEEDS.get(key)])]
    assert outcome(*base, f"{key}={value}") != outcome(*base)


def test_no_setting_is_left_out_above():
    for name in [*FEDERATED, "local"]:
        assert {*OF_METHODS[name], "name", "label"} == set(type(BUILT_IN[name]).model_fields)
    sections = {
        "dataset": DATASET_SETTINGS["digits"],
        "model": ModelSettings,
        "evaluation": EvaluationSettings,
    }
    keys = {f"{section}.{key}" for section, kind in sections.items() for key in kind.model_fields}
    assert keys - {key for _, key, _ in CHANGES} == {
        "dataset.name",
        "model.layers",
        "model.adapter",
        "model.rank",
        "model.target_modules",
        "model.context",
        "model.revision",
        "model.image_size",
        "evaluation.against",
    }  # tested apart


def test_every_setting_is_documented():
    page = (Path(__file__).parents[2] / "docs/settings.md").read_text()
    kinds = [
        Experiment,
        EvaluationSettings,
        RuntimeSettings,
        ModelSettings,
        *DATASET_SETTINGS.values(),
    ]
    kinds += map(type, BUILT_IN.values())
    assert [key for kind in kinds for key in kind.model_fields if f"`{key}`" not in page] == []
