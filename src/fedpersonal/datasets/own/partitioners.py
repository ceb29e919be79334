"""Dealing a table without users to simulated ones, by a partitioner of flwr-datasets."""

import inspect
from typing import Any

import numpy as np

from fedpersonal.datasets.own.table import Table
from fedpersonal.errors import BadInputError
from fedpersonal.extras import import_extra
from fedpersonal.settings import nearest

_ROW = "fedpersonal row"


def partition(table: Table, keys: dict[str, Any]) -> np.ndarray:
    """Each row's user. A row that is dealt to nobody gets ""."""
    partitioners, hugging_face = (
        import_extra(module, "datasets", "dataset.partitioner")
        for module in ("flwr_datasets.partitioner", "datasets")
    )
    arguments = dict(keys)
    name, known = arguments.pop("name", None), sorted(set(partitioners.__all__) - {"Partitioner"})
    if name not in known:
        raise BadInputError(f"dataset.partitioner: unknown name `{name}`; {nearest(name, known)}")
    kind = getattr(partitioners, name)
    columns: dict[str, Any] = {_ROW: np.arange(len(table))}
    by, users = arguments.get("partition_by"), np.full(len(table), "", object)
    try:
        if by:
            texts = table.cells[table.find(str(by))]
            numeric = "strictness" in inspect.signature(kind).parameters
            columns[by] = texts.to_numpy(float) if numeric else texts.tolist()
        partitioner = kind(**arguments)
        partitioner.dataset = hugging_face.Dataset.from_dict(columns)
        for number in range(partitioner.num_partitions):
            users[list(partitioner.load_partition(number)[_ROW])] = str(number)
    except (TypeError, ValueError, KeyError) as error:
        raise BadInputError(f"dataset.partitioner: {name} refused: {error}") from None
    return users
