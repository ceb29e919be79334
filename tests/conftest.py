import os

import pytest
import torch
from hypothesis import settings

pytest.register_assert_rewrite("helpers", "experiments.running")
os.environ.update(FLWR_TELEMETRY_ENABLED="0", FLWR_DISABLE_UPDATE_CHECK="1")
torch.set_num_threads(1)

settings.register_profile("seeded", derandomize=True, max_examples=25, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Under xdist, a file's tests stay together, since they share fixtures.

    The slow ones come first and all go to one worker, so that no two servers contend for a port.
    """
    items.sort(key=lambda item: not item.get_closest_marker("slow"))
    for item in items:
        group = "slow" if item.get_closest_marker("slow") else item.path.stem
        item.add_marker(pytest.mark.xdist_group(group))


@pytest.fixture
def data_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("FEDPERSONAL_DATA", str(tmp_path / "data"))
    return tmp_path / "data"


@pytest.fixture
def made_up_flops(monkeypatch):
    """Counting a new network's FLOPs takes far longer than a few tiny rounds."""
    probe = "fedpersonal.clients.flops.UpdateCost._probe"
    monkeypatch.setattr(probe, lambda self, rows, support, query: support + 3 * query)
