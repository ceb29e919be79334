"""Every file in experiments/ is valid, and those in the papers' sizes run when cut short."""

from pathlib import Path

import pytest
from helpers import history, plays

from fedpersonal.config.personal import PersonalSettings
from fedpersonal.config.reading import read_experiment
from fedpersonal.datasets.files import data_folder as real_data_folder
from fedpersonal.experiments.launch import launch

FOLDER = Path(__file__).parents[2] / "experiments"
STEPS = "warm_steps", "joint_steps", "closing_steps", "pooled_steps", "selector_steps"


@pytest.mark.parametrize("path", sorted(FOLDER.rglob("*.yaml")), ids=lambda path: path.name)
def test_it_is_valid(path):
    assert read_experiment(path).cells


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "dataset"),
    [
        ("advpl-unix-full", {"training_users": 2, "window": 4, "stride": 700}),
        ("advpl-shakespeare-full", {"training_users": 2, "window": 4, "stride": 5}),
        ("advpl-shakespeare", {"training_users": 2, "window": 4}),
        ("shakespeare-paper-rates", {"training_users": 2, "unseen_users": 1, "window": 4}),
        ("cifar100-paper-rates", {"training_users": 2, "max_classes": 2, "examples_per_user": 4}),
    ],
)
def test_a_full_size_runs(name, dataset, tmp_path, request):
    path = FOLDER / f"{name}.yaml"
    whole = read_experiment(path)
    if whole.dataset.name == "shakespeare":
        folder = request.getfixturevalue("data_folder") / "shakespeare"
        folder.mkdir(parents=True)
        (folder / "pg100.txt").write_text(plays())
    elif not (real_data_folder() / whole.dataset.name).exists():
        pytest.skip(f"{whole.dataset.name} is not in the data folder")
    dataset = {"validation_users": 0, "unseen_users": 0} | dataset
    overrides = [f"dataset.{key}={value}" for key, value in dataset.items()]
    overrides += [
        "rounds=1",
        "users_per_round=1",
        "evaluation.populations=[]",
        "runtime.engine=inline",
    ]
    for method in whole.methods:
        if isinstance(method, PersonalSettings):
            overrides += [
                f"methods.{method.label}.{key}=3" for key in STEPS if hasattr(method, key)
            ]
    lines = history(launch(read_experiment(path, overrides), tmp_path / "run"))
    assert [(line["users"] > 0, line["failed"]) for line in lines] == [(True, {})] * len(
        whole.methods
    )
