"""Compares exported models with `predict`, in a Python that has neither fedpersonal nor PyTorch.

Each case is fitted, and its first user's model is exported. The other Python then gets that user's
raw rows, as a CSV file or as image files.
"""

import argparse
import io
import json
import subprocess
import sys
from contextlib import redirect_stdout
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
from comparison.catalog import TABLES
from PIL import Image

import fedpersonal
from fedpersonal.datasets import cifar100
from fedpersonal.datasets.files import data_folder
from fedpersonal.fitting.api import train

# By name: the table, how many of its first rows are fitted, and the encoder.
CASES = {
    "WISDM": ("WISDM", None, None),
    "wagepan": ("wagepan", None, None),
    "ConvAbuse": ("ConvAbuse", 1000, None),
    "ConvAbuse-MiniLM": ("ConvAbuse", 1000, "hf:sentence-transformers/all-MiniLM-L6-v2"),
    "photos": (None, None, None),
    "photos-DINOv2": (None, None, "hf:facebook/dinov2-small"),
}
USERS, CLASSES, PHOTOS_OF_A_CLASS = 3, 4, 8
ABSENT = "fedpersonal", "torch", "transformers", "pandas"


def write_photos(folder: Path) -> Path:
    """CIFAR-100's, enlarged to several shapes and saved as JPEG."""
    path = data_folder() / "cifar100" / cifar100.UNPACKED / "test.bin"
    records = np.fromfile(path, np.uint8).reshape(-1, cifar100.RECORD_BYTES)
    for label in range(CLASSES):
        for number, own in enumerate(records[records[:, 1] == label][: USERS * PHOTOS_OF_A_CLASS]):
            (place := folder / f"user-{number % USERS}" / f"class-{label}").mkdir(
                parents=True, exist_ok=True
            )
            image = Image.fromarray(own[2:].reshape(3, 32, 32).transpose(1, 2, 0))
            image.resize((200 + 23 * number, 640 - 17 * number)).save(place / f"{number}.jpg")
    return folder


def compare(name: str, python: Path, folder: Path) -> list[object]:
    table, count, encoder = CASES[name]
    settings = {"dataset.encoder": encoder} if encoder else {}
    if table:
        rows, columns = TABLES[table].read()[:count], TABLES[table].arguments
        fit = train(rows, columns, folder / "fit", settings, report=False)
        users = rows[columns["user"]].astype(str)
        user, data = users.iloc[0], folder / "rows.csv"
        rows[users == user].to_csv(data, index=False)
        predicted, files = pd.DataFrame(fedpersonal.predict(fit, data)), [data]
    else:
        user, data = "user-0", write_photos(folder / "photos")
        settings |= {} if encoder else {"rounds": 20}
        fit = train(data, {}, folder / "fit", settings, report=False)
        predicted = pd.DataFrame(fedpersonal.predict(fit, data)).query("user == @user")
        files = list(predicted.file)
    export = fedpersonal.export(fit, user, out=folder / "export")
    command = [python, "-I", export / "predict.py", *files]
    lines = subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout.splitlines()
    found = pd.json_normalize(list(map(json.loads, lines)), sep="\n")
    if target := json.loads((fit / "codebook.json").read_bytes())["target"]:
        differences = (found.to_numpy() - predicted[found.columns].to_numpy()) / target["scale"]
    else:
        found = found.drop(columns="prediction")
        wanted = predicted[found.columns.str.replace("probabilities\n", "probability of ")]
        differences = found.to_numpy() - wanted.to_numpy()
    methods = ", ".join(sorted(json.loads((export / "model.json").read_bytes())["methods"]))
    megabytes = (export / "model.onnx").stat().st_size / 1e6
    return [name, methods, len(found), f"{megabytes:.2g}", f"{abs(differences).max():.1e}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("python", type=Path, help="that of the other virtual environment")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    given = parser.parse_args()
    finds = f"import importlib.util; print(*filter(importlib.util.find_spec, {ABSENT}), end='')"
    if present := subprocess.check_output([given.python, "-I", "-c", finds], text=True):
        sys.exit(f"{given.python} has {present}; give one that has not")
    print("| Case | The user's blend | Rows | MB | Largest difference |\n" + "| --- " * 5 + "|")
    for name in given.cases:
        with TemporaryDirectory() as folder, redirect_stdout(io.StringIO()):
            cells = compare(name, given.python, Path(folder))
        print("|", " | ".join(map(str, cells)), "|", flush=True)


if __name__ == "__main__":
    main()
