"""Small random changes to images, against learning a user's few rows by heart."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from fedpersonal.core.examples import send
from fedpersonal.errors import BadInputError


def jittered(images: Tensor, reach: int, mirror: bool, generator: torch.Generator) -> Tensor:
    """Each is moved by up to `reach` pixels each way, and with `mirror` half are mirrored."""
    if not reach and not mirror:
        return images
    if images.dim() != 4:
        raise BadInputError("`jitter` and `mirror` are for images; remove them")
    count, _, height, width = images.shape
    down, across = torch.randint(2 * reach + 1, (2, count, 1), generator=generator)
    rows, columns = down + torch.arange(height), across + torch.arange(width)
    flipped = torch.rand(count, 1, generator=generator) < 0.5 * mirror
    columns = torch.where(flipped, columns.flip(1), columns)
    places = torch.arange(count)[:, None, None], rows[:, :, None], columns[:, None]
    padded = pad(images, (reach,) * 4, mode="replicate").permute(0, 2, 3, 1)
    return padded[tuple(send(each, images.device) for each in places)].permute(0, 3, 1, 2)
