"""Images in folders for each user and class."""

import io
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any
from zlib import crc32

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from fedpersonal.config.own import OwnSettings
from fedpersonal.datasets.embeddings import Row, pixel_rows
from fedpersonal.datasets.own import limits
from fedpersonal.datasets.own.codebook import Codebook, Scaling
from fedpersonal.datasets.own.embedding import lazily_embedded
from fedpersonal.datasets.own.files import Places, as_text
from fedpersonal.datasets.own.reader import Reader, parsing
from fedpersonal.datasets.own.source import Encoder, Header, Source, check_classes
from fedpersonal.errors import BadInputError
from fedpersonal.schema import Task

FORMATS = "PNG", "JPEG", "BMP", "GIF", "WEBP", "TIFF", "PPM"
# An image with more pixels is shrunk before its colours are converted, which copies it.
MAX_PIXELS_TO_CONVERT = 90_000_000
# For an encoder, only a giant image is shrunk before its own preprocessing.
PHOTO_SIDE = 1024


def read_pictures(
    files: list[Path], reader: Reader, settings: OwnSettings, fitted: Codebook | None
) -> "PictureSource":
    root, users, labels = Path(settings.path), [], []
    site = fitted.only_user if fitted else settings.site
    if not fitted and any(file.parent.parent != root for file in files):
        site = None
    for file in files:
        folders = list(map(as_text, file.relative_to(root).parts[:-1]))
        if site:  # its images lie at CLASS/FILE
            folders = [site, *folders[-1:]]
        if len(folders) != 2 and not fitted:
            raise BadInputError(f"{file}: images must lie at USER/CLASS/FILE under {root}")
        users.append(folders[0] if folders else as_text(file.parent.name))
        labels.append(folders[1] if folders[1:] else "")
    side = fitted.input_shape[-1] if fitted and not fitted.encoder else settings.image_size
    pixels, levels = np.empty((len(files), 3, side, side), np.uint8), {}
    for row, file in enumerate(files):
        with parsing(file, "an image", SyntaxError):
            image = _decoded(reader.stored(file), file, side)
            if (values := _grey_levels(image)) is not None:
                levels[row] = np.asarray(Image.fromarray(values).resize((side, side)))
            pixels[row] = np.asarray(_in_colour(image).resize((side, side))).transpose(2, 0, 1)
    places = Places(files, np.arange(len(files)), np.zeros(len(files), np.int64))
    source = PictureSource(places, users, labels, pixels, levels)
    source.only_user, source.are_files = site, True
    return source


def image_codebook(
    names: list[str], grey: bool, shape: tuple[int, ...], levels: Sequence[Any], origin: object
) -> Codebook:
    """`levels` are those of images of over 8 bits."""
    check_classes(names, origin)
    return Codebook(
        kind="images",
        task=Task.CLASSIFICATION,
        input_shape=(1 if grey else 3, *shape[1:]),
        labels=names,
        grey_levels=Scaling(center=np.min(levels), scale=np.ptp(levels) or 1.0) if levels else None,
    )


def _decoded(content: bytes, file: Path, side: int) -> Image.Image:
    with _without_pillows_limit():
        try:
            image: Image.Image = Image.open(io.BytesIO(content), formats=FORMATS)
        except UnidentifiedImageError:
            raise ValueError(f"it is none of {', '.join(FORMATS)}; remove it") from None
        image.draft("RGB", (4 * side, 4 * side))
        size = image.width * image.height
        limits.check(size, limits.MAX_PIXELS, f"{file}: the number of pixels", "save it as JPEG")
        if size > MAX_PIXELS_TO_CONVERT:
            image = image.resize((min(32 * side, 8192),) * 2, Image.Resampling.NEAREST)
        return ImageOps.exif_transpose(image)


@contextmanager
def _without_pillows_limit() -> Iterator[None]:
    """It counts a JPEG's pixels before they are shrunk."""
    usual, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, None
    try:
        yield
    finally:
        Image.MAX_IMAGE_PIXELS = usual


def _grey_levels(image: Image.Image) -> np.ndarray | None:
    """Of an image of over 8 bits. Converting it would cut them off, or round them to 0."""
    if not image.mode.startswith(("I", "F")):
        return None
    return np.nan_to_num(np.asarray(image, np.float64), posinf=0, neginf=0)


def _in_colour(image: Image.Image, levels: Scaling | None = None) -> Image.Image:
    if (values := _grey_levels(image)) is not None:
        white = next((top for top in (1, 255) if values.max() <= top), 2**16 - 1)
        values = levels.standard(values) * 255 if levels else values * 255 / white
        image = Image.fromarray(values.clip(0, 255).astype(np.uint8))
    if image.mode == "RGB" and not image.has_transparency_data:  # spare a large photo four copies
        return image
    on_white = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return on_white.convert("RGB")


def photo(content: bytes, file: Path, levels: Scaling | None) -> Image.Image:
    """As an encoder gets it: upright, in RGB on white, and at its real size."""
    with parsing(file, "an image", SyntaxError):
        return _in_colour(_decoded(content, file, PHOTO_SIDE), levels)


class PictureSource(Source):
    """`pixels` are bytes, as (image, channel, row, column).

    An image of over 8 bits also has its own grey `levels`, which serve if the codebook has a scale.
    """

    kind = "images"
    # Whether each row is a file of its own, which an encoder reads again at its real size.
    are_files = False

    def __init__(
        self,
        places: Places,
        users: Iterable[str],
        labels: Iterable[str],
        pixels: np.ndarray,
        levels: dict[int, np.ndarray] | None = None,
    ) -> None:
        super().__init__(places, users, labels)
        self._pixels, self._levels = pixels, levels or {}
        self.shape = pixels.shape[1], pixels.shape[2], pixels.shape[3]

    @property
    def header(self) -> Header:
        return Header(kind="images", label="classes", shape=self.shape)

    def row_keys(self) -> np.ndarray:
        return np.array([crc32(image.tobytes()) for image in self._pixels])

    def is_grey(self, rows: np.ndarray) -> bool:
        return all((image == image[:1]).all() for image in map(self._pixels.__getitem__, rows))

    def levels(self, rows: np.ndarray) -> list[np.ndarray]:
        return [self._levels[row] for row in rows if row in self._levels]

    def codebook(self, train: np.ndarray, named: np.ndarray) -> tuple[Codebook, list[str]]:
        names, file = self.label_counts(named).index.tolist(), self.places.files[0]
        return image_codebook(names, self.is_grey(train), self.shape, self.levels(train), file), []

    def _photos(self, codebook: Codebook) -> Iterator[Row]:
        for row, file in enumerate(self.places.files):
            content, levels = Reader().stored(file), codebook.grey_levels
            scale = repr(levels).encode() if row in self._levels else b""
            yield Row(content + scale, partial(photo, content, file, levels))

    def encoder(self, codebook: Codebook) -> Encoder:
        if codebook.encoder:
            every = (
                partial(self._photos, codebook)
                if self.are_files
                else partial(pixel_rows, self._pixels)
            )
            vectors = lazily_embedded(codebook.encoder, "images", every, len(self))
            return lambda rows: np.asarray(vectors()[rows])
        if self._pixels.shape[2:] != codebook.input_shape[1:]:
            raise BadInputError(f"{self.places.files[0]}: its images are not of the fitted size")

        def encode(rows: np.ndarray) -> np.ndarray:
            pixels = self._pixels[rows] * np.float32(1 / 255)
            for at, row in enumerate(rows):
                if codebook.grey_levels and row in self._levels:
                    pixels[at] = codebook.grey_levels.standard(self._levels[row]).clip(0, 1)
            if codebook.input_shape[0] == 1:
                pixels = pixels.mean(1, keepdims=True)
            return np.asarray((pixels - 0.5) * 4)

        return encode
