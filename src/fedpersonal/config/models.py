"""The built-in networks' settings."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from fedpersonal.errors import BadInputError
from fedpersonal.pretrained.hub import PREFIX, full_name
from fedpersonal.registry import NETWORKS
from fedpersonal.schema import Schema
from fedpersonal.settings import Count, Settings, Several

WIDTHS: dict[str, dict[str, dict[str, Any]]] = {
    "vgg": {
        "small": {"channels": [16, 32, 64], "convolutions": 1, "latent": 128, "hidden": 128},
        "full": {"channels": [64, 128, 256], "convolutions": 2, "latent": 512, "hidden": 512},
    },
    "lstm": {"small": {"latent": 32, "hidden": 64}, "full": {"latent": 100, "hidden": 100}},
    "recurrent": {
        "small": {"latent": 64, "hidden": 32, "layers": 1},
        "full": {"latent": 256, "hidden": 512, "layers": 2},
    },
    "mlp": {"small": {"latent": 32, "hidden": 64}, "full": {"latent": 128, "hidden": 512}},
    "plain": {"small": {"latent": 40, "hidden": 40}, "full": {"latent": 256, "hidden": 256}},
}
# By the number of a row's axes, with tokens as 0.
FITTING = {0: "recurrent", 1: "mlp", 3: "vgg"}
DEFAULT_ENCODERS = {
    "images": f"{PREFIX}facebook/dinov2-small",
    "text": f"{PREFIX}sentence-transformers/all-MiniLM-L6-v2",
}
OF_A_PRETRAINED_MODEL = "revision", "image_size", "adapter", "rank", "target_modules"

ImageSize = Annotated[int, Field(ge=8, le=2048)]


class EncoderSettings(Settings):
    """A frozen pretrained encoder. A bare name stands for a mapping with that `name`."""

    name: str
    """A Hugging Face model's name or folder, or `auto` for the usual one for the data."""
    revision: str | None = None
    """The Hub's branch, tag or commit. By default it is the copy that this machine has, or else
    the latest."""
    image_size: ImageSize | None = None
    """The pixels on a side at which the encoder sees images. By default it is the model's own."""

    @model_validator(mode="before")
    @classmethod
    def _spell_out(cls, given: Any) -> Any:
        return {"name": given} if isinstance(given, str) else given

    @field_validator("name")
    @classmethod
    def _in_full(cls, name: str) -> str:
        return name if name == "auto" else full_name(name)

    def name_for(self, kind: str) -> str:
        return DEFAULT_ENCODERS[kind] if self.name == "auto" else self.name


class ModelSettings(Settings):
    """The network that the methods train: a built-in one, a pretrained one, or one of your own."""

    name: str
    """`vgg` for images, `mlp` or `plain` for any numbers, `lstm` or `recurrent` for tokens, or
    `auto` to suit your own data. A pretrained model is `hf:` and a Hugging Face name or folder. A
    network of your own is `package.module:function`, or an entry point."""
    size: Literal["small", "full"] = "small"
    """It gives the widths that are not set. `small` trains on two cores, and `full` wants a GPU."""
    shallow: bool = False
    """For `vgg` and `mlp`: leave out the hidden dense layers, so that the head is one layer."""
    latent: Count | None = None
    """The width of the encoder's output."""
    hidden: Count | None = None
    """The width of the hidden layers or, for `recurrent`, of the embedding."""
    channels: Annotated[list[Count], Field(min_length=1)] | None = None
    """For `vgg`, the channels of each block."""
    convolutions: Count | None = None
    """For `vgg`, how many convolutions a block has."""
    layers: Count | None = None
    """For `recurrent`, how many LSTM layers it has."""
    context: Count | None = None
    """For `recurrent`, how many of the latest tokens it reads. By default it reads all."""
    head: str | None = None
    """The name of the submodule that is the head. By default it is the largest that can be one."""
    revision: str | None = None
    """For a pretrained model, the Hub's branch, tag or commit. By default it is the copy that this
    machine has, or else the latest."""
    image_size: ImageSize | None = None
    """For a pretrained model, the pixels on a side at which it sees images. Fewer are quicker and
    less accurate. By default it is the model's own size."""
    adapter: Literal["lora"] | None = None
    """For a pretrained model, `lora` trains a low-rank adapter in it. By default it is frozen."""
    rank: Count | None = None
    """The adapter's rank; 8 by default."""
    target_modules: Several[str] | None = None
    """The layers that get an adapter, by the ends of their names, such as `[query, value]`. By
    default all dense layers do or, in a model without any, all convolutions."""

    @field_validator("name")
    @classmethod
    def _in_full(cls, name: str) -> str:
        return full_name(name) if name.startswith(PREFIX) else name

    @model_validator(mode="after")
    def _resolve(self) -> Self:
        if self.is_pretrained:
            self._refuse_all_but(OF_A_PRETRAINED_MODEL, "a pretrained model")
            self._only_when(bool(self.adapter), "`adapter: lora`", rank=8, target_modules=None)
            return self
        if self.image_size:
            raise ValueError(
                f"`image_size` has no effect without `name: {PREFIX}...`; for your own images, set "
                "dataset.image_size or, with an encoder, dataset.encoder.image_size"
            )
        if self.adapter:
            raise ValueError(
                f"`adapter` has no effect without a pretrained model; name one as `name: {PREFIX}"
                "...`, and give no --encoder, which is frozen"
            )
        if "/" in self.name and ":" not in self.name:
            raise ValueError(f"a pretrained model's name has a prefix: `{PREFIX}{self.name}`")
        self._only_when(False, f"`name: {PREFIX}...`", **dict.fromkeys(OF_A_PRETRAINED_MODEL))
        if self.name == "auto":
            for key in self.model_fields_set - {"name", "size"}:
                if getattr(self, key):
                    raise ValueError(f"`{key}` needs a `name`: one of {', '.join(WIDTHS)}")
            return self
        if self.is_imported:
            NETWORKS.check(self.name, "model")
            self._refuse_all_but(("head",), "a network of your own")
            return self
        widths = WIDTHS[self.name][self.size]
        if self.shallow and self.name not in ("vgg", "mlp"):
            raise ValueError("`shallow` is for `vgg` and `mlp`; remove it")
        self._only_when(not self.shallow, "`shallow: false`", hidden=widths["hidden"])
        for key in ("latent", "channels", "convolutions"):
            self._only_when(key in widths, "`name: vgg`", **{key: widths.get(key)})
        recurrent = self.name == "recurrent"
        self._only_when(recurrent, "`name: recurrent`", layers=widths.get("layers"), context=None)
        return self

    def _refuse_all_but(self, keys: tuple[str, ...], what: str) -> None:
        for key, field in type(self).model_fields.items():
            if key not in ("name", *keys) and getattr(self, key) != field.default:
                raise ValueError(f"`{key}` has no effect on {what}; remove it")

    @property
    def is_pretrained(self) -> bool:
        return self.name.startswith(PREFIX)

    @property
    def is_imported(self) -> bool:
        return self.name not in (*WIDTHS, "auto") and not self.is_pretrained

    @property
    def encoder(self) -> EncoderSettings | None:
        """The frozen encoder, on whose embeddings the methods run."""
        return self.for_own_data.get("encoder")

    @property
    def for_own_data(self) -> dict[str, EncoderSettings]:
        """The key by which someone's own data is told of a pretrained model."""
        if not self.is_pretrained:
            return {}
        own = EncoderSettings(name=self.name, revision=self.revision, image_size=self.image_size)
        return {"base" if self.adapter else "encoder": own}

    def network(self, schema: Schema) -> dict[str, Any]:
        """The arguments of `build_network`."""
        fitting = FITTING.get(0 if schema.task.reads_tokens else len(schema.input_shape), "mlp")
        if schema.fields and not self.is_imported:
            raise BadInputError("model.name: rows with several inputs need a network of your own")
        if self.adapter:
            return {
                "name": "adapted",
                "rank": self.rank,
                "target_modules": self.target_modules or [],
            }
        if self.encoder or self.name == "auto":
            if schema.encoder and not schema.columns:
                return {"name": "head"}
            return ModelSettings(name=fitting, size=self.size).network(schema)
        on_tokens = self.name in ("lstm", "recurrent")
        misread = on_tokens != schema.task.reads_tokens or (self.name == "vgg" != fitting)
        if misread and not self.is_imported:
            raise BadInputError(f"model.name: `{self.name}` cannot read this data; use `{fitting}`")
        return self.model_dump(exclude={"size", "shallow", "head"}, exclude_none=True)
