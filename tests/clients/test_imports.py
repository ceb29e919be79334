"""A real node imports only what its own config or its own app allows."""

import importlib
import sys

import pytest
from flwr.clientapp import ClientApp
from strategies.apps import grid_of, start

from fedpersonal.errors import RunFailedError
from fedpersonal.strategies import PersonalizedStrategy

pytestmark = pytest.mark.usefixtures("made_up_flops")

SOURCE = """
from fedpersonal import Aggregator, Metric
from fedpersonal.methods import FedAvgFT

class Method(FedAvgFT): ...
class Mean(Aggregator): ...
ROWS = Metric(lambda targets, outputs: len(targets), higher_is_better=True)
"""
USES = {
    "outside:Method": lambda name: PersonalizedStrategy(name),
    "outside:ROWS": lambda name: PersonalizedStrategy("fedavg-ft", metrics=[name]),
    "outside:Mean": lambda name: PersonalizedStrategy("fedavg-ft", aggregator=name),
}
CASES = [
    *USES.items(),
    ("outside:Method", lambda name: PersonalizedStrategy({"name": "knn-per", "start": name})),
]
every_use = pytest.mark.parametrize(
    ("name", "strategy"), CASES, ids=["method", "metric", "aggregator", "start"]
)


@pytest.fixture
def real_nodes(tmp_path, monkeypatch):
    """Makes a Grid, and a list that says for each message whether its node imported the module."""
    (tmp_path / "outside.py").write_text(SOURCE)
    monkeypatch.syspath_prepend(tmp_path)
    module = importlib.import_module("outside")

    def make(config, **keywords):
        imported = []

        def as_another_process(message, context, call_next):
            context.node_config.pop("simulated", None)
            context.node_config.update(config)
            del sys.modules["outside"]
            try:
                return call_next(message, context)
            finally:
                imported.append("outside" in sys.modules)
                sys.modules["outside"] = module

        return grid_of(app=ClientApp(mods=[as_another_process]), nodes=1, **keywords), imported

    yield make
    del sys.modules["outside"]


@every_use
@pytest.mark.parametrize("others", [False, True])
def test_a_name_that_is_not_allowed_is_refused_unimported(name, strategy, others, real_nodes):
    allowed = [other for other in USES if other != name and others]
    grid, imported = real_nodes({"imports": ",".join(allowed)}, imports=allowed)
    with pytest.raises(RunFailedError, match=f"start the node with imports={name}"):
        start(strategy(name), grid)
    assert len(imported) == 2 and not any(imported)


@every_use
@pytest.mark.parametrize("by", ["config", "serve"])
def test_one_that_is_allowed_runs(name, strategy, by, real_nodes):
    config, keywords = (
        ({"imports": f"a:b, {name}"}, {}) if by == "config" else ({}, {"imports": name})
    )
    grid, imported = real_nodes(config, **keywords)
    assert start(strategy(name), grid).train_metrics_clientapp[1]["users"] == 1
    assert any(imported)
