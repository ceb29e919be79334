"""scikit-learn's 8 x 8 digits, which come with that package."""

import hashlib
from functools import cache

import numpy as np
from sklearn.datasets import load_digits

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
    digits = load_digits()
    pixels, labels = digits.images.astype(np.uint8)[:, None], digits.target.astype(np.uint8)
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
