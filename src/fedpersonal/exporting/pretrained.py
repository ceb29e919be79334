"""The inputs of a pretrained model: photos after its resizing, and texts in its tokens."""

from collections.abc import Sequence
from copy import deepcopy
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn

from fedpersonal.datasets.own.codebook import Scaling
from fedpersonal.datasets.own.pictures import PHOTO_SIDE
from fedpersonal.exporting.forms import NotExportableError
from fedpersonal.exporting.inputs import Input, Preprocessing
from fedpersonal.pretrained.encoders import load_encoder
from fedpersonal.pretrained.hub import locate
from fedpersonal.pretrained.language_models import load_tokenizer
from fedpersonal.schema import EncoderInfo, Schema

# From this size on, the processors of ConvNeXt and ResNet squeeze an image and do not crop it.
UNCROPPED_SIDE = 384


class Photos(Preprocessing):
    """From the pixels that the encoder's resizing and cropping leave, to their embedding."""

    def __init__(self, info: EncoderInfo, grey_levels: Scaling | None) -> None:
        encoder = load_encoder(info.name, info.revision, info.image_size)
        plain = (Image.new("RGB", (64, 64), colour) for colour in ("black", "white"))
        pixels = encoder.preprocess(list(plain))["pixel_values"]
        details = _geometry(encoder.processor) | {
            "decode_side": 4 * PHOTO_SIDE,
            "grey_levels": grey_levels and grey_levels.model_dump(),
        }
        super().__init__([[Input("pixels", "photo", "float32", tuple(pixels.shape[1:]), details)]])
        black, white = pixels[..., :1, :1]
        self.encoder = encoder
        self.black, self.step = nn.Buffer(black.clone()), nn.Buffer((white - black) / 255)

    def forward(self, *given: Tensor) -> Tensor:
        embeddings: Tensor = self.encoder(pixel_values=self.black + self.step * given[0])
        return embeddings


def _geometry(processor: Any) -> dict[str, Any]:
    """The length that the shorter side is scaled to, or None if the image is squeezed to a size."""
    size = dict(processor.size)
    shorter, share = size.get("shortest_edge"), getattr(processor, "crop_pct", None)
    if shorter and share:
        size = {"height": shorter, "width": shorter}
        shorter = int(shorter / share) if shorter < UNCROPPED_SIDE else None
    if not (shorter or size.get("height")):
        raise NotExportableError("its encoder resizes images in a way that predict.py does not")
    return {
        "shorter_side": shorter,
        "size": None if shorter else [size["height"], size["width"]],
        "resample": int(processor.resample),
    }


class Embeddings(nn.Module):
    """Of several columns' texts, side by side. The encoder is in the graph once for all."""

    def __init__(self, info: EncoderInfo, columns: Sequence[str]) -> None:
        super().__init__()
        self.encoder = encoder = load_encoder(info.name, info.revision, info.image_size)
        details = {"columns": list(columns), "max_tokens": encoder.max_tokens}
        self.input = Input("texts", "texts", "int64", (len(columns), None), details)

    def forward(self, tokens: Tensor) -> Tensor:
        each = tokens.flatten(0, 1)
        found: Tensor = self.encoder(input_ids=each.clamp(min=0), attention_mask=(each >= 0).long())
        return found.reshape(tokens.shape[0], -1)


class Tokens(nn.Module):
    """Of several columns' texts, each padded to its `width`, for an encoder with an adapter."""

    def __init__(self, columns: Sequence[str], width: int) -> None:
        super().__init__()
        details, self._width = {"columns": list(columns), "max_tokens": width}, width
        self.input = Input("texts", "texts", "int64", (len(columns), None), details)

    def forward(self, tokens: Tensor) -> Tensor:
        padded = nn.functional.pad(tokens, (0, self._width), value=-1)
        return padded[..., : self._width].flatten(1)


class Prompts(Preprocessing):
    """The last tokens of a text. -1 pads it at its end, which no earlier token can see."""

    def __init__(self, schema: Schema) -> None:
        details = {"max_tokens": schema.input_shape[0]}
        super().__init__([[Input("tokens", "prompt", "int64", (None,), details)]])

    def forward(self, *given: Tensor) -> Tensor:
        return given[0].clamp(min=0)

    def answers(self, outputs: Tensor, *given: Tensor) -> Tensor:
        return outputs[torch.arange(outputs.shape[0]), (given[0] >= 0).sum(1) - 1]


def tokenizer_of(schema: Schema) -> Any:
    """That of a language model or of a table's encoder, or None."""
    if schema.base and schema.task.reads_tokens:
        return load_tokenizer(locate(schema.base.name, schema.base.revision))
    if (encoder := schema.encoder or schema.base) and schema.columns:
        return load_encoder(*encoder[:3]).processor
    return None


def write_tokenizer(schema: Schema, path: Path) -> None:
    """If there is one. The file says where an encoder's texts are cut, and pads none."""
    if (tokenizer := tokenizer_of(schema)) is None:
        return
    if not tokenizer.is_fast:
        raise NotExportableError("its tokenizer is not one of the library `tokenizers`")
    own = deepcopy(tokenizer.backend_tokenizer)
    own.no_padding()
    own.no_truncation()
    if schema.columns and (encoder := schema.encoder or schema.base):
        length = load_encoder(*encoder[:3]).max_tokens
        own.enable_truncation(length, direction=tokenizer.truncation_side)
    own.save(str(path), pretty=False)
