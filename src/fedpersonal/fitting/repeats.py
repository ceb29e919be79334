"""Test rows that are copies of rows that were learned from, which flatter any score."""

import numpy as np
import pandas as pd

from fedpersonal.datasets.own.dataset import OwnDataset

# Where rows with the same inputs agree on the label less often, the inputs are merely few.
MIN_AGREEMENT = 0.9
MIN_SHARE_TO_WARN = 0.05


def repeated_test_rows(dataset: OwnDataset) -> np.ndarray | None:
    """For each row of the data, whether it is one. None where there are too few to matter."""
    if dataset.book.kind == "tokens":  # a history is predictable because it repeats
        return None
    splits, inputs = dataset.splits.values(), np.zeros(len(dataset.source), np.uint64)
    for rows in (np.concatenate(own[1:]) for own in splits):
        for part in np.array_split(rows, len(rows) // 2**12 + 1):
            inputs[part] = _hashes(dataset.encode(part))
    whole = _hashes(np.column_stack([inputs, _hashes(dataset.targets)]))
    learned = np.concatenate([rows for own in splits for rows in (own.train, own.validation)])
    test = np.concatenate([own.held_out for own in splits])
    same_inputs, copies = (pd.Series(keys[test]).isin(keys[learned]) for keys in (inputs, whole))
    labels = pd.Series(whole[learned]).groupby(inputs[learned]).nunique()
    agreeing = copies & pd.Series(inputs[test]).map(labels).eq(1)
    if (
        copies.sum() <= MIN_SHARE_TO_WARN * len(test)
        or agreeing[same_inputs].mean() < MIN_AGREEMENT
    ):
        return None
    return np.isin(np.arange(len(inputs)), test[copies])


def _hashes(rows: np.ndarray) -> np.ndarray:
    flat = np.ascontiguousarray(rows).reshape(len(rows), -1)
    return pd.util.hash_array(np.array([row.tobytes() for row in flat], object), categorize=False)
