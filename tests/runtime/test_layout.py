import joblib
import pytest
import torch

from fedpersonal.config.experiment import RuntimeSettings
from fedpersonal.errors import BadInputError
from fedpersonal.runtime.layout import plan_layout


@pytest.fixture
def plan(monkeypatch):
    def on_machine(cpus=8, gpus=0, cohort=10, **runtime):
        monkeypatch.setattr(joblib, "cpu_count", lambda: cpus)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: gpus > 0)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
        return plan_layout(RuntimeSettings(**runtime), cohort)

    return on_machine


@pytest.mark.parametrize(
    ("given", "workers", "nodes", "share"),
    [
        ({}, 8, 8, 0),
        ({"cpus": 64}, 10, 10, 0),
        ({"threads": 3}, 2, 2, 0),
        ({"nodes": 3}, 3, 3, 0),
        ({"nodes": 200, "workers": 2}, 2, 200, 0),
        ({"engine": "inline", "gpus": 1}, 1, 1, 0),
        ({"gpus": 2, "workers": 5}, 5, 5, 0.33),
        ({"gpus": 2, "gpus_per_worker": 0.5}, 4, 4, 0.5),
        ({"gpus": 2, "device": "cpu"}, 8, 8, 0),
    ],
)
def test_workers_fit_the_machine_and_the_work(plan, given, workers, nodes, share):
    layout = plan(**given)
    assert (layout.workers, layout.nodes, layout.gpus_per_worker) == (workers, nodes, share)


def test_the_count_is_shown(plan):
    assert "8 Ray workers" in str(plan())


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"workers": 9}, "the 8 CPUs"),
        ({"workers": 3, "threads": 3}, "the 8 CPUs"),
        ({"device": "cuda"}, "no CUDA device"),
        ({"gpus_per_worker": 0.5}, "not on a GPU"),
        ({"gpus": 1, "gpus_per_worker": 0.5, "workers": 3}, "room for 2"),
        ({"engine": "inline", "workers": 2}, "has no workers"),
    ],
)
def test_what_does_not_fit_is_refused(plan, given, message):
    with pytest.raises(BadInputError, match=message):
        plan(**given)
