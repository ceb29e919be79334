import pytest
from pretrained import tiny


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
