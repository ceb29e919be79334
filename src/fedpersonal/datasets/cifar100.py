"""CIFAR-100, in its publisher's binary layout."""

import hashlib
import tarfile
from functools import lru_cache
from pathlib import Path

import numpy as np

from fedpersonal.config.datasets import ImageSettings
from fedpersonal.datasets.files import damaged, data_folder, download, preparing
from fedpersonal.datasets.images import ImagePopulation, ImageSet

URL = "https://www.cs.toronto.edu/~kriz/cifar-100-binary.tar.gz"
ARCHIVE_SHA256 = "58a81ae192c23a4be8b1804d68e518ed807d710a4eb253b1f2a199162a40d8ec"
# Of the records in sorted order, so that a copy in another order is as good.
RECORDS_SHA256 = {
    "train.bin": "e087818905fce27ff63616d8f344858809aab7e66060ba0e155a3bb18453ec1e",
    "test.bin": "b8278c7d1bf36d32ce3e9f2a02eb2c80c9458dcf9a15571d082434cc68f5f5ce",
}
UNPACKED = "cifar-100-binary"
RECORD_BYTES = 2 + 3 * 32 * 32


def load(settings: ImageSettings, seed: int) -> ImagePopulation:
    return ImagePopulation(read(data_folder() / "cifar100"), settings, seed)


@lru_cache(maxsize=1)
def read(folder: Path) -> ImageSet:
    paths = [folder / UNPACKED / name for name in RECORDS_SHA256]
    if not all(path.exists() for path in paths):
        with preparing(folder):
            _unpack(folder, [path for path in paths if not path.exists()])
    (train, train_hash), (test, test_hash) = map(_verified_records, paths)
    records = np.concatenate([train, test])
    return ImageSet(
        pixels=records[:, 2:].reshape(-1, 3, 32, 32),
        labels=records[:, 1].copy(),
        is_test=np.arange(len(records)) >= len(train),
        classes=100,
        white=255,
        mirror_keeps_label=True,
        validation_share=0.1,
        data_hash=hashlib.sha256((train_hash + test_hash).encode()).hexdigest(),
    )


def _unpack(folder: Path, missing: list[Path]) -> None:
    archive = folder / f"{UNPACKED}.tar.gz"
    for path in missing:
        download(URL, archive, ARCHIVE_SHA256)
        with archive.open("rb") as file:
            if hashlib.file_digest(file, "sha256").hexdigest() != ARCHIVE_SHA256:
                raise damaged(archive, "its checksum is wrong")
        with tarfile.open(archive) as members:
            member = members.extractfile(f"{UNPACKED}/{path.name}")
            assert member is not None
            content = member.read()
        path.parent.mkdir(exist_ok=True)
        # What came out of the publisher's verified archive is right by definition.
        _note_of(path).write_text(_sorted_records(content)[1])
        partial = path.with_suffix(".partial")
        partial.write_bytes(content)
        partial.replace(path)


def _verified_records(path: Path) -> tuple[np.ndarray, str]:
    try:
        content = path.read_bytes()
    except OSError as error:
        raise damaged(path, f"it cannot be read ({error.strerror})") from None
    if not content or len(content) % RECORD_BYTES:
        raise damaged(path, f"{len(content):,} bytes are not whole records of {RECORD_BYTES:,}")
    records, digest = _sorted_records(content)
    note = _note_of(path)
    if digest != RECORDS_SHA256[path.name] and not (note.exists() and note.read_text() == digest):
        raise damaged(path, "its checksum is wrong")
    return records, digest


def _sorted_records(content: bytes) -> tuple[np.ndarray, str]:
    whole = np.frombuffer(content, f"V{RECORD_BYTES}")
    records = whole[whole.argsort()].view(np.uint8).reshape(-1, RECORD_BYTES)
    return records, hashlib.sha256(records.data).hexdigest()


def _note_of(path: Path) -> Path:
    return path.with_suffix(".sha256")
