"""Made-up rows for an export, and what fedpersonal itself answers for them."""

import json
import math
from datetime import UTC, datetime
from pathlib import Path
from random import Random
from string import ascii_lowercase
from typing import Any

import numpy as np
import torch
from PIL import Image

from fedpersonal.core.inputs import predict
from fedpersonal.datasets.own import read_source
from fedpersonal.datasets.own.codebook import Codebook, Column, Scaling
from fedpersonal.datasets.own.pictures import photo
from fedpersonal.exporting.pretrained import tokenizer_of
from fedpersonal.exporting.saved import Saved
from fedpersonal.fitting.predictions import outputs_of
from fedpersonal.pretrained.encoders import load_encoder
from fedpersonal.schema import Task

# Where rows or their outputs are large, few do.
ROWS, FEW_ROWS = 100, 6
# Of a table's cells, so many are missing, and as many are new to the fit.
SHARE_ODD = 0.05
WORDS = "the a you I is not very good bad no yes what why please thanks it's Café ? ! 42"


def write_examples(saved: Saved, folder: Path) -> list[Path]:
    """They hold nothing of anyone's rows that the model does not."""
    book, random = saved.book, Random(0)
    if saved.kind == "images":
        return [_write_image(folder, number) for number in range(1, FEW_ROWS + 1)]
    if saved.kind == "text":
        return [_write_text(folder, number, random) for number in range(1, FEW_ROWS + 1)]
    if book is None:
        return [_write_array(saved, folder / "example.npy")]
    if book.kind == "tokens":
        separator = {"words": " ", "characters": ""}.get(str(book.tokens), "\n")
        text = separator.join(random.choices([*book.labels[1:], "~"], k=ROWS))
        file = folder / "example.txt"
    else:
        rows = (_row(saved, book, random) for _ in range(ROWS))
        text = "\n".join(json.dumps(row, ensure_ascii=False) for row in rows)
        file = folder / "example.jsonl"
    file.write_text(text + "\n", "utf-8")
    return [file]


def expected_outputs(saved: Saved, files: list[Path]) -> dict[str, np.ndarray]:
    """By the reader and the model that `predict` uses. Without an interval, its ends are NaN."""
    if saved.kind == "text":
        return {"probabilities": np.stack([_next_token(saved, file) for file in files])}
    inputs = torch.from_numpy(np.concatenate([_encoded(saved, file) for file in files]))
    outputs = outputs_of(saved.model, inputs, saved.target, saved.width)
    if saved.target:
        return dict(zip(("prediction", "lower", "upper"), outputs.T.numpy(), strict=True))
    if saved.schema.task is Task.REGRESSION:
        return {"prediction": outputs.squeeze(1).double().numpy()}
    return {"probabilities": outputs.softmax(-1).numpy()}


def _next_token(saved: Saved, file: Path) -> np.ndarray:
    tokens = tokenizer_of(saved.schema)(file.read_text("utf-8"), verbose=False)["input_ids"]
    last = torch.tensor([tokens[-saved.schema.input_shape[0] :]])
    return predict(saved.model, last)[0, -1].softmax(0).numpy()


def _encoded(saved: Saved, file: Path) -> np.ndarray:
    if saved.kind == "images" and not saved.book and (info := saved.schema.encoder):
        return load_encoder(*info[:3]).embed([photo(file.read_bytes(), file, None)]).numpy()
    if not (saved.book and saved.settings):
        return np.asarray(np.load(file))
    of_the_file = {"path": str(file), "decimal": "point", "encoding": "utf-8", "partitioner": None}
    source = read_source(saved.settings.model_copy(update=of_the_file), saved.book)
    source.users, source.history = [saved.user or ""], saved.history
    return source.encoder(saved.book)(np.arange(len(source)))


def _write_array(saved: Saved, file: Path) -> Path:
    schema, random = saved.schema, np.random.default_rng(0)
    size = math.prod(schema.input_shape) + math.prod(schema.target_shape) * schema.outputs
    shape = FEW_ROWS if size > ROWS else ROWS, *schema.input_shape
    if schema.task.reads_tokens:
        np.save(file, random.integers(schema.outputs, size=shape))
    else:
        np.save(file, random.standard_normal(shape, np.float32))
    return file


def _write_image(folder: Path, number: int) -> Path:
    """Patches of colour, in several sizes and shapes, and some with transparency."""
    random, is_jpeg = np.random.default_rng(number), number % 2
    patches = random.integers(256, size=(1 + number, 5, 3 if is_jpeg else 4), dtype=np.uint8)
    file = folder / f"example-{number}.{'jpg' if is_jpeg else 'png'}"
    Image.fromarray(patches).resize(tuple(random.integers(20, 60 * number, 2).tolist())).save(file)
    return file


def _write_text(folder: Path, number: int, random: Random) -> Path:
    file = folder / f"example-{number}.txt"
    file.write_text(" ".join(random.choices(WORDS.split(), k=number**3)), "utf-8")
    return file


def _row(saved: Saved, book: Codebook, random: Random) -> dict[str, Any]:
    # A text that recurs is also an id, and has a column for each.
    row = {c.name: _cell(c, random) for c in random.sample(book.needed, len(book.needed))}
    row = {column.name: row[column.name] for column in book.needed}
    if time := book.time:
        moment = time.scaling.center + time.scaling.scale * random.uniform(-2, 3)
        if random.random() < SHARE_ODD:
            row[time.name] = None
        elif time.are_dates and not any(c.scaling for c in book.columns if c.name == time.name):
            row[time.name] = datetime.fromtimestamp(round(moment), UTC).isoformat()
        else:
            row[time.name] = round(moment) if time.are_dates else moment
    if book.lags and saved.settings and random.random() < 0.5:
        label = _number(book.target, book.target_unit, random) if book.target else None
        row[str(saved.settings.label)] = random.choice(book.labels) if book.labels else label
    return row


def _cell(column: Column, random: Random) -> Any:
    if (chance := random.random()) < SHARE_ODD:
        return None
    if column.scaling:
        return _number(column.scaling, column.unit, random)
    if column.categories:
        return "something new" if chance < 2 * SHARE_ODD else random.choice(column.categories)
    # Hashing gives any run of letters the weights of some n-gram that the fit has seen.
    words = [*WORDS.split(), *("".join(random.choices(ascii_lowercase, k=6)) for _ in range(9))]
    return " ".join(random.choices(words, k=random.randint(1, 20)))


def _number(scaling: Scaling, unit: str | None, random: Random) -> float | str:
    digits = 4 - math.floor(math.log10(scaling.scale))
    number = round(random.gauss(scaling.center, scaling.scale), digits)
    return f"{number:.{max(digits, 4)}f}%" if unit == "%" else number
