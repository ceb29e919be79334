"""Someone's own data: a table, a folder with a file for each user, images, or LEAF's JSON."""

from collections.abc import Callable
from functools import lru_cache
from pathlib import Path

from fedpersonal.config.own import OwnSettings
from fedpersonal.datasets.own.codebook import Codebook
from fedpersonal.datasets.own.dataset import OwnDataset
from fedpersonal.datasets.own.files import IMAGES, TABLES, files_under, hash_of
from fedpersonal.datasets.own.leaf import leaf_files, read_leaf
from fedpersonal.datasets.own.pictures import read_pictures
from fedpersonal.datasets.own.source import Source
from fedpersonal.datasets.own.splits import split_users
from fedpersonal.datasets.own.tables import read_table
from fedpersonal.datasets.own.tokens import read_tokens
from fedpersonal.errors import BadInputError

FILES = ()
Reader = Callable[[list[Path], OwnSettings, Codebook | None], Source]


def load(settings: OwnSettings, seed: int) -> OwnDataset:
    return _load(settings.model_dump_json(), seed, hash_of(Path(settings.path)))


@lru_cache(maxsize=1)
def _load(settings_json: str, seed: int, data_hash: str) -> OwnDataset:
    settings = OwnSettings.model_validate_json(settings_json)
    source = read_source(settings)
    return OwnDataset(source, split_users(source, settings, seed), settings, data_hash)


def read_source(settings: OwnSettings, fitted: Codebook | None = None) -> Source:
    """With a `fitted` codebook, data of its kind, which need have no labels."""
    files = files_under(Path(settings.path))
    read, used = _detect(files, settings, fitted)
    source = read(used, settings, fitted)
    if fitted and source.kind != fitted.kind:
        raise BadInputError(f"{settings.path} holds {source.kind}, and the fit had {fitted.kind}")
    for key in ("user", "time", "drop", "keep", "categorical", "partitioner"):
        if getattr(settings, key) and source.kind != "table":
            raise BadInputError(f"dataset.{key} is for a table, which needs --label too")
    if settings.task == "regression" and source.kind != "table":
        raise BadInputError(f"dataset.task: {source.kind} have classes; remove it")
    source.skipped = sorted(set(files) - set(source.places.files))
    return source


def _detect(
    files: list[Path], settings: OwnSettings, fitted: Codebook | None
) -> tuple[Reader, list[Path]]:
    """What most of the files are, and those files."""
    if leaves := leaf_files(files):
        return read_leaf, leaves
    images, tables = ([f for f in files if f.suffix.lower() in each] for each in (IMAGES, TABLES))
    texts = sorted(set(files) - {*images, *tables})
    if settings.label or (fitted and fitted.kind == "table"):
        return read_table, tables or files
    kinds: list[tuple[Reader, list[Path]]] = [
        (read_pictures, images),
        (read_table, tables),
        (read_tokens, texts),
    ]
    return max(kinds, key=lambda kind: len(kind[1]))
