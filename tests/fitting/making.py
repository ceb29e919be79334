"""Small files of someone's own, and reading them."""

import csv
import random

import torch

from fedpersonal.config.own import OwnSettings
from fedpersonal.datasets.own import load, reading_anew
from fedpersonal.fitting.api import train

HEADER = ["person", "height", "income", "city", "when", "answer"]
TINY = {"methods.shared.steps": 4, "methods.mixed.steps": 6, "methods.boosting.steps": 8}
# These bring the recipe with networks.
NETWORKS = ["rounds=20", "evaluation.every=10", "model=auto"]


def table_rows(users=("007", "7", "Zoë"), rows=20, seed=0):
    """Each user has a threshold of its own."""
    chance = random.Random(seed)
    return [
        [
            user,
            f"{height:.2f}",
            "" if day % 7 == 3 else f"{chance.uniform(900, 9000):.1f}",
            chance.choice(["Köln", "Paris", "São Paulo", ""]),
            f"2024-03-{day % 28 + 1:02}",
            "tall" if height > 1.6 + 0.1 * (place % 3) else "short",
        ]
        for place, user in enumerate(users)
        for day in chance.sample(range(rows), rows)
        for height in [chance.uniform(1.4, 2.0)]
    ]


def write(path, rows, header=HEADER, encoding="utf-8", **dialect):
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", encoding=encoding, newline="") as file:
        csv.writer(file, **dialect).writerows([header, *rows])
    return path


def read(path, seed=0, **keys):
    with reading_anew():
        return load(OwnSettings.parse({"path": str(path), **keys}), seed)


def read_table(path, **keys):
    return read(path, **{"user": "person", "label": "answer"} | keys)


def floors_fit(data, out, *settings, **columns):
    """A blend of the two floors alone, which is the quickest fit."""
    return train(data, columns, out, ["methods=[]", *settings], report=False)


def content(population):
    """All that training would see."""
    users = [population.load(index) for index in range(len(population.users))]
    parts = [part for u in users for part in (u.train.all, u.validation, u.held_out) if part]
    values = [torch.cat([p.inputs.flatten(), p.targets]).tolist() for p in parts]
    return population.users, population.book.labels, values


def quick_fit(data, out, *settings, **columns):
    """Of a table."""
    tiny = [f"{key}={value}" for key, value in TINY.items()]
    return train(data, columns, out, [*tiny, *settings], report=False)
