"""A data set as a pretrained model with an adapter reads it: in its tokens, or as pixels."""

from dataclasses import replace

import numpy as np
import torch

from fedpersonal.config.experiment import Job
from fedpersonal.core.examples import Examples
from fedpersonal.datasets.embeddings import encoder_info
from fedpersonal.datasets.pixels import as_bytes, has_images
from fedpersonal.datasets.sequences import SequenceDataset
from fedpersonal.datasets.users import FederatedDataset, User
from fedpersonal.errors import BadInputError
from fedpersonal.pretrained.hub import locate
from fedpersonal.pretrained.language_models import load_tokenizer
from fedpersonal.registry import DATASETS
from fedpersonal.schema import EncoderInfo
from fedpersonal.storage import digest


def for_an_adapter(dataset: FederatedDataset, job: Job) -> FederatedDataset:
    """Its schema names the `base` model, so that all nodes must have the same revision of it."""
    model, schema = job.model, dataset.schema
    if schema.base:  # own data and a shard's tokens come that way
        if schema.base.name != model.name:
            raise BadInputError(f"model.name: the data was prepared for {schema.base.name}")
        return dataset
    if isinstance(dataset, SequenceDataset) and dataset.texts:
        return _tokenized(dataset, job)
    if has_images(schema):
        return _Images(dataset, job)
    raise BadInputError(
        f"model.adapter: an adapter is for images, for the text in a table of your own, or for the "
        f"data sets `texts` and `shakespeare`, and the rows of {job.dataset.name} are none of these"
    )


def _tokenized(dataset: SequenceDataset, job: Job) -> SequenceDataset:
    if job.dataset.relabels:
        raise BadInputError(
            "dataset.partition: a pretrained model cannot follow relabelled tokens; use `natural`"
        )
    if job.model.image_size:
        raise BadInputError("model.image_size has no effect on texts; remove it")
    snapshot = locate(job.model.name, job.model.revision)
    tokenizer = load_tokenizer(snapshot)
    streams = {
        user.id: np.array(tokenizer(dataset.texts[user.id], verbose=False)["input_ids"], np.int32)
        for user in dataset.users
    }
    tokens = dataset.recoded(streams, tokenizer.convert_ids_to_tokens(range(len(tokenizer))))
    base = EncoderInfo(snapshot.name, snapshot.revision, None, len(tokenizer))
    tokens.schema = replace(tokens.schema, base=base)
    tokens.data_hash = digest(f"{dataset.data_hash} {base.revision}")
    return tokens


class _Images(FederatedDataset):
    """With pixels from -2 to 2, as our own data sets have them."""

    def __init__(self, images: FederatedDataset, job: Job) -> None:
        base = encoder_info(job.model.for_own_data["base"], "images")
        self._images, self._is_built_in = images, job.dataset.name in DATASETS.built_in
        self.schema, self.users = replace(images.schema, base=base), images.users
        self.data_hash = digest(f"{images.data_hash} {base.revision}")
        self.codebook = images.codebook

    def load(self, index: int) -> User:
        def scaled(rows: Examples) -> Examples:
            return rows.with_inputs(torch.from_numpy(as_bytes(rows.inputs, False)) / 255 * 4 - 2)

        if self._is_built_in:
            return self._images.load(index)
        user = self._images.load(index)
        train = replace(user.train, all=scaled(user.train.all))
        return User(train, scaled(user.held_out), user.validation and scaled(user.validation))
