"""The pixels of a data set's images, whatever range they come in."""

import numpy as np
import torch
from torch import Tensor

from fedpersonal.errors import BadInputError
from fedpersonal.schema import Schema


def has_images(schema: Schema) -> bool:
    shape = schema.input_shape
    return (
        not (schema.fields or schema.task.reads_tokens) and len(shape) == 3 and shape[0] in (1, 3)
    )


def as_bytes(images: Tensor, is_built_in: bool) -> np.ndarray:
    """Our data sets' pixels run from -2 to 2. Others' are bytes, or run from 0 to 1."""
    if images.dtype == torch.uint8:
        return images.cpu().numpy()
    shares = images / 4 + 0.5 if is_built_in else images
    if not ((shares >= -1e-3) & (shares <= 1 + 1e-3)).all():
        raise BadInputError(
            "a pretrained encoder normalizes images by itself; give pixels as uint8 or from 0 to 1"
        )
    return (shares * 255).round().to("cpu", torch.uint8).numpy()
