"""CIFAR-100, in its publisher's binary layout."""

import hashlib
import tarfile
from functools import lru_cache
from pathlib import Path

import numpy as np

from fedpersonal.config.datasets import ImageSettings
from fedpersonal.datasets.files import damaged, data_folder, download, preparing
from fedpersonal.datasets.images import ImageDataset, ImageSet
from fedpersonal.storage import replace_file

URL = "https://www.cs.toronto.edu/~kriz/cifar-100-binary.tar.gz"
ARCHIVE_SHA256 = "58a81ae192c23a4be8b1804d68e518ed807d710a4eb253b1f2a199162a40d8ec"
# Of the records in sorted order, so that a copy in another order is as good.
RECORDS_SHA256 = {
    "train.bin": "e087818905fce27ff63616d8f344858809aab7e66060ba0e155a3bb18453ec1e",
    "test.bin": "b8278c7d1bf36d32ce3e9f2a02eb2c80c9458dcf9a15571d082434cc68f5f5ce",
}
UNPACKED = "cifar-100-binary"
FILES = f"cifar100/{UNPACKED}/*.sha256", f"cifar100/{UNPACKED}/t*.bin"
RECORD_BYTES = 2 + 3 * 32 * 32


def load(settings: ImageSettings, seed: int) -> ImageDataset:
    return ImageDataset(read(data_folder() / "cifar100"), settings, seed)


@lru_cache(maxsize=1)
def read(folder: Path) -> ImageSet:
    paths = [folder / UNPACKED / name for name in RECORDS_SHA256]
    if not all(path.exists() for path in paths):
        with preparing(folder):
            _unpack(folder, [path for path in paths if not path.exists()])
    train, test = map(_verified_records, paths)
    labels = np.concatenate([part.records[part.order, 1] for part in (train, test)])
    return ImageSet(
        pixels=_MappedPixels(train, test),
        labels=labels,
        is_test=np.arange(len(labels)) >= len(train.order),
        classes=100,
        white=255,
        mirror_keeps_label=True,
        validation_share=0.1,
        data_hash=hashlib.sha256((train.digest + test.digest).encode()).hexdigest(),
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
        _note_of(path).write_text(_SortedRecords(np.frombuffer(content, np.uint8)).digest)
        replace_file(path, content)


class _SortedRecords:
    def __init__(self, content: np.ndarray) -> None:
        self.records = content.reshape(-1, RECORD_BYTES)
        self.order = content.view(f"V{RECORD_BYTES}").argsort()
        digest = hashlib.sha256()
        for record in self.order:
            digest.update(self.records[record])
        self.digest = digest.hexdigest()


class _MappedPixels:
    """Both files as one array. They are mapped, so all workers share one copy in memory."""

    def __init__(self, train: _SortedRecords, test: _SortedRecords) -> None:
        self._train, self._test = train, test
        self.shape = (len(train.order) + len(test.order), 3, 32, 32)

    def __getitem__(self, images: np.ndarray) -> np.ndarray:
        train, test, found = self._train, self._test, np.empty((len(images), 3 * 32 * 32), np.uint8)
        is_test = images >= len(train.order)
        found[~is_test] = train.records[train.order[images[~is_test]], 2:]
        found[is_test] = test.records[test.order[images[is_test] - len(train.order)], 2:]
        return found.reshape(-1, *self.shape[1:])


def _verified_records(path: Path) -> _SortedRecords:
    try:
        size = path.stat().st_size
        if not size or size % RECORD_BYTES:
            raise damaged(path, f"{size:,} bytes are not whole records of {RECORD_BYTES:,}")
        found = _SortedRecords(np.asarray(np.memmap(path, np.uint8, "r")))
    except OSError as error:
        raise damaged(path, f"it cannot be read ({error.strerror})") from None
    note = _note_of(path)
    if found.digest not in (RECORDS_SHA256[path.name], note.exists() and note.read_text()):
        raise damaged(path, "its checksum is wrong")
    return found


def _note_of(path: Path) -> Path:
    return path.with_suffix(".sha256")
