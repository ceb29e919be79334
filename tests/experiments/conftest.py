import pytest
from helpers import plays


@pytest.fixture
def text(data_folder):
    """The settings for a few short plays."""
    (data_folder / "shakespeare").mkdir(parents=True)
    (data_folder / "shakespeare/pg100.txt").write_text(plays())
    users = "training_users: 3, validation_users: 0, unseen_users: 1, validation_share: 0.2"
    return [
        f"dataset={{name: shakespeare, partition: natural, {users}, window: 4, stride: 2}}",
        "users_per_round=2",
    ]
