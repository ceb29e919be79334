"""A pretrained model with its own preprocessing, which gives a vector for an image or a text."""

import inspect
from collections.abc import Iterable
from functools import lru_cache
from typing import Any, ClassVar, Literal

import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn.functional import normalize

from fedpersonal.errors import BadInputError, describe
from fedpersonal.pretrained.hub import POOLING, SENTENCE_CONFIG, Snapshot, load_pretrained, locate

Kind = Literal["images", "text"]
# Of every embedding. At this length one weighs about as much as a table's other columns.
LENGTH = 4.0
MAX_TOKENS = 512


class Encoder(nn.Module):
    """`encoder(**encoder.preprocess(rows))` has an embedding of `width` values for each row.

    `processor` is the model's own image processor or tokenizer. No weight needs a gradient.
    """

    kind: ClassVar[Kind]
    processor: Any
    width: int

    def __init__(self, snapshot: Snapshot) -> None:
        super().__init__()
        with torch.random.fork_rng(devices=[]):
            model, found = load_pretrained(snapshot, "AutoModel", output_loading_info=True)
        # Missing weights are drawn at random. A classifier's file lacks only the pooler's, and a
        # T5 that was made for embeddings its decoder's.
        missing = sorted(name for name in found["missing_keys"] if not name.startswith("decoder."))
        if needed := [name for name in missing if "pooler" not in name]:
            raise BadInputError(f"{snapshot.name} lacks the weights `{needed[0]}`")
        self.snapshot, self._has_pooler = snapshot, not missing
        self.model = model.requires_grad_(False)

    def preprocess(self, rows: Iterable[Any]) -> dict[str, Tensor]:
        raise NotImplementedError

    def pooled(self, inputs: dict[str, Tensor]) -> Tensor:
        raise NotImplementedError

    def forward(self, **inputs: Tensor) -> Tensor:
        return LENGTH * normalize(self.pooled(inputs), dim=1)

    @torch.no_grad()
    def embed(self, rows: Iterable[Any], device: torch.device | str = "cpu") -> Tensor:
        inputs = {name: tensor.to(device) for name, tensor in self.preprocess(rows).items()}
        found: Tensor = self.to(device)(**inputs)
        return found.cpu()

    def _try_on(self, row: Any, remedy: str) -> None:
        try:
            with torch.random.fork_rng(devices=[]):
                first, second = self.eval().embed([row, row])
            if not first.allclose(second, atol=1e-3):
                raise ValueError("one row gets two embeddings")
            (self.width,) = first.shape
        except Exception as error:
            raise BadInputError(
                f"{self.snapshot.name} cannot embed {self.kind} ({describe(error)}); {remedy}"
            ) from None


class ImageEncoder(Encoder):
    """Rows are PIL images in RGB.

    The embedding is the pooler's output, or else the class token, or else the patches' mean.
    """

    kind: ClassVar[Kind] = "images"

    def __init__(self, snapshot: Snapshot, image_size: int | None) -> None:
        super().__init__(snapshot)
        self.model = getattr(self.model, "vision_model", self.model)  # of CLIP and its like
        if hasattr(self.model.config, "mask_ratio"):  # a masked autoencoder hides patches at random
            self.model.config.mask_ratio = 0.0
        self._has_class_token = any("cls_token" in name for name in self.model.state_dict())
        self.processor = load_pretrained(snapshot, "AutoImageProcessor", backend="pil")
        self._options = {}
        if image_size:
            _resize(self.processor, image_size)
            if "interpolate_pos_encoding" in inspect.signature(self.model.forward).parameters:
                self._options = {"interpolate_pos_encoding": True}
        remedy = "try another `image_size`" if image_size else "choose another model"
        self._try_on(Image.linear_gradient("L").resize((64, 48)).convert("RGB"), remedy)

    def preprocess(self, rows: Iterable[Image.Image]) -> dict[str, Tensor]:
        # Or an image that is three pixels high would be taken for one with its channels first.
        layout = {"input_data_format": "channels_last", "return_tensors": "pt"}
        # One at a time, since a batch of photos at their real size can take gigabytes.
        each = [self.processor(image, **layout)["pixel_values"] for image in rows]
        return {"pixel_values": torch.cat(each)}

    def pooled(self, inputs: dict[str, Tensor]) -> Tensor:
        outputs = self.model(**inputs, **self._options)
        pooled: Tensor | None = outputs.get("pooler_output") if self._has_pooler else None
        if pooled is not None:
            return pooled.flatten(1)
        states: Tensor = outputs.last_hidden_state
        if states.ndim == 4:  # a feature map, with its channels first
            return states.mean((2, 3))
        return states[:, 0] if self._has_class_token else states.mean(1)


def _resize(processor: Any, side: int) -> None:
    """So that the model sees `side` pixels, and any crop keeps the same share of the image."""
    crops = getattr(processor, "do_center_crop", False)
    sizes = {key: dict(getattr(processor, key)) for key in ["size"] + ["crop_size"] * bool(crops)}
    usual = min(filter(None, sizes["crop_size" if crops else "size"].values()))
    for key, size in sizes.items():
        scaled = {edge: round(pixels * side / usual) for edge, pixels in size.items() if pixels}
        setattr(processor, key, type(getattr(processor, key))(**scaled))


class TextEncoder(Encoder):
    """Rows are strings, which are cut after `max_tokens`.

    The embedding is the tokens' mean, unless a sentence-transformers model has another `pooling`.
    """

    kind: ClassVar[Kind] = "text"

    def __init__(self, snapshot: Snapshot) -> None:
        super().__init__(snapshot)
        if hasattr(self.model, "decoder"):
            self.model = self.model.get_encoder()
        tokenizer = self.processor = load_pretrained(snapshot, "AutoTokenizer")
        if len(tokenizer) <= len(set(tokenizer.all_special_tokens)):
            raise BadInputError(f"{snapshot.name} has no tokenizer; save one in its folder")
        tokenizer.pad_token, tokenizer.padding_side = (
            tokenizer.pad_token or tokenizer.eos_token,
            "right",
        )
        self.max_tokens = min(
            snapshot.settings(SENTENCE_CONFIG).get("max_seq_length") or MAX_TOKENS,
            _positions(self.model),
            tokenizer.model_max_length,
        )
        modes = snapshot.settings(POOLING)
        first = modes.get("pooling_mode_cls_token") or modes.get("pooling_mode") == "cls"
        last = modes.get("pooling_mode_lasttoken") or modes.get("pooling_mode") == "lasttoken"
        self.pooling = "first" if first else "last" if last else "mean"
        self._try_on("a", "choose another model")

    def preprocess(self, rows: Iterable[str]) -> dict[str, Tensor]:
        # A tokenizer without special tokens would give an empty text no token at all.
        texts = [text or " " for text in rows]
        options = {"padding": True, "truncation": True, "max_length": self.max_tokens}
        found = self.processor(texts, **options, return_tensors="pt", return_attention_mask=True)
        return {name: found[name] for name in ("input_ids", "attention_mask")}

    def pooled(self, inputs: dict[str, Tensor]) -> Tensor:
        states: Tensor = self.model(**inputs).last_hidden_state
        if self.pooling == "first":
            return states[:, 0]
        mask = inputs["attention_mask"].to(states)
        if self.pooling == "last":
            mask = mask * (mask.cumsum(1) == mask.sum(1, keepdim=True))
        return (states * mask[..., None]).sum(1) / mask.sum(1, keepdim=True).clamp(min=1)


def _positions(model: Any) -> int:
    """RoBERTa and its like count from after their padding's index. XLNet's -1 means no limit."""
    most: int = getattr(model.config, "max_position_embeddings", -1)
    table = dict(model.named_modules()).get("embeddings.position_embeddings")
    padding = getattr(table, "padding_idx", None)
    return MAX_TOKENS if most < 0 else most if padding is None else most - int(padding) - 1


def kind_of(snapshot: Snapshot) -> Kind:
    return "images" if snapshot.reads_images else "text"


def load_encoder(name: str, revision: str | None = None, image_size: int | None = None) -> Encoder:
    """A process keeps one copy, which all callers share and none may change."""
    snapshot = locate(name, revision)
    if image_size and kind_of(snapshot) != "images":
        raise BadInputError(f"{name} reads text, so `image_size` has no effect; remove it")
    return _loaded(snapshot, image_size)


@lru_cache(maxsize=1)
def _loaded(snapshot: Snapshot, image_size: int | None) -> Encoder:
    is_of_images = kind_of(snapshot) == "images"
    return ImageEncoder(snapshot, image_size) if is_of_images else TextEncoder(snapshot)


def forget_encoder() -> None:
    """For a process that has only checked the encoder, and leaves the work to others."""
    _loaded.cache_clear()
