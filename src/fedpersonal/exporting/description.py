"""model.json and README.md: what a graph takes and gives."""

from collections.abc import Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

from fedpersonal.config.own import OwnSettings
from fedpersonal.datasets.own.codebook import Codebook
from fedpersonal.datasets.own.columns import missing_markers
from fedpersonal.datasets.own.lags import DECAY, RECENT_STEPS
from fedpersonal.datasets.own.table import key
from fedpersonal.exporting.inputs import Input
from fedpersonal.exporting.predict import FORMAT
from fedpersonal.exporting.pretrained import tokenizer_of
from fedpersonal.exporting.saved import Saved
from fedpersonal.pretrained.hub import PREFIX
from fedpersonal.schema import Task

PACKAGES = {
    **dict.fromkeys(["ngrams", "summed-ngrams"], "scikit-learn"),
    **dict.fromkeys(["pixels", "photo"], "pillow"),
    **dict.fromkeys(["texts", "prompt"], "tokenizers<1"),  # 1.0 has another interface
}
README = """\
# A model from fedpersonal

It runs without fedpersonal, on Python 3.11 or later. In this folder:

```sh
pip install {packages}
python predict.py {example}
```

That prints a line of JSON for each row. In Python:

```python
from predict import Model

model = Model()
rows = model.read("{example}")
print(rows[0], model.predict(rows)[0])
```

| File | What it holds |
| --- | --- |
| `model.onnx` | The model, for any number of rows at once |
| `model.json` | Its inputs, outputs and labels, and the settings of its preprocessing |
| `predict.py` | The steps from a row to those inputs, with any `tokenizer.json` |
| `example*`, `expected.jsonl` | Made-up rows, and fedpersonal's outputs for them |
"""


def description(saved: Saved, inputs: Sequence[Input], outputs: list[str]) -> dict[str, Any]:
    book, pretrained = saved.book, saved.schema.encoder or saved.schema.base
    about = {
        "format": FORMAT,
        "fedpersonal": metadata.version("fedpersonal"),
        "user": saved.user,
        "methods": saved.shares,
        "kind": saved.kind,
        "pretrained": pretrained
        and {"name": _bare(pretrained.name), "revision": pretrained.revision},
        "requires": sorted(
            {"onnxruntime", *(PACKAGES.get(i.kind, "numpy") for i in inputs), "numpy"}
        ),
        "labels": _labels(saved),
        "outputs": outputs,
        "inputs": [own.as_json() for own in inputs],
    }
    if book and saved.settings and book.kind == "table":
        about["table"] = _table(saved, book, saved.settings)
    return about


def _bare(name: str) -> str:
    """Without the path of a folder on this machine."""
    bare = name.removeprefix(PREFIX)
    return Path(bare).name if Path(bare).is_absolute() else bare


def _labels(saved: Saved) -> list[str] | list[int]:
    numbers = list(range(saved.schema.outputs))
    if saved.book:
        return saved.book.labels
    if saved.kind == "text":
        return list(tokenizer_of(saved.schema).convert_ids_to_tokens(numbers))
    return [] if saved.schema.task is Task.REGRESSION else numbers


def _table(saved: Saved, book: Codebook, settings: OwnSettings) -> dict[str, Any]:
    time = book.time
    return {
        "user": saved.user,
        "user_column": settings.user,
        "columns": list(dict.fromkeys(column.name for column in book.needed)),
        "missing": sorted(missing_markers(settings)),
        "decimal": "," if book.decimal == "comma" else ".",
        "time": time
        and {
            "column": time.name,
            "are_dates": time.are_dates,
            "order": settings.dates or book.dates,
            "gap": time.gap,
            "usual": time.usual,
        },
        "lags": book.lags and _lags(saved, book, settings),
    }


def _lags(saved: Saved, book: Codebook, settings: OwnSettings) -> dict[str, Any]:
    assert book.lags and saved.history and settings.label
    own = saved.history.of_users([] if saved.user is None else [saved.user])
    return {
        **book.lags.model_dump(include={"count", "classes", "width"}),
        "decay": DECAY,
        "recent": RECENT_STEPS,
        "column": settings.label,
        "labels": book.labels,
        "exact": key(settings.label) in map(key, settings.exact),
        "unit": book.target_unit,
        **(book.target.model_dump() if book.target else {}),
        "history": sorted(zip(own.time.tolist(), own.label.tolist(), strict=True)),
    }
