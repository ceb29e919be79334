"""`export`, for Python and the command line alike."""

import json
import os
import shlex
import shutil
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from fedpersonal.core.devices import using_threads
from fedpersonal.errors import BadInputError, describe
from fedpersonal.experiments.swap import whole_run
from fedpersonal.exporting.adapters import export_adapter
from fedpersonal.exporting.alternatives import advice
from fedpersonal.exporting.examples import expected_outputs, write_examples
from fedpersonal.exporting.forms import NotExportableError, SearchesError
from fedpersonal.exporting.pretrained import write_tokenizer
from fedpersonal.exporting.saved import Saved, saved_model
from fedpersonal.extras import import_extra
from fedpersonal.models.gaussian_process import KernelModel
from fedpersonal.settings import nearest
from fedpersonal.storage import model_file, writing
from fedpersonal.terminal_text import harmless

ABOUT, EXPORTS = "model.json", "exports"
FORMATS = "onnx", "peft"
# In a probability, or in standard deviations of a quantity.
TOLERANCE = 1e-4


def export(
    folder: str | os.PathLike[str],
    user: str | None = None,
    *,
    method: str | None = None,
    out: str | os.PathLike[str] | None = None,
    format: str = "onnx",
) -> Path:
    """Writes `user`'s whole model, or else the shared one, as ONNX. Returns the folder with it.

    `method` is a label, whose model takes the place of a fit's blend. With the `format` `peft`,
    it writes the model's adapter alone.
    """
    if format not in FORMATS:
        raise BadInputError(f"--format {format}: {nearest(format, FORMATS)}")
    for module in ("onnx", "onnxruntime", "onnxscript") if format == "onnx" else ():
        import_extra(module, "export", "`export`")
    user = None if user is None else str(user)
    target = Path(out).expanduser() if out else Path(EXPORTS, Path(model_file(user)).stem)
    if format == "peft":
        return export_adapter(Path(folder).expanduser().absolute(), user, method, target)
    earlier = _earlier_files(target)
    with whole_run(Path(folder).expanduser().absolute()) as path, using_threads(1):
        saved = saved_model(path, user, method)
        with writing(target), TemporaryDirectory() as staged:
            try:
                about = _write(saved, Path(staged))
            except NotExportableError as error:
                networks = isinstance(error, SearchesError) or not [*saved.model.parameters()]
                raise BadInputError(
                    f"{_title(saved)} cannot be exported: {error}. "
                    + advice(path, saved, method, networks)
                ) from None
            _install(Path(staged), target, earlier)
    print(harmless("\n".join(_summary(saved, about, target))))
    return target


def _write(saved: Saved, folder: Path) -> dict[str, Any]:
    # Here, since they need the extra.
    from fedpersonal.exporting import predict
    from fedpersonal.exporting.description import README, description
    from fedpersonal.exporting.graph import Whole, write_graph

    whole, target = Whole(saved), saved.target
    write_graph(whole, folder / "model.onnx")
    if saved.kind != "array":
        write_tokenizer(saved.schema, folder / "tokenizer.json")
    about = description(saved, whole.inputs.inputs, whole.outputs)
    _write_json(folder / ABOUT, about)
    shutil.copyfile(predict.__file__, folder / "predict.py")
    examples = write_examples(saved, folder)
    expected = {
        name: own
        for name, own in expected_outputs(saved, examples).items()
        if name in whole.outputs
    }
    about["check"] = {
        "examples": [file.name for file in examples],
        "difference": _checked(folder, examples, expected, target.scale if target else 1),
    }
    rows = zip(*(own.tolist() for own in expected.values()), strict=True)
    lines = (json.dumps(dict(zip(expected, row, strict=True))) + "\n" for row in rows)
    (folder / "expected.jsonl").write_text("".join(lines))
    readme = README.format(packages=_quoted(about["requires"]), example=examples[0].name)
    (folder / "README.md").write_text(readme)
    about["files"] = sorted(file.name for file in folder.iterdir())
    _write_json(folder / ABOUT, about)
    return about


def _quoted(requirements: list[str]) -> str:
    """In the quotation marks that every shell knows."""
    return " ".join(f'"{own}"' if "<" in own else own for own in requirements)


def _write_json(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=1, ensure_ascii=False) + "\n", "utf-8")


def _checked(
    folder: Path, examples: list[Path], expected: dict[str, np.ndarray], unit: float
) -> float:
    """The largest difference, when the files are used as their reader will use them."""
    from fedpersonal.exporting.predict import Model

    try:
        model = Model(folder)
        found = model.run(rows := [row for file in examples for row in model.read(file)])
        model.run(rows[:1])
    except Exception as error:  # ONNX Runtime's errors have no other base
        raise NotExportableError(f"its ONNX form does not run ({describe(error)})") from error
    difference = float(np.max([abs(found[name] - own) for name, own in expected.items()])) / unit
    if not difference <= TOLERANCE:
        raise NotExportableError(
            f"on made-up rows ONNX is off by {difference:.2g}, which is over {TOLERANCE}"
        )
    return difference


def _earlier_files(folder: Path) -> list[Path]:
    """Those of an export that is there. Any other folder must be empty."""
    if folder.is_file():
        raise BadInputError(f"{folder} is a file; give a folder as --out")
    if not (files := list(folder.glob("*"))):
        return []
    with suppress(OSError, ValueError, KeyError, TypeError):
        about = json.loads((folder / ABOUT).read_bytes())
        if about["fedpersonal"]:
            return [file for file in files if file.name in about["files"]]
    raise BadInputError(f"{folder} holds other files than an export's; choose another --out")


def _install(staged: Path, folder: Path, earlier: list[Path]) -> None:
    """The graph goes first and comes last, so a folder that has one is whole."""
    for file in sorted(earlier, key=lambda file: file.suffix != ".onnx"):
        if file.name != ABOUT:
            file.unlink()
    folder.mkdir(parents=True, exist_ok=True)
    for file in sorted(staged.iterdir(), key=lambda f: (f.suffix == ".onnx", f.name != ABOUT)):
        shutil.move(file, folder / file.name)


def _title(saved: Saved) -> str:
    methods = ", ".join(f"`{label}`" for label in saved.shares)
    return (
        "the shared model" if saved.user is None else f"the model of {saved.user!r}"
    ) + f" ({methods})"


def _summary(saved: Saved, about: dict[str, Any], folder: Path) -> list[str]:
    unit = " standard deviations" * bool(saved.target)
    files = (str(folder / name) for name in ("predict.py", about["check"]["examples"][0]))
    private = ["rows, coded"] * any(isinstance(m, KernelModel) for m in saved.model.modules())
    private += ["labels, with their times"] * bool(saved.history and saved.user is not None)
    return [
        f"Wrote {_title(saved)} to {folder}",
        *filter(None, [saved.note]),
        f"On made-up rows it is within {about['check']['difference']:.1g}{unit} of fedpersonal's.",
        *(f"It holds the user's {what}, so guard it as you would those." for what in private),
        f"Next:  pip install {_quoted(about['requires'])}",
        f"       {shlex.join(['python', *files])}",
    ]
