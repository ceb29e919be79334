"""An adapter as the files that `peft` opens."""

from pathlib import Path

from safetensors.torch import save_file

from fedpersonal.extras import import_extra
from fedpersonal.models.adapters import SCALE, Adapted, AdaptedEncoder, is_transposed
from fedpersonal.pretrained.hub import PREFIX
from fedpersonal.storage import storable

FILES = CONFIG, WEIGHTS, HEAD = (
    "adapter_config.json",
    "adapter_model.safetensors",
    "head.safetensors",
)


def save_for_peft(model: Adapted, folder: Path) -> None:
    """`PeftModel.from_pretrained(base, folder)` opens it. An encoder's head is a file apart."""
    peft, base = import_extra("peft", "pretrained", "`--format peft`"), model.schema.base
    assert base
    name, is_encoder = base.name.removeprefix(PREFIX), isinstance(model, AdaptedEncoder)
    peft.LoraConfig(
        r=model.rank,
        lora_alpha=SCALE * model.rank,
        target_modules=model.paths,
        fan_in_fan_out=is_transposed(model.model.get_submodule(model.paths[0])),
        task_type=None if is_encoder else "CAUSAL_LM",
        base_model_name_or_path=name,
        revision=None if Path(name).is_absolute() else base.revision,
    ).save_pretrained(folder)
    factors = {
        f"base_model.model.{path}.{factor}.weight": tensor
        for path, own in model.factors.items()
        for factor, tensor in own.state_dict().items()
    }
    save_file(storable(factors), folder / WEIGHTS, {"format": "pt"})
    if isinstance(model, AdaptedEncoder):
        # For embeddings of length 1, so that its reader needs no constant of ours.
        save_file(storable(model.head_for_unit_embeddings()), folder / HEAD)
