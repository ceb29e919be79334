"""A data set of images, as a frozen encoder sees it."""

from dataclasses import replace

import torch
from torch import Tensor

from fedpersonal.config.experiment import Job
from fedpersonal.core.devices import choose_device
from fedpersonal.core.examples import Examples
from fedpersonal.core.inputs import blank_row
from fedpersonal.datasets.adapted import for_an_adapter
from fedpersonal.datasets.embeddings import embed, encoder_info, pixel_rows
from fedpersonal.datasets.pixels import as_bytes, has_images
from fedpersonal.datasets.users import FederatedDataset, User
from fedpersonal.errors import BadInputError
from fedpersonal.registry import DATASETS
from fedpersonal.storage import digest


def as_model_reads(dataset: FederatedDataset, job: Job) -> FederatedDataset:
    """With embeddings for rows if the model is a frozen encoder. Own data comes with them."""
    if job.model.adapter:
        return for_an_adapter(dataset, job)
    if not job.model.encoder or dataset.schema.encoder:
        return dataset
    return EmbeddedImages(dataset, job)


class EmbeddedImages(FederatedDataset):
    """A user's rows are embedded when they are first loaded, so on the node that has them."""

    def __init__(self, images: FederatedDataset, job: Job) -> None:
        schema, settings = images.schema, job.model.encoder
        assert settings
        if not has_images(schema):
            raise BadInputError(
                f"model.name: a frozen encoder reads images of 1 or 3 channels, or the text in a "
                f"table of your own, and the rows of {job.dataset.name} are neither"
            )
        self._images, self._device = images, job.device
        self._is_built_in = job.dataset.name in DATASETS.built_in
        self._encoder = encoder = encoder_info(settings, "images")
        self.schema = replace(schema, input_shape=(encoder.width,), encoder=encoder)
        self.users, self.codebook = images.users, images.codebook
        self.data_hash = digest(f"{images.data_hash} {encoder.revision}")

    def example(self) -> Tensor:
        return blank_row(self.schema)

    def load(self, index: int) -> User:
        user = self._images.load(index)
        parts = user.train.all, user.held_out, user.validation or user.held_out[:0]
        pixels = as_bytes(Examples.joined(parts).inputs, self._is_built_in)
        rows = pixel_rows(pixels)
        vectors = torch.from_numpy(
            embed(self._encoder, "images", rows, choose_device(self._device))
        )
        train, held_out, validation = (
            part.with_inputs(own)
            for part, own in zip(parts, vectors.split(list(map(len, parts))), strict=True)
        )
        return User(replace(user.train, all=train), held_out, validation or None)
