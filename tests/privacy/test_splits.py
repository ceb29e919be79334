"""Under privacy, a user's split follows from its own rows."""

import json

from fedpersonal.config.own import OwnSettings
from fedpersonal.datasets.own import split_source


def test_another_users_test_file_leaves_a_users_train_rows_alone(tmp_path):
    def train_rows(name, tested):
        for part, users in (("train", "ab"), ("test", tested)):
            rows = {"x": [[at, 1] for at in range(20)], "y": [0, 1] * 10}
            (folder := tmp_path / name / part).mkdir(parents=True)
            (folder / "all.json").write_text(json.dumps({"user_data": dict.fromkeys(users, rows)}))
        keys = {"name": "own", "path": str(tmp_path / name), "privacy_unit": "user"}
        own = split_source(OwnSettings.parse(keys, "dataset"), 0)[1]["a"]
        return (own.train - own.train.min()).tolist(), len(own.held_out)

    assert train_rows("with", "bc") == train_rows("without", "c")
