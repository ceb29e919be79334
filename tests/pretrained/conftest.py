import pytest
from pretrained import tiny

from fedpersonal.pretrained.encoders import Encoder


@pytest.fixture(autouse=True)
def own_cache(data_folder):
    """No test reads or writes the machine's own embeddings."""


@pytest.fixture(scope="session")
def images(tmp_path_factory):
    return tiny.image_model(tmp_path_factory.mktemp("images"))


@pytest.fixture(scope="session")
def language(tmp_path_factory):
    return tiny.language_model(tmp_path_factory.mktemp("language"))


@pytest.fixture(scope="session")
def texts(tmp_path_factory):
    return tiny.text_model(tmp_path_factory.mktemp("texts"))


@pytest.fixture
def embedded(monkeypatch):
    """The images and texts that have gone through an encoder."""
    seen, embed = [], Encoder.embed

    def counting(encoder, rows, *device):
        rows = list(rows)
        seen.extend(row if isinstance(row, str) else row.tobytes() for row in rows)
        return embed(encoder, rows, *device)

    monkeypatch.setattr(Encoder, "embed", counting)
    return seen
