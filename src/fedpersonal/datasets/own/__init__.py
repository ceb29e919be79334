"""Someone's own data: a table, a folder with a file for each user, images, or LEAF's JSON."""

from functools import lru_cache
from pathlib import Path

from fedpersonal.config.own import OwnSettings
from fedpersonal.datasets.own.codebook import Codebook
from fedpersonal.datasets.own.leaf import is_leaf, read_leaf
from fedpersonal.datasets.own.pictures import ENDINGS, read_pictures
from fedpersonal.datasets.own.population import OwnPopulation
from fedpersonal.datasets.own.reading import files_under, hash_of
from fedpersonal.datasets.own.source import Source
from fedpersonal.datasets.own.splitting import split_users
from fedpersonal.datasets.own.tables import read_table
from fedpersonal.datasets.own.tokens import read_tokens
from fedpersonal.errors import BadInputError

FILES = ()
TABLES = ".csv", ".tsv", ".tab", ".jsonl", ".ndjson", ".json"


def load(settings: OwnSettings, seed: int) -> OwnPopulation:
    return _load(settings.model_dump_json(), seed, hash_of(Path(settings.path)))


@lru_cache(maxsize=1)
def _load(settings_json: str, seed: int, data_hash: str) -> OwnPopulation:
    settings = OwnSettings.model_validate_json(settings_json)
    source = read_source(settings)
    return OwnPopulation(source, split_users(source, settings, seed), settings, data_hash)


def read_source(settings: OwnSettings, fitted: Codebook | None = None) -> Source:
    """With a `fitted` codebook, data of its kind, which need have no labels."""
    files, kind = files_under(Path(settings.path)), fitted and fitted.kind
    images, tables = ([f for f in files if f.suffix.lower() in each] for each in (ENDINGS, TABLES))
    if tables and is_leaf(tables[0]):
        source = read_leaf([file for file in tables if is_leaf(file)], settings, fitted)
        if fitted and source.kind != kind:
            raise BadInputError(f"{settings.path} holds {source.kind}, and the fit was on {kind}")
        return source
    if kind == "table" or (not kind and (settings.label or len(tables) > len(files) / 2)):
        return read_table(tables or files, settings, fitted)
    for key in ("user", "time", "drop", "keep", "categorical", "partitioner", "task"):
        if getattr(settings, key):
            raise BadInputError(f"dataset.{key} is for a table, which needs --label too")
    if kind == "images" or (not kind and images):
        if not images:
            raise BadInputError(f"{settings.path} holds no images")
        return read_pictures(images, settings, fitted)
    return read_tokens(files, settings, fitted)
