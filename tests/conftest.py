import os

import pytest
import torch
from hypothesis import settings

os.environ.update(FLWR_TELEMETRY_ENABLED="0", FLWR_DISABLE_UPDATE_CHECK="1")
torch.set_num_threads(1)

settings.register_profile("seeded", derandomize=True, max_examples=25, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture
def data_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("FEDPERSONAL_DATA", str(tmp_path / "data"))
    return tmp_path / "data"
