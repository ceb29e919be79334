"""Images in folders for each user and class."""

import warnings
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from fedpersonal.config.own import OwnSettings
from fedpersonal.datasets.own.cells import TEXT
from fedpersonal.datasets.own.codebook import Codebook
from fedpersonal.datasets.own.files import Places
from fedpersonal.datasets.own.reading import as_text
from fedpersonal.datasets.own.source import Encoder, Source
from fedpersonal.errors import BadInputError
from fedpersonal.schema import Task

FORMATS = "PNG", "JPEG", "BMP", "GIF", "WEBP", "TIFF", "PPM"


def read_pictures(
    files: list[Path], settings: OwnSettings, fitted: Codebook | None
) -> "PictureSource":
    root, users, labels = Path(settings.path), [], []
    for file in files:
        folders = list(map(as_text, file.relative_to(root).parts[:-1]))
        if len(folders) != 2 and not fitted:
            raise BadInputError(f"{file}: images must lie at USER/CLASS/FILE under {root}")
        users.append(folders[0] if folders else as_text(file.parent.name))
        labels.append(folders[1] if folders[1:] else "")
    side = fitted.input_shape[-1] if fitted else settings.image_size
    pixels = np.stack([_pixels(file, side) for file in files])
    places = Places(files, np.arange(len(files)), np.zeros(len(files), np.int64))
    return PictureSource(places, np.array(users, TEXT), np.array(labels, TEXT), pixels)


def _pixels(file: Path, side: int) -> np.ndarray:
    try:
        with (
            warnings.catch_warnings(action="error", category=Image.DecompressionBombWarning),
            Image.open(file, formats=FORMATS) as opened,
        ):
            opened.draft("RGB", (4 * side, 4 * side))
            image = ImageOps.exif_transpose(opened)
            if image.mode.startswith(("I", "F")):  # converting would cut them off, or round to 0
                values = np.asarray(image, np.float64)
                white = next((top for top in (1, 255) if values.max() <= top), 2**16 - 1)
                image = Image.fromarray((values * 255 / white).clip(0, 255).astype(np.uint8))
            on_white = Image.alpha_composite(
                Image.new("RGBA", image.size, "white"), image.convert("RGBA")
            )
            return np.asarray(on_white.convert("RGB").resize((side, side))).transpose(2, 0, 1)
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError, Warning) as error:
        raise BadInputError(f"{file} cannot be read as an image ({error}); remove it") from None


class PictureSource(Source):
    """`pixels` are bytes, as (image, channel, row, column)."""

    kind = "images"

    def __init__(
        self, places: Places, users: np.ndarray, labels: np.ndarray, pixels: np.ndarray
    ) -> None:
        super().__init__(places, users, labels)
        self._pixels = pixels

    def codebook(self, train: np.ndarray, named: np.ndarray) -> Codebook:
        grey = all((image == image[:1]).all() for image in map(self._pixels.__getitem__, train))
        shape = (1 if grey else 3, *self._pixels.shape[2:])
        return Codebook(
            kind="images", task=Task.CLASSIFICATION, input_shape=shape, labels=self.classes(named)
        )

    def encoder(self, codebook: Codebook) -> Encoder:
        if self._pixels.shape[2:] != codebook.input_shape[1:]:
            raise BadInputError(f"{self.places.files[0]}: its images are not of the fitted size")

        def encode(rows: np.ndarray) -> np.ndarray:
            pixels = self._pixels[rows] * np.float32(1 / 255)
            if codebook.input_shape[0] == 1:
                pixels = pixels.mean(1, keepdims=True)
            return np.asarray((pixels - 0.5) * 4)

        return encode
