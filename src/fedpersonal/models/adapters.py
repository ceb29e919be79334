"""A pretrained model with LoRA: low-rank updates of its layers, whose own weights never change."""

import copy
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any, Self

import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn import functional

from fedpersonal.core.tensors import Tensors
from fedpersonal.errors import BadInputError
from fedpersonal.pretrained.encoders import LENGTH, load_encoder
from fedpersonal.pretrained.language_models import load_language_model
from fedpersonal.schema import Schema
from fedpersonal.settings import nearest

# A layer's weight is W + SCALE * BA. In `peft` that is `lora_alpha` over `r`.
SCALE = 2


def is_transposed(layer: nn.Module) -> bool:
    """GPT-2's dense layers have a class of their own, with the inputs as the first axis."""
    return type(layer).__name__ == "Conv1D"


def _weight(layer: nn.Module) -> Tensor:
    weight = layer.get_parameter("weight")
    return weight.T if is_transposed(layer) else weight


class Factors(nn.Module):
    """Of one dense layer or convolution, in the shapes that `peft` has. A is frozen, and B is 0."""

    def __init__(self, layer: nn.Module, rank: int) -> None:
        super().__init__()
        outputs, *inputs = _weight(layer).shape
        drawn = torch.randn(rank, *inputs) * _weight(layer)[0].numel() ** -0.5
        self.lora_A = nn.Parameter(drawn, requires_grad=False)
        self.lora_B = nn.Parameter(torch.zeros(outputs, rank, *[1] * len(inputs[1:])))

    def add_to_outputs(self, layer: nn.Module, args: tuple[Tensor, ...], outputs: Tensor) -> Tensor:
        if isinstance(layer, nn.Conv2d):
            few = functional.conv2d(
                args[0], self.lora_A, None, layer.stride, layer.padding, layer.dilation
            )
            return outputs + functional.conv2d(SCALE * few, self.lora_B)
        few = functional.linear(args[0], self.lora_A)
        return outputs + functional.linear(SCALE * few, self.lora_B)

    @torch.no_grad()
    def add_to_weight(self, layer: nn.Module) -> None:
        weight = _weight(layer)
        weight += SCALE * (self.lora_B.flatten(1) @ self.lora_A.flatten(1)).view(weight.shape)


class Adapted(nn.Module):
    """`base` is what runs, and `model` the `transformers` model in it that has the layers `paths`.

    All adapters of a process share them. They are no submodules, so that nothing which is done to
    a network's tensors, such as sending, copying or saving, is done to theirs.
    """

    base: Any
    model: Any

    def __init__(
        self, schema: Schema, base: nn.Module, model: nn.Module, rank: int, targets: Sequence[str]
    ) -> None:
        super().__init__()
        self.__dict__.update(base=base, model=model)
        self.schema, self.rank, self.paths = schema, rank, _layers_to_adapt(model, targets)
        self.adapter = nn.ModuleList(Factors(model.get_submodule(p), rank) for p in self.paths)

    @property
    def factors(self) -> dict[str, Factors]:
        """By the name of their layer."""
        return dict(zip(self.paths, self.adapter, strict=True))  # type: ignore[arg-type]

    def run_base(self, device: torch.device, **inputs: Any) -> Any:
        if self.model.device != device:
            self.base.to(device)
        with ExitStack() as hooks:
            for path, own in self.factors.items():
                layer = self.model.get_submodule(path)
                hooks.enter_context(layer.register_forward_hook(own.add_to_outputs))
            return self.base(**inputs)

    def merged(self) -> Self:
        """An ordinary module, with a copy of the base in which the weights are W + BA."""
        merged = copy.deepcopy(self)
        for path, own in merged.factors.items():
            own.add_to_weight(merged.model.get_submodule(path))
        merged.paths, merged.adapter = [], nn.ModuleList()
        merged.base = merged.__dict__.pop("base")
        return merged


class AdaptedLanguageModel(Adapted):
    """From tokens to the logits of each one's successor. It has no head of its own."""

    def __init__(self, schema: Schema, rank: int, targets: Sequence[str]) -> None:
        assert schema.base
        model = load_language_model(schema.base.name, schema.base.revision)
        super().__init__(schema, model, model, rank, targets)
        (window,), most = schema.input_shape, getattr(model.config, "max_position_embeddings", None)
        if most and window > most:
            raise BadInputError(f"dataset.window: {schema.base.name} reads at most {most} tokens")

    def forward(self, tokens: Tensor) -> Tensor:
        logits: Tensor = self.run_base(tokens.device, input_ids=tokens, use_cache=False).logits
        # Some models have spare outputs, beyond their tokenizer's.
        return (
            logits
            if logits.shape[-1] == self.schema.outputs
            else logits[..., : self.schema.outputs]
        )


class AdaptedEncoder(Adapted):
    """A dense head on the encoder's embeddings and a row's other inputs."""

    def __init__(
        self, schema: Schema, rank: int, targets: Sequence[str], embeddings: int, others: int
    ) -> None:
        assert schema.base
        encoder = load_encoder(schema.base.name, schema.base.revision, schema.base.image_size)
        super().__init__(schema, encoder, encoder.model, rank, targets)
        self._embedded_width = embeddings * encoder.width
        self.head = nn.Linear(self._embedded_width + others, schema.outputs)
        for weight in self.head.parameters():
            nn.init.zeros_(weight)

    def head_for_unit_embeddings(self) -> Tensors:
        weight = self.head.weight.detach().clone()
        weight[:, : self._embedded_width] *= self.base.width**0.5
        return {"weight": weight, "bias": self.head.bias.detach()}

    def embedded(self, device: torch.device, **inputs: Tensor) -> Tensor:
        """With values of about 1, so that one learning rate suits the head and the adapter."""
        found: Tensor = self.run_base(device, **inputs) * self.base.width**0.5 / LENGTH
        return found


class AdaptedImageEncoder(AdaptedEncoder):
    """Pixels run from -2 to 2. The whole image is scaled to the model's size, and normalized."""

    black: Tensor
    white: Tensor

    def __init__(self, schema: Schema, rank: int, targets: Sequence[str]) -> None:
        super().__init__(schema, rank, targets, 1, 0)
        for colour in ("black", "white"):
            plain = self.base.preprocess([Image.new("RGB", (64, 64), colour)])["pixel_values"]
            self.register_buffer(colour, plain, persistent=False)

    def forward(self, images: Tensor) -> Tensor:
        shares, size = images / 4 + 0.5, self.black.shape[2:]
        if shares.shape[2:] != size:
            shrinks = shares.shape[2] > size[0]
            shares = functional.interpolate(shares, size, mode="bicubic", antialias=shrinks)
        pixels = self.black + (self.white - self.black) * shares.clamp(0, 1)
        logits: Tensor = self.head(self.embedded(images.device, pixel_values=pixels))
        return logits


class AdaptedTextEncoder(AdaptedEncoder):
    """For a table. The head reads each text's embedding, and then the row's other inputs."""

    def __init__(self, schema: Schema, rank: int, targets: Sequence[str]) -> None:
        others = [column.width for column in schema.columns if column.kind != "tokens"]
        super().__init__(schema, rank, targets, len(schema.columns) - len(others), sum(others))

    def forward(self, rows: Tensor) -> Tensor:
        columns = self.schema.columns
        parts = list(zip(columns, rows.split([column.width for column in columns], 1), strict=True))
        texts = [self._of_text(part.long()) for column, part in parts if column.kind == "tokens"]
        others = [part for column, part in parts if column.kind != "tokens"]
        logits: Tensor = self.head(torch.cat([*texts, *others], 1))
        return logits

    def _of_text(self, tokens: Tensor) -> Tensor:
        if not torch.compiler.is_compiling():  # padding that all rows have is time lost
            tokens = tokens[:, : max(int((tokens >= 0).any(0).sum()), 1)]
        mask = (tokens >= 0).long()
        return self.embedded(tokens.device, input_ids=tokens.clamp(min=0), attention_mask=mask)


def adapted(schema: Schema, *, rank: int, target_modules: Sequence[str] = ()) -> Adapted:
    if schema.task.reads_tokens:
        return AdaptedLanguageModel(schema, rank, target_modules)
    return (AdaptedTextEncoder if schema.columns else AdaptedImageEncoder)(
        schema, rank, target_modules
    )


def _layers_to_adapt(model: Any, targets: Sequence[str]) -> list[str]:
    """By default every dense layer between the embeddings and the outputs, or every convolution."""
    dense, convolutions = [], []
    for path, layer in model.named_modules():
        if layer is model.get_output_embeddings() or "pooler" in path:
            continue
        if isinstance(layer, nn.Linear) or is_transposed(layer):
            dense.append(path)
        elif isinstance(layer, nn.Conv2d) and layer.groups == 1 and layer.padding_mode == "zeros":
            convolutions.append(path)
    paths = dense + convolutions
    named = {end: [path for path in paths if f".{path}".endswith(f".{end}")] for end in targets}
    for end in (end for end, found in named.items() if not found):
        ends = dict.fromkeys(path.rpartition(".")[2] for path in paths)
        raise BadInputError(
            f"model.target_modules: there is no layer `{end}`; {nearest(end, ends)}"
        )
    chosen = {path for found in named.values() for path in found}
    return [path for path in paths if path in chosen] or dense or convolutions
