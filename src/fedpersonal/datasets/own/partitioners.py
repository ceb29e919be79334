"""Dealing a table without users to simulated ones, by a partitioner of flwr-datasets."""

import inspect
from typing import Any

import numpy as np

from fedpersonal.datasets.own.cells import TEXT, Cells
from fedpersonal.errors import BadInputError
from fedpersonal.extras import import_extra
from fedpersonal.settings import nearest

_ROW = "fedpersonal row"


def partition(cells: Cells, keys: dict[str, Any]) -> np.ndarray:
    """Each row's user. A row that is dealt to nobody gets ""."""
    partitioners, hugging_face = (
        import_extra(module, "datasets", "dataset.partitioner")
        for module in ("flwr_datasets.partitioner", "datasets")
    )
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
