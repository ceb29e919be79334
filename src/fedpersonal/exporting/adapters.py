"""An adapter as the files that `peft` opens."""

import shutil
from pathlib import Path
from tempfile import TemporaryDirectory

from safetensors.torch import save_file

from fedpersonal.errors import BadInputError
from fedpersonal.experiments.swap import whole_run
from fedpersonal.exporting.saved import saved_model
from fedpersonal.extras import import_extra
from fedpersonal.models.adapters import SCALE, Adapted, AdaptedEncoder, is_transposed
from fedpersonal.models.blend import BlendedModel
from fedpersonal.pretrained.hub import PREFIX
from fedpersonal.storage import storable, writing
from fedpersonal.terminal_text import harmless

FILES = CONFIG, WEIGHTS, HEAD = (
    "adapter_config.json",
    "adapter_model.safetensors",
    "head.safetensors",
)
LABELS = "labels.json"


def export_adapter(folder: Path, user: str | None, method: str | None, out: Path) -> Path:
    """Of a blend, that of its largest part, since adapters whose answers are mixed are not one."""
    if out.is_file() or {file.name for file in out.glob("*")} - {*FILES, LABELS}:
        raise BadInputError(f"{out} holds other files than an adapter's; choose another --out")
    with whole_run(folder) as path:
        saved = saved_model(path, user, method)
    model, (label, *others) = saved.model, saved.shares
    if isinstance(model, BlendedModel):
        model = list(model.parts.values())[int(model.shares.argmax())]
    if not isinstance(model, Adapted):
        raise BadInputError(
            f"--format peft: the model of `{label}` has no adapter; train with model.adapter=lora"
        )
    with writing(out), TemporaryDirectory() as staged:
        save_for_peft(model, Path(staged))
        if saved.book:
            about = saved.book.model_dump_json(include={"format", "labels", "target"})
            Path(staged, LABELS).write_text(about + "\n", "utf-8")
        out.mkdir(parents=True, exist_ok=True)
        # The config goes first and comes last, so a folder that has one is whole.
        for name in (*FILES, LABELS):
            (out / name).unlink(missing_ok=True)
        for file in sorted(Path(staged).iterdir(), key=lambda file: file.name == CONFIG):
            shutil.move(file, out / file.name)
    lines = [f"Wrote the adapter of `{label}` to {out}", *filter(None, [saved.note])]
    if others:
        lines.append("That is the largest part of the user's blend; --method takes another.")
    print(harmless("\n".join(lines)))
    return out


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
