"""Test rows that are copies of rows that were learned from, which flatter any score."""

import numpy as np
import pandas as pd

from fedpersonal.datasets.own.dataset import OwnDataset

# Where rows with the same inputs agree on the label less often, the inputs are merely few.
MIN_AGREEMENT = 0.9
MIN_SHARE_TO_WARN = 0.05


def repeated_test_rows(dataset: OwnDataset) -> np.ndarray | None:
    """For each row of the data, whether it is one. None where there are too few to matter."""
    splits = dataset.splits.values()
    test = np.concatenate([own.held_out for own in splits])
    # A history is expected to repeat.
    if dataset.book.kind == "tokens" or dataset.settings.drop_duplicates or not len(test):
        return None
    inputs, whole = dataset.row_hashes()
    learned = np.concatenate([rows for own in splits for rows in (own.train, own.validation)])
    # For each test row, how many labels its inputs were learned with, or NaN.
    labels = pd.Series(inputs[test]).map(
        pd.Series(whole[learned]).groupby(inputs[learned]).nunique()
    )
    copies = pd.Series(whole[test]).isin(whole[learned])
    agreeing = (copies & (labels == 1)).sum()
    if copies.mean() <= MIN_SHARE_TO_WARN or agreeing < MIN_AGREEMENT * labels.count():
        return None
    return np.isin(np.arange(len(inputs)), test[copies])
