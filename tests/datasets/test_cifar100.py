import hashlib
import io
import tarfile

import numpy as np
import pytest

from fedpersonal.config.experiment import parse_dataset
from fedpersonal.datasets import cifar100
from fedpersonal.datasets.files import data_folder as real_data_folder
from fedpersonal.datasets.loader import load_dataset
from fedpersonal.errors import BadInputError


def records(count, seed):
    rows = np.random.default_rng(seed).integers(256, size=(count, 3074), dtype=np.uint8)
    rows[:, 1] = np.arange(count) % 100
    rows[:, 0] = rows[:, 1] // 5
    return rows


def read(data_folder):
    cifar100.read.cache_clear()
    return cifar100.read(data_folder / "cifar100")


@pytest.fixture
def archive(publisher, monkeypatch):
    folder, address = publisher
    path = folder / "cifar-100-binary.tar.gz"
    with tarfile.open(path, "w:gz") as members:
        for name, rows in {"train.bin": records(200, 0), "test.bin": records(100, 1)}.items():
            member = tarfile.TarInfo(f"cifar-100-binary/{name}")
            member.size = rows.size
            members.addfile(member, io.BytesIO(rows.tobytes()))
    monkeypatch.setattr(cifar100, "URL", f"{address}/{path.name}")
    monkeypatch.setattr(cifar100, "ARCHIVE_SHA256", hashlib.sha256(path.read_bytes()).hexdigest())
    return path


def test_it_is_downloaded_once_and_then_read_offline(archive, data_folder):
    images = read(data_folder)
    assert images.pixels.shape == (300, 3, 32, 32)
    assert images.is_test.tolist() == [False] * 200 + [True] * 100
    assert images.labels[200:].tolist() == list(range(100))
    assert images.pixels[np.array([3, 207])][1, 1, 0, 1] == records(100, 1)[7, 2 + 1024 + 1]
    archive.unlink()
    (data_folder / "cifar100" / archive.name).unlink()
    assert read(data_folder).data_hash == images.data_hash


def test_a_copy_in_another_order_is_the_same_data(archive, data_folder):
    first = read(data_folder).pixels[np.arange(300)]
    (data_folder / "cifar100/cifar-100-binary/train.bin").write_bytes(
        records(200, 0)[::-1].tobytes()
    )
    assert np.array_equal(read(data_folder).pixels[np.arange(300)], first)


@pytest.mark.parametrize(
    ("damage", "symptom"),
    [
        (lambda content: content[:-1], "not whole records"),
        (lambda content: b"", "not whole records"),
        (lambda content: content[:-3074], "checksum"),
        (lambda content: content[:-1] + bytes([content[-1] ^ 1]), "checksum"),
    ],
)
def test_damage_is_named_and_the_remedy_works(archive, data_folder, damage, symptom):
    whole = read(data_folder)
    path = data_folder / "cifar100/cifar-100-binary/test.bin"
    path.write_bytes(damaged := damage(path.read_bytes()))
    with pytest.raises(BadInputError, match=f"test.bin is damaged: .*{symptom}.*delete it"):
        read(data_folder)
    assert path.read_bytes() == damaged
    path.unlink()
    assert read(data_folder).data_hash == whole.data_hash


@pytest.mark.parametrize("published", [None, b"something else"])
def test_a_failed_download_says_which_file_to_put_where(archive, data_folder, published):
    good = archive.read_bytes()
    archive.write_bytes(published) if published else archive.unlink()
    target = data_folder / "cifar100" / archive.name
    with pytest.raises(BadInputError, match=f"{target} is missing.*fetch {cifar100.URL}"):
        read(data_folder)
    assert not target.exists()
    target.write_bytes(b"the wrong file")
    with pytest.raises(BadInputError, match=f"{target} is damaged"):
        read(data_folder)
    target.write_bytes(good)
    assert len(read(data_folder).labels) == 300


@pytest.mark.skipif(
    not (real_data_folder() / "cifar100/cifar-100-binary/train.bin").exists(),
    reason="CIFAR-100 is not in the data folder",
)
def test_the_real_set():
    people = load_dataset(parse_dataset("cifar100"), 0)
    images = cifar100.read(real_data_folder() / "cifar100")
    assert set(np.bincount(images.labels[~images.is_test])) == {500}
    assert len(people.users) == 500 + 100 + 100
    seen, unseen = people.load(0), people.load(699)
    assert (len(seen.train.support), len(seen.train.query), len(seen.held_out)) == (20, 80, 25)
    assert (len(unseen.train.all), len(unseen.held_out)) == (20, 80)
