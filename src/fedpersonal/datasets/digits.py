"""scikit-learn's 8 x 8 digits, which come with that package."""

import hashlib
from functools import cache
from importlib import metadata

import numpy as np

from fedpersonal.config.datasets import ImageSettings
from fedpersonal.datasets.images import ImageDataset, ImageSet
from fedpersonal.datasets.partitions import stratified_order
from fedpersonal.datasets.users import random_for

FILES = ()
TEST_SHARE = 0.25


def load(settings: ImageSettings, seed: int) -> ImageDataset:
    return ImageDataset(read(), settings, seed)


@cache
def read() -> ImageSet:
    # The file behind `load_digits`, whose import takes over a second.
    path = metadata.distribution("scikit-learn").locate_file("sklearn/datasets/data/digits.csv.gz")
    table = np.loadtxt(str(path), np.uint8, delimiter=",")
    pixels, labels = table[:, :-1].reshape(-1, 1, 8, 8).copy(), table[:, -1].copy()
    # The set has no test part of its own. This one is the same for every seed, so that
    # tuning on one seed never sees another's test images.
    order = stratified_order(labels, random_for(0, "digits test images"))
    return ImageSet(
        pixels=pixels,
        labels=labels,
        is_test=order.argsort() < TEST_SHARE * len(labels),
        classes=10,
        white=16,
        mirror_keeps_label=False,
        validation_share=0.3,
        data_hash=hashlib.sha256(labels.tobytes() + pixels.tobytes()).hexdigest(),
    )
