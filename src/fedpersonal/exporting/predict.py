"""Runs the model that `fedpersonal export` wrote into this file's folder. It needs no fedpersonal.

    python predict.py FILE...

prints a line of JSON for each row. In Python, `Model().predict(rows)` gives the same. A row is a
dict for a table, a file for an image, the tokens so far for a sequence, the text so far for a
language model, or else an array.
"""

import csv
import json
import math
import re
import sys
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import UTC, datetime
from decimal import Context
from functools import cached_property
from itertools import groupby
from pathlib import Path
from typing import Any
from unicodedata import normalize
from zlib import crc32

import numpy as np
import onnxruntime

FORMAT = 1
# A pretrained model needs much memory for each row.
ROWS_AT_ONCE, ROWS_IF_PRETRAINED = 256, 4

Keys = dict[str, Any]


class Model:
    def __init__(self, folder: str | Path = Path(__file__).parent) -> None:
        self.folder = Path(folder)
        self.about: Keys = json.loads((self.folder / "model.json").read_bytes())
        if self.about["format"] != FORMAT:
            raise ValueError(f"{folder} has another format; use the predict.py that is in it")
        self.session = onnxruntime.InferenceSession(
            self.folder / "model.onnx", providers=["CPUExecutionProvider"]
        )

    def predict(self, rows: Sequence[Any]) -> list[Keys]:
        """For each row, the `prediction` with all `probabilities`, or with any interval."""
        outputs, labels = self.run(rows), self.about["labels"]
        answers = [
            dict(zip(outputs, own, strict=True)) for own in zip(*outputs.values(), strict=True)
        ]
        if not labels:
            return [{name: own.tolist() for name, own in answer.items()} for answer in answers]
        return [
            {
                "prediction": np.array(labels)[own.argmax(-1)].tolist(),
                "probabilities": dict(zip(labels, own.T.tolist(), strict=True)),
            }
            for own in outputs.get("probabilities", ())
        ]

    def run(self, rows: Sequence[Any]) -> dict[str, np.ndarray]:
        """The graph's outputs, by name."""
        if self.about["kind"] == "table":
            rows = Table(self.about["table"]).rows(rows)
        step = ROWS_IF_PRETRAINED if self.about["pretrained"] else ROWS_AT_ONCE
        parts = [
            self.session.run(None, self._inputs(rows[start : start + step]))
            for start in range(0, len(rows), step)
        ]
        outputs = zip(self.about["outputs"], zip(*parts, strict=True), strict=False)
        return {name: np.concatenate(own) for name, own in outputs}

    def _inputs(self, rows: Sequence[Any]) -> dict[str, np.ndarray]:
        found = {}
        for own in self.about["inputs"]:
            values = list(INPUTS[own["kind"]](rows, own, self))
            array = np.asarray(values, object if own["type"] == "string" else own["type"])
            found[own["name"]] = array.reshape(len(rows), *(size or -1 for size in own["shape"]))
        return found

    @cached_property
    def tokenizer(self) -> Any:
        from tokenizers import Tokenizer

        return Tokenizer.from_file(str(self.folder / "tokenizer.json"))

    def read(self, file: str | Path) -> list[Any]:
        """The rows of a CSV or JSON Lines file, an image, a text or a NumPy file."""
        file, kind = Path(file), self.about["kind"]
        if kind == "images":
            return [file]
        if kind == "text":
            return [file.read_text("utf-8-sig")]
        if kind == "array":
            return list(np.load(file))
        if kind == "tokens":
            (own,), text = self.about["inputs"], file.read_text("utf-8-sig")
            found = split_tokens(text, own["unit"])
            return [found[max(end - own["shape"][0], 0) : end] for end in range(1, len(found) + 1)]
        with file.open(encoding="utf-8-sig", newline="") as lines:
            if file.suffix.lower() in (".jsonl", ".ndjson"):
                return [json.loads(line) for line in lines if line.strip()]
            return read_csv(list(lines), self.about["table"])


# Tables


def read_csv(lines: list[str], table: Keys) -> list[Keys]:
    """The separator is the one that gives the header the most columns."""
    readers = [csv.reader(lines, delimiter=each, skipinitialspace=True) for each in ",;\t|"]
    header, reader = max(((next(filter(None, r), []), r) for r in readers), key=lambda h: len(h[0]))
    check_header(header, table)
    rows = []
    for cells in (own for own in reader if own[1:] or "".join(own).strip()):
        if len(cells) < len(header) or any(cells[len(header) :]):
            raise ValueError(
                f"line {reader.line_num} does not have the header's {len(header)} cells"
            )
        rows.append(dict(zip(header, cells, strict=False)))
    return rows


def check_header(header: Iterable[Any], table: Keys) -> None:
    """A single row may leave out a value that is missing, but a whole table has all columns."""
    given = set(map(key, header))
    for column in table["columns"]:
        if key(column) not in given and key(column).partition(".")[0] not in given:
            raise ValueError(f"the table has no column {column!r}")


def key(column: Any) -> str:
    return " ".join(normalize("NFC", str(column)).split()).casefold()


def as_text(value: Any) -> str:
    if isinstance(value, str):
        return value.strip()
    text = str(value)
    return "" if text in ("None", "nan", "NaT", "<NA>") else text.removesuffix(".0")


def meaning(text: str) -> str:
    """The same for `Rome` and `ROME`, for `1` and `1.00`, and for `true` and `1`."""
    marks = str.maketrans("’‘\N{EN DASH}\N{MINUS SIGN}", "''--", "\u200b\ufeff\xad")
    text = " ".join(normalize("NFKC", text).casefold().translate(marks).split())
    if re.fullmatch(r"[-+]?(\d+(\.\d*|,\d\d?)?|\.\d+)(e[-+]?\d\d?)?", text, re.ASCII):
        exact = Context(prec=999)
        return f"{exact.create_decimal(text.replace(',', '.')).normalize(exact):f}"
    return {"false": "0", "true": "1"}.get(text, text)


class Names:
    """Categories or labels. Unless they are `exact`, any spelling of one finds it."""

    def __init__(self, names: list[str], exact: bool) -> None:
        self._written = {name: name for name in names}
        self._meant = {} if exact else {meaning(name): name for name in names}

    def find(self, text: str) -> str:
        found = self._written.get(text, self._written.get(normalize("NFKC", text)))
        return self._meant.get(meaning(text), text) if found is None else found


class Row:
    """A table's row. `Table` gives it its `time` and `lags`."""

    def __init__(self, number: int, cells: Mapping[Any, Any], table: Keys) -> None:
        self._place, self._table = f"row {number}", table
        self.cells = {key(column): value for column, value in flat(cells).items()}
        self.time, self.lags, self.last_label = math.nan, np.empty(0), 0.0

    def problem(self, column: str, text: str) -> ValueError:
        return ValueError(
            f"{self._place}, column {column!r}: {self.cells[key(column)]!r:.60} {text}"
        )

    def text(self, column: str, required: bool = False) -> str:
        """A missing value is ""."""
        if required and key(column) not in self.cells:
            raise ValueError(f"{self._place} has no column {column!r}")
        text = as_text(self.cells.get(key(column)))
        return "" if text in self._table["missing"] else text

    def number(self, column: str, unit: str | None = None, required: bool = False) -> float:
        """A missing value is NaN."""
        if not (text := self.text(column, required)):
            return math.nan
        bare = normalize("NFKC", text.replace(unit or "", "")).replace("\N{MINUS SIGN}", "-")
        readings = {mark: read_number(bare.strip(), mark) for mark in ".,"}
        found = {number for number in readings.values() if abs(number) < 1e100}
        mark = self._table["decimal"] if isinstance(self.cells[key(column)], str) else "."
        if len(found) > 1 and mark in text:
            found = {readings[mark]}
        if len(found) != 1:
            raise self.problem(column, "is no number, or could be read as two; write it as 1234.5")
        if unit == "%" and unit not in text and 0 < abs(min(found)) < 2:
            raise self.problem(column, "may be a fraction or a percentage; write it with %")
        return found.pop()

    def seconds(self, column: str) -> float:
        """Since 1970. A time without a zone counts as UTC, and a missing one is NaN."""
        if not (text := self.text(column)):
            return math.nan
        if re.fullmatch(r"\d{9,19}(\.\d+)?", text):
            for unit in (1, 1e3, 1e6, 1e9):
                if 3e8 <= float(text) / unit < 2**32:
                    return float(text) / unit
        try:
            moment = datetime.fromisoformat(as_iso(text, self._table["time"]["order"]))
        except ValueError:
            raise self.problem(column, "is no date; write it as 2024-12-31 23:59") from None
        return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()


def as_iso(text: str, order: str | None) -> str:
    """Where the day and the month could be swapped, they have the `order` of the fit's dates."""
    text = re.sub(r"(^|\s)(?=\d:)", r"\g<1>0", text)
    if not (found := re.fullmatch(r"(\d{1,4})([-/.])(\d\d?)\2(\d{1,4})(\D.*)?", text)):
        return re.sub(r"^(?=\d\d:)", "1970-01-01 ", text)
    first, mark, second, third, rest = found.groups("")
    if len(first) == 4:
        return f"{first}-{second:0>2}-{third:0>2}{rest}"
    if order == "day-first" or (mark == "." and not order):
        return f"{third}-{second:0>2}-{first:0>2}{rest}"
    swapped = order == "month-first" and mark != "."
    return f"{third}-{first:0>2}-{second:0>2}{rest}" if swapped else text


def flat(cells: Mapping[Any, Any], prefix: str = "") -> Keys:
    """`{"a": [1, 2]}` has the columns `a.0` and `a.1`."""
    found: Keys = {}
    for name, value in cells.items():
        if isinstance(value, list | tuple | np.ndarray):
            value = dict(enumerate(value))
        column = f"{prefix}{name}"
        found |= flat(value, f"{column}.") if isinstance(value, dict) else {column: value}
    return found


def read_number(text: str, decimal: str) -> float:
    """NaN if it is none with this decimal mark."""
    group = "[,' ’]" if decimal == "." else "[.' ’]"
    whole = rf"\d+|[1-9]\d{{0,2}}({group}\d{{3}})+"
    if not re.fullmatch(
        rf"[-+]?\s*(({whole})([{decimal}]\d*)?|[{decimal}]\d+)([eE][-+]?\d+)?", text
    ):
        return math.nan
    return float(re.sub(rf"{group}|\s", "", text).replace(decimal, "."))


class Table:
    """What a row's inputs owe to other rows: the user's labels at strictly earlier times."""

    def __init__(self, about: Keys) -> None:
        self._about, self._time, self._lags = about, about["time"], about["lags"]

    def rows(self, given: Any) -> list[Row]:
        if hasattr(given, "to_dict"):  # a DataFrame
            check_header(given.columns, self._about)
            given = given.to_dict("records")
        if isinstance(given, Mapping | str):
            raise ValueError("give a list of rows, each a dict, or a DataFrame")
        rows = [Row(number, cells, self._about) for number, cells in enumerate(given, 1)]
        by_user: dict[str, list[Row]] = {}
        for row in rows:
            by_user.setdefault(self._user(row), []).append(row)
        if time := self._time:
            for row in rows:
                row.time = (row.seconds if time["are_dates"] else row.number)(time["column"])
            for user, own in by_user.items() if self._lags else ():
                self._add_lags(own, learns=bool(user))
            for row in rows:
                row.time = time["usual"] if math.isnan(row.time) else row.time
        return rows

    def _user(self, row: Row) -> str:
        column, user = self._about["user_column"], self._about["user"]
        named = as_text(row.cells.get(key(column))) if column else ""
        if user is not None and named not in ("", user):
            raise row.problem(column, f"is not {user!r}, whose model this is")
        return named or user or ""

    def _add_lags(self, rows: list[Row], learns: bool) -> None:
        """A row without a time comes just after the last label."""
        lags, gap = self._lags, self._time["gap"]
        # A row that the export has stored counts once.
        known = Counter((time, label) for time, label in lags["history"])
        known |= Counter(self._labels(rows) if learns else ())
        steps = [
            (time, [label for _, label in own])
            for time, own in groupby(sorted(known.elements()), lambda pair: pair[0])
        ]
        times, zeros = [time for time, _ in steps], np.zeros(lags["width"])
        sums = np.array([zeros, *(self._coded(own).sum(0, np.float64) for _, own in steps)])
        sizes = np.array([0, *(len(own) for _, own in steps)])[:, None]
        values = (sums / sizes.clip(1)).astype(np.float32)
        means = sums.cumsum(0) / sizes.cumsum(0).clip(1)
        for row in rows:
            last = len(times) if math.isnan(row.time) else bisect_left(times, row.time)
            earlier = [values[last - n] if n < last else means[last] for n in range(lags["count"])]
            weights = lags["decay"] ** np.arange(min(max(last, 1), lags["recent"]))
            weights = (weights / weights.sum()).astype(np.float32)
            recent = sum(weight * values[last - n] for n, weight in enumerate(weights))
            if last and math.isnan(row.time):
                row.time = times[-1] + gap
            since = (row.time - times[last - 1]) / gap if last else 1
            row.lags = np.hstack([*earlier, means[last], recent, not last, np.log((1 + since) / 2)])
            row.last_label = 1 + Counter(steps[last - 1][1]).most_common(1)[0][0] if last else 0

    def _labels(self, rows: list[Row]) -> list[tuple[float, float]]:
        """With their times: a class's number, or the standardized quantity."""
        lags, found = self._lags, []
        names = Names(lags["labels"], lags["exact"])
        numbers = {name: number for number, name in enumerate(lags["labels"])}
        for row in rows:
            if numbers:
                label = numbers.get(names.find(row.text(lags["column"])), math.nan)
            else:
                try:
                    quantity = row.number(lags["column"], lags["unit"])
                except ValueError:  # a placeholder, in a row that is to be predicted
                    continue
                label = float(np.float32((quantity - lags["center"]) / lags["scale"]))
            found.append((row.time, label))
        return [pair for pair in found if not math.isnan(sum(pair))]

    def _coded(self, labels: list[float]) -> np.ndarray:
        """A quantity as it is. Classes one-hot, and two or ordered ones on a scale from -1 to 1."""
        given, count = np.array(labels)[:, None], len(self._lags["labels"])
        if count:
            given = np.hstack([given == self._lags["classes"], 2 * given / (count - 1) - 1])
        return given[:, : self._lags["width"]].astype(np.float32)


def categories(rows: Sequence[Row], about: Keys, model: Model) -> list[str]:
    names = Names(about["categories"], about["exact"])
    return [names.find(row.text(about["column"], about["required"])) for row in rows]


def hashed_ids(rows: Sequence[Row], about: Keys, model: Model) -> Iterator[int]:
    for text in (row.text(about["column"], about["required"]) for row in rows):
        yield 1 + crc32((text if about["exact"] else meaning(text)).encode()) % about["buckets"]


def ngrams(rows: Sequence[Row], about: Keys) -> list[np.ndarray]:
    """For each row, the sorted numbers of its text's words, pairs of words and runs of letters."""
    from sklearn.feature_extraction.text import HashingVectorizer

    # Letter by letter, so that a sigma is the same at the end of a word.
    texts = (normalize("NFKC", row.text(about["column"], about["required"])) for row in rows)
    plain = ["".join(letter.lower()[0] for letter in text) for text in texts]
    half = about["size"] // 2
    words, runs = (
        HashingVectorizer(alternate_sign=False, **what).transform(plain)
        for what in (
            {"n_features": half - 1, "token_pattern": about["word"], "ngram_range": (1, 2)},
            {"n_features": half, "analyzer": "char_wb", "ngram_range": (3, 5)},
        )
    )
    return [np.union1d(a.indices + 1, b.indices + half) for a, b in zip(words, runs, strict=True)]


def listed_ngrams(rows: Sequence[Row], about: Keys, model: Model) -> list[np.ndarray]:
    (width,) = about["shape"]
    return [np.pad(numbers, (0, width))[:width] for numbers in ngrams(rows, about)]


def summed_ngrams(rows: Sequence[Row], about: Keys, model: Model) -> list[np.ndarray]:
    (width,), length = about["shape"], about["length"]
    return [
        np.bincount(own % width, (own // width % 2 * 2 - 1) * length / np.sqrt(len(own)), width)
        for own in ngrams(rows, about)
    ]


def texts(rows: Sequence[Row], about: Keys, model: Model) -> np.ndarray:
    each = [row.text(column) or " " for row in rows for column in about["columns"]]
    return padded([list(model.tokenizer.encode(text).ids) for text in each])


def padded(tokens: list[list[int]]) -> np.ndarray:
    length = max(2, *map(len, tokens))
    return np.array([own + [-1] * (length - len(own)) for own in tokens])


# Images


def pixels(files: Sequence[Any], about: Keys, model: Model) -> Iterator[np.ndarray]:
    """Squeezed to a square, from 0 to 255, as (colour, row, column)."""
    from PIL import Image

    side, levels = about["shape"][-1], about["grey_levels"]
    for image in (upright(file, 4 * side) for file in files):
        if levels and (values := grey_levels(image)) is not None:
            values = np.asarray(Image.fromarray(values).resize((side, side)))
            yield np.stack([((values - levels["center"]) / levels["scale"]).clip(0, 1) * 255] * 3)
        else:
            yield np.asarray(in_colour(image, None).resize((side, side))).transpose(2, 0, 1)


def photos(files: Sequence[Any], about: Keys, model: Model) -> Iterator[np.ndarray]:
    """The same, resized as the encoder's own preprocessing does, and cropped around the centre."""
    (_, height, width), side = about["shape"], about["shorter_side"]
    for file in files:
        image = in_colour(upright(file, about["decode_side"]), about["grey_levels"])
        size = (
            [side * own // min(image.size) for own in image.size] if side else about["size"][::-1]
        )
        left, top = (size[0] - width) // 2, (size[1] - height) // 2
        image = image.resize(size, about["resample"]).crop((left, top, left + width, top + height))
        yield np.asarray(image).transpose(2, 0, 1)


def upright(file: Any, side: int) -> Any:
    """A large JPEG is shrunk as it is decoded, to no less than `side`."""
    from PIL import Image, ImageOps

    with Image.open(file) as image:
        image.draft("RGB", (side, side))
        try:
            return ImageOps.exif_transpose(image)
        except (OSError, SyntaxError) as error:  # those of decoding name no file
            raise ValueError(f"{file} cannot be read as an image: {error}") from None


def grey_levels(image: Any) -> np.ndarray | None:
    """Of an image of over 8 bits."""
    if not image.mode.startswith(("I", "F")):
        return None
    return np.nan_to_num(np.asarray(image, np.float64), posinf=0, neginf=0)


def in_colour(image: Any, levels: Keys | None) -> Any:
    """In RGB, on white."""
    from PIL import Image

    if (values := grey_levels(image)) is not None:
        if levels:
            values = (values - levels["center"]) / levels["scale"] * 255
        else:
            values = values * 255 / next((n for n in (1, 255) if values.max() <= n), 2**16 - 1)
        image = Image.fromarray(values.clip(0, 255).astype(np.uint8))
    white = Image.new("RGBA", image.size, "white")
    return Image.alpha_composite(white, image.convert("RGBA")).convert("RGB")


# Tokens


def prompts(rows: Sequence[str], about: Keys, model: Model) -> np.ndarray:
    found = [list(model.tokenizer.encode(text).ids)[-about["max_tokens"] :] for text in rows]
    if not all(found):
        raise ValueError("a text is empty, so there is nothing to go on from")
    return padded(found)


def split_tokens(text: str, unit: str) -> list[str]:
    """Without the times that zsh and bash write into a history."""
    text = re.sub(r"(?m)^: \d{9,}:\d+;|^#\d{9,}$", "", text)
    lines = [line.strip() for line in text.split("\n") if line.strip()]
    return {"lines": lines, "words": text.split(), "characters": list("\n".join(lines))}[unit]


def tokens(rows: Sequence[Sequence[str]], about: Keys, model: Model) -> list[list[int]]:
    """The last ones. 0 stands for an unknown token, and for those before the first."""
    (width,), numbers = about["shape"], {name: n for n, name in enumerate(model.about["labels"])}
    return [([0] * width + [numbers.get(t, 0) for t in row[-width:]])[-width:] for row in rows]


# By its `kind` in model.json, how an input of the graph comes from some rows.
INPUTS: dict[str, Any] = {
    "number": lambda rows, own, _: [
        row.number(own["column"], own["unit"], own["required"]) for row in rows
    ],
    "category": categories,
    "hashed-id": hashed_ids,
    "ngrams": listed_ngrams,
    "summed-ngrams": summed_ngrams,
    "time": lambda rows, *_: [row.time for row in rows],
    "lags": lambda rows, *_: [row.lags for row in rows],
    "last-label": lambda rows, *_: [row.last_label for row in rows],
    "texts": texts,
    "pixels": pixels,
    "photo": photos,
    "prompt": prompts,
    "tokens": tokens,
    "array": lambda rows, *_: rows,
}


def main(files: list[str]) -> None:
    if not files:
        sys.exit(__doc__)
    model = Model()
    try:
        answers = model.predict([row for file in files for row in model.read(file)])
    except UnicodeError:
        sys.exit("Error: save the file as UTF-8")
    except (OSError, ValueError, csv.Error) as error:
        sys.exit(f"Error: {error}")
    for answer in answers:
        print(json.dumps(answer))


if __name__ == "__main__":
    main(sys.argv[1:])
