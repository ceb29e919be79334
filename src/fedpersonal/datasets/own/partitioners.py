"""Dealing a table without users to simulated ones, by a partitioner of flwr-datasets."""

import importlib
import inspect
from typing import Any

import numpy as np

from fedpersonal.config.base import nearest
from fedpersonal.datasets.own.cells import TEXT, Cells
from fedpersonal.errors import BadInputError

_ROW = "fedpersonal row"


def partition(cells: Cells, keys: dict[str, Any]) -> np.ndarray:
    """Each row's user. A row that is dealt to nobody gets ""."""
    try:
        partitioners = importlib.import_module("flwr_datasets.partitioner")
        hugging_face = importlib.import_module("datasets")
    except ImportError:
        raise BadInputError(
            "dataset.partitioner needs an extra: pip install 'fedpersonal[datasets]'"
        ) from None
    arguments = dict(keys)
    name, known = arguments.pop("name", None), sorted(set(partitioners.__all__) - {"Partitioner"})
    if name not in known:
        raise BadInputError(f"dataset.partitioner: unknown name `{name}`; {nearest(name, known)}")
    kind, table = getattr(partitioners, name), {_ROW: np.arange(len(cells))}
    by, users = arguments.get("partition_by"), np.full(len(cells), "", TEXT)
    try:
        if by:
            texts = cells.columns[cells.find(str(by))]
            numeric = "strictness" in inspect.signature(kind).parameters
            table[by] = texts.astype(float) if numeric else texts.tolist()
        partitioner = kind(**arguments)
        partitioner.dataset = hugging_face.Dataset.from_dict(table)
        for number in range(partitioner.num_partitions):
            users[list(partitioner.load_partition(number)[_ROW])] = str(number)
    except (TypeError, ValueError, KeyError) as error:
        raise BadInputError(f"dataset.partitioner: {name} refused: {error}") from None
    return users
