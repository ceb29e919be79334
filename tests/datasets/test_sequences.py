import hashlib
import io
import tarfile

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fedpersonal.config.experiment import parse_dataset
from fedpersonal.datasets import schonlau
from fedpersonal.datasets.files import data_folder as real_data_folder
from fedpersonal.datasets.loader import load_dataset
from fedpersonal.datasets.sequences import SequenceDataset, fewest_tokens
from fedpersonal.errors import BadInputError


@given(
    window=st.integers(1, 9),
    stride=st.none() | st.integers(1, 12),
    extra=st.integers(0, 90),
    shares=st.tuples(*[st.floats(0.01, 0.99)] * 3),
    validate=st.booleans(),
    random=st.booleans(),
)
def test_no_token_is_in_two_splits(window, stride, extra, shares, validate, random):
    keys = dict(zip(("support", "test_share", "validation_share"), shares, strict=True))
    keys |= {"window": window, "stride": stride, "training_users": 1, "unseen_users": 1}
    keys |= {"split": "random"} if random and (stride or 99) > window else {}
    keys |= {"validation_share": shares[2] * validate, "scored": "every"}
    settings = parse_dataset({"name": "schonlau", **keys})
    positions = np.arange(fewest_tokens(settings) + extra)  # each token is its own position
    people = SequenceDataset({"a": positions, "b": positions}, positions, "", settings, 0)
    for index in range(2):
        own = people.load(index)
        parts = [part for part in (own.train.all, own.validation, own.held_out) if part is not None]
        assert all(torch.equal(part.inputs + 1, part.targets) and len(part) for part in parts)
        used = [set(torch.cat([p.inputs, p.targets]).flatten().tolist()) for p in parts]
        assert len(set.union(*used)) == sum(map(len, used))
        if settings.split == "in-order":
            assert sorted(used, key=min) == used and max(used[0]) < min(used[-1])


def test_overlapping_windows_are_not_split_at_random():
    with pytest.raises(BadInputError, match="would put test tokens into train rows"):
        parse_dataset({"name": "schonlau", "stride": 29, "split": "random"})


@pytest.fixture
def published(publisher, data_folder, monkeypatch):
    """Three users who type 40 commands each. The second's last 10 are someone else's."""
    folder, address = publisher
    files = {"User1": b"ls\ncd\n" * 20, "User2": b"vi\n" * 30 + b"rm\n" * 10, "User3": b"cc\n" * 40}
    with tarfile.open(folder / schonlau.ARCHIVE, "w:gz") as archive:
        for name, content in files.items():
            member = tarfile.TarInfo(f"./{name}")
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    (folder / schonlau.SUMMARY).write_text("0 0 0\n0 1 0\n")
    digest = hashlib.sha256(b"".join(files.values())).hexdigest()
    small = {"USERS": list(files), "BLOCK": 10, "CLEAN_START": 20}
    for name, value in (small | {"SITE": address, "CONTENTS_SHA256": digest}).items():
        monkeypatch.setattr(schonlau, name, value)
    return data_folder / "schonlau"


def population(**settings):
    schonlau.read.cache_clear()
    keys = {"name": "schonlau", "training_users": 3, "window": 3, **settings}
    return load_dataset(parse_dataset(keys), 0)


def test_schonlau_is_fetched_and_masquerades_can_be_dropped(published):
    def last_commands(**settings):
        people = population(**settings)
        index = [user.id for user in people.users].index("User2")
        return {schonlau.read(published)[1][at] for at in people.load(index).held_out.targets}

    assert last_commands() == {"rm"}
    assert last_commands(drop_masquerades=True) == {"vi"}


@pytest.mark.parametrize("name", ["users/User2", schonlau.SUMMARY])
def test_damage_is_named(published, name):
    population(drop_masquerades=True)
    (published / name).write_text("1\n")
    with pytest.raises(BadInputError, match="is damaged"):
        population(drop_masquerades=True)


@pytest.mark.skipif(
    not (real_data_folder() / "schonlau/users/User50").exists(),
    reason="Schonlau's commands are not in the data folder",
)
def test_the_real_commands():
    people = population(training_users=50, window=29, labels="last", split="random")
    own = people.load(0)
    assert people.schema.outputs == 856
    assert (own.train.all.inputs.shape, own.train.all.targets.shape) == ((340, 29), (340,))
    assert (len(own.validation), len(own.held_out)) == (60, 100)
    assert schonlau._typed_by_others(real_data_folder() / "schonlau", 15_000).sum() == 231 * 100
