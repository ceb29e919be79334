"""Someone's own data: a table, a folder with a file for each user, images, or LEAF's JSON."""

import hashlib
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import lru_cache
from pathlib import Path

import pandas as pd

from fedpersonal.config.own import IN_MEMORY, OwnSettings
from fedpersonal.datasets.own.codebook import Codebook
from fedpersonal.datasets.own.dataset import OwnDataset
from fedpersonal.datasets.own.declared import declared_codebook
from fedpersonal.datasets.own.files import IMAGES, TABLES, files_under, suffix_of
from fedpersonal.datasets.own.frames import from_frame
from fedpersonal.datasets.own.leaf import leaf_files, read_leaf
from fedpersonal.datasets.own.pictures import read_pictures
from fedpersonal.datasets.own.reader import Reader, parsing
from fedpersonal.datasets.own.source import Source
from fedpersonal.datasets.own.splits import Split, split_users
from fedpersonal.datasets.own.table_source import TableSource, check_settings, read_tables
from fedpersonal.datasets.own.tokens import read_tokens
from fedpersonal.errors import BadInputError

FILES = ()
OF_A_TABLE = (
    "user",
    "time",
    "group",
    "drop",
    "keep",
    "categorical",
    "types",
    "exact",
    "partitioner",
)
Read = Callable[[list[Path], Reader, OwnSettings, Codebook | None], Source]

_frame: ContextVar[pd.DataFrame | None] = ContextVar("frame", default=None)
_held: ContextVar[OwnDataset | None] = ContextVar("held", default=None)


def load(settings: OwnSettings, seed: int) -> OwnDataset:
    """The data is read once, for all seeds and callers, until a file of it changes."""
    if held := _held.get():
        return held
    agreed = _agreed(settings.codebook).model_dump_json() if settings.codebook else None
    return _dataset(settings.model_dump_json(), _version(settings), seed, agreed)


def split_source(settings: OwnSettings, seed: int) -> tuple[Source, dict[str, Split]]:
    """The rows as they were read, and their split."""
    return _split_source(settings, _version(settings), seed)


def _split_source(
    settings: OwnSettings, version: object, seed: int
) -> tuple[Source, dict[str, Split]]:
    source = _source(settings.model_dump_json(), version)
    return source, split_users(source, settings, seed)


def _version(settings: OwnSettings) -> object:
    if settings.path == IN_MEMORY:
        return id(_frame.get())
    stats = ((file, file.stat()) for file in files_under(Path(settings.path)))
    return hash(tuple((file, own.st_size, own.st_ctime_ns) for file, own in stats))


def _agreed(path: str) -> Codebook:
    with parsing(Path(path), "a codebook", TypeError):
        return Codebook.read(Path(path))


@contextmanager
def reading_anew(frame: pd.DataFrame | None = None) -> Iterator[None]:
    """Nothing that was read is kept beyond the block. In it, `frame` is the data IN_MEMORY."""
    token = _frame.set(frame)
    _forget()
    try:
        yield
    finally:
        _frame.reset(token)
        _forget()


@contextmanager
def holding(dataset: OwnDataset) -> Iterator[None]:
    """In the block, `load` gives this, whatever has become of its files."""
    token = _held.set(dataset)
    try:
        yield
    finally:
        _held.reset(token)


def _forget() -> None:
    _dataset.cache_clear()
    _source.cache_clear()


@lru_cache(maxsize=1)
def _dataset(settings_json: str, version: object, seed: int, agreed: str | None) -> OwnDataset:
    settings = OwnSettings.model_validate_json(settings_json)
    with _memory_for(settings):
        source, splits = _split_source(settings, version, seed)
        if not agreed and (settings.declared or settings.privacy_unit):
            book = declared_codebook(source.header, settings)
            return coded_as_agreed(source, splits, settings, book)
        if not agreed:
            return OwnDataset(source, splits, settings)
        return coded_as_agreed(source, splits, settings, Codebook.model_validate_json(agreed))


def coded_as_agreed(
    source: Source, splits: dict[str, Split], settings: OwnSettings, book: Codebook
) -> OwnDataset:
    _check_kind(source.kind, settings, book)
    own = source.adopt(book.model_copy(update={"encoding": settings.encoding}))
    return OwnDataset(source, splits, settings, own)


@lru_cache(maxsize=1)
def _source(settings_json: str, version: object) -> Source:
    return read_source(OwnSettings.model_validate_json(settings_json), frame=_frame.get())


@contextmanager
def _memory_for(settings: OwnSettings) -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise BadInputError(
            f"there is not enough memory to read {settings.path}; use fewer of its rows or columns"
        ) from None


def read_source(
    settings: OwnSettings, fitted: Codebook | None = None, frame: pd.DataFrame | None = None
) -> Source:
    """With a `fitted` codebook, data of its kind, which need have no labels."""
    # What a library has to say of a file's form, it says for each of thousands.
    with _memory_for(settings), warnings.catch_warnings(action="ignore"):
        if settings.path == IN_MEMORY:
            source = _read_frame(frame, settings, fitted)
        else:
            source = _read_files(settings, fitted)
    _check_kind(source.kind, settings, fitted)
    return source


def _check_kind(kind: str, settings: OwnSettings, fitted: Codebook | None) -> None:
    if fitted and kind != fitted.kind:
        raise BadInputError(f"{settings.path} holds {kind}, and the fit had {fitted.kind}")
    if kind == "table":
        return
    for key in OF_A_TABLE:
        if getattr(settings, key):
            raise BadInputError(f"dataset.{key} is for a table, which needs --label too")
    if settings.task not in (None, "classification"):
        raise BadInputError(f"dataset.task: {kind} have classes; remove it")


def _read_frame(
    frame: pd.DataFrame | None, settings: OwnSettings, fitted: Codebook | None
) -> Source:
    if frame is None:
        raise BadInputError(
            "a DataFrame is known only to the process that gave it; "
            "save it as Parquet and give that file, or use runtime.engine=inline"
        )
    if fitted:
        _check_kind("table", settings, fitted)
    else:
        check_settings(settings)
    table = from_frame(frame, Path(IN_MEMORY))
    source = TableSource(table, settings, fitted)
    rows = pd.util.hash_pandas_object(table.cells, index=False).to_numpy()
    described = repr([table.names, table.dtypes]).encode()
    source.data_hash = hashlib.sha256(described + rows.tobytes()).hexdigest()
    return source


def _read_files(settings: OwnSettings, fitted: Codebook | None) -> Source:
    root = Path(settings.path)
    files = files_under(root)
    reader = Reader(settings.encoding, fitted.encoding if fitted else None)
    read, used = _detect(files, reader, settings, fitted)
    source = read(used, reader, settings, fitted)
    source.skipped = sorted(set(files) - set(source.places.files))
    source.notes = [*reader.notes.values(), *source.notes]
    source.data_hash = "" if fitted else reader.hash_of(files, root)
    return source


def _detect(
    files: list[Path], reader: Reader, settings: OwnSettings, fitted: Codebook | None
) -> tuple[Read, list[Path]]:
    """What most of the files are, and those files."""
    if leaves := leaf_files(files, reader):
        return read_leaf, leaves
    images = [file for file in files if file.suffix.lower() in IMAGES]
    tables = [file for file in files if suffix_of(file) in TABLES]
    texts = sorted(set(files) - {*images, *tables})
    if settings.label or (fitted and fitted.kind == "table"):
        return read_tables, tables or files
    kinds: list[tuple[Read, list[Path]]] = [
        (read_pictures, images),
        (read_tables, tables),
        (read_tokens, texts),
    ]
    return max(kinds, key=lambda kind: len(kind[1]))
