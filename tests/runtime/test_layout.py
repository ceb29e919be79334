import pytest

from fedpersonal.config.experiment import RuntimeSettings
from fedpersonal.errors import BadInputError
from fedpersonal.runtime.layout import Processors, plan_layout


def plan(cpus=8, gpus=0, cohort=10, can_fork=True, earlier="", **runtime):
    processors = Processors(cpus, gpus, "there are", can_fork)
    return plan_layout(RuntimeSettings.parse(runtime), cohort, processors, earlier)


@pytest.mark.parametrize(
    ("given", "engine"),
    [
        ({}, "processes"),
        ({"nodes": 300}, "processes"),
        ({"cpus": 1}, "inline"),
        ({"cohort": 1}, "inline"),
        ({"workers": 1}, "inline"),
        ({"threads": 8}, "inline"),
        ({"gpus": 1}, "inline"),
        ({"threads": 2}, "ray"),
        ({"can_fork": False}, "ray"),
        ({"address": "auto", "workers": 1}, "ray"),
        ({"gpus": 2}, "ray"),
        ({"gpus": 1, "workers": 2}, "ray"),
        ({"gpus": 1, "gpus_per_worker": 1}, "ray"),
        ({"gpus": 1, "device": "cpu"}, "ray"),
        ({"earlier": "ray"}, "ray"),
        ({"earlier": "ray", "cpus": 1}, "ray"),
        ({"earlier": "inline"}, "inline"),
        ({"earlier": "inline", "workers": 2}, "processes"),
        ({"earlier": "processes", "can_fork": False}, "ray"),
        ({"earlier": "flower"}, "processes"),
        ({"earlier": "ray", "engine": "inline"}, "inline"),
    ],
)
def test_the_engine_follows_from_the_settings_the_machine_and_the_resumed_run(given, engine):
    assert plan(**given).engine == engine


@pytest.mark.parametrize(
    ("given", "workers", "nodes", "share"),
    [
        ({}, 8, 8, 0),
        ({"cpus": 64}, 10, 10, 0),
        ({"cpus": 400, "cohort": 100}, 100, 100, 0),
        ({"threads": 3}, 2, 2, 0),
        ({"nodes": 3}, 3, 3, 0),
        ({"nodes": 200, "workers": 2}, 2, 200, 0),
        ({"engine": "inline", "gpus": 1}, 1, 1, 0),
        ({"gpus": 2}, 2, 2, 1),
        ({"gpus": 2, "workers": 5}, 5, 5, 0.33),
        ({"gpus": 2, "gpus_per_worker": 0.5}, 4, 4, 0.5),
        ({"gpus": 2, "device": "cpu"}, 8, 8, 0),
    ],
)
def test_workers_fit_the_machine_and_the_work(given, workers, nodes, share):
    layout = plan(**given)
    assert (layout.workers, layout.nodes, layout.gpus_per_worker) == (workers, nodes, share)


def test_the_count_is_shown():
    assert "8 Ray workers" in str(plan(engine="ray"))
    assert "8 forked workers" in str(plan())


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"workers": 9}, "the 8 CPUs"),
        ({"workers": 3, "threads": 3}, "the 8 CPUs"),
        ({"device": "cuda"}, "no CUDA device"),
        ({"gpus_per_worker": 0.5}, "not on a GPU"),
        ({"gpus": 1, "gpus_per_worker": 0.5, "workers": 3}, "room for 2"),
        ({"engine": "inline", "workers": 2}, "has no workers"),
        ({"engine": "inline", "address": "auto"}, "has no workers"),
        ({"engine": "processes", "address": "auto"}, "names a Ray cluster"),
        ({"engine": "processes", "threads": 2}, "one thread in each worker"),
        ({"engine": "processes", "gpus": 1}, "without a GPU"),
        ({"cpus": 0}, "the 0 CPUs"),
    ],
)
def test_what_does_not_fit_is_refused(given, message):
    with pytest.raises(BadInputError, match=message):
        plan(**given)
