"""Under privacy, a user's split follows from its own rows."""

import json

import pandas as pd
import pytest

from fedpersonal.config.own import OwnSettings
from fedpersonal.datasets.own import load, reading_anew, split_source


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


@pytest.mark.parametrize("unit", ["user", "row"])
def test_rows_without_a_group_are_not_split_by_their_places(unit):
    def train_rows(rows):
        keys = {"user": "u", "label": "y", "group": "g", "privacy_unit": unit}
        with reading_anew(rows):
            own = split_source(OwnSettings(path="<DataFrame>", **keys), 0)[1]["b"]
        return set(rows.x.iloc[own.train])

    rows = pd.DataFrame({"u": ["a"] + ["b"] * 40, "x": range(41), "y": 1, "g": ""})
    assert train_rows(rows) == train_rows(rows[1:])


def test_one_train_row_does_not_change_its_users_role(tmp_path):
    def train_rows(name, trained):
        for part, sizes in (("train", {"a": 9} | trained), ("test", {"b": 30})):
            users = {
                user: {"x": [[at, size] for at in range(size)], "y": [1] * size}
                for user, size in sizes.items()
            }
            (folder := tmp_path / name / part).mkdir(parents=True)
            (folder / "all.json").write_text(json.dumps({"user_data": users}))
        keys = {"name": "own", "path": str(tmp_path / name), "privacy_unit": "row"}
        own = split_source(OwnSettings.parse(keys, "dataset"), 0)[1]["b"]
        return own.role, len(own.train)

    (role, more), (other, fewer) = train_rows("with", {"b": 1}), train_rows("without", {})
    assert role == other and more - fewer in (0, 1)


def test_the_codebook_does_not_show_that_one_user_has_a_fraction(tmp_path):
    def codebook(last):
        (file := tmp_path / f"{last}.csv").write_text(f"u,x,y\na,1,0\na,2,1\nb,{last},1\n")
        keys = {"path": str(file), "user": "u", "label": "y", "privacy_unit": "user"}
        declared = {"x": {"low": 0, "high": 9}, "y": [0, 1]}
        return load(OwnSettings.parse(keys | {"declared": declared}, "dataset"), 0).codebook

    assert codebook(3) == codebook(3.5)
