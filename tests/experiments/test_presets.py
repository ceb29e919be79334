"""Every file in experiments/ is valid, and those in the papers' sizes run when cut short."""

from pathlib import Path

import pytest
from helpers import history, plays

from fedpersonal.config.files import read_experiment
from fedpersonal.datasets.files import data_folder as real_data_folder
from fedpersonal.experiments.launch import launch
from fedpersonal.experiments.runner import run_trials

FOLDER = Path(__file__).parents[2] / "experiments"
STEPS = "warm_steps", "joint_steps", "closing_steps", "pooled_steps", "selector_steps"
CUT_SHORT = {
    "schonlau": {"window": 4, "stride": 700},
    "shakespeare": {"window": 4, "stride": 5},
    "cifar100": {"max_classes": 2, "examples_per_user": 4},
}


@pytest.mark.parametrize("path", sorted(FOLDER.rglob("*.yaml")), ids=lambda path: path.name)
def test_it_is_valid(path):
    assert read_experiment(path).trials


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "path", sorted(FOLDER.glob("paper-size/*.yaml")), ids=lambda path: path.name
)
def test_a_full_size_runs(path, tmp_path, request):
    whole = read_experiment(path)
    dataset = {"training_users": 2} | CUT_SHORT[whole.dataset.name]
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
        "seeds=0",
        *(f"{key}={values[0]}" for key, values in whole.sweep.items()),
        "users_per_round=1",
        "evaluation.populations=[]",
        "runtime.engine=inline",
    ]
    for method in whole.methods:
        overrides += [f"methods.{method.label}.{key}=3" for key in STEPS if hasattr(method, key)]
    lines = history(launch(read_experiment(path, overrides), tmp_path / "run", work=run_trials))
    assert [(line["users"] > 0, line["failed"]) for line in lines] == [(True, {})] * len(
        whole.methods
    )
