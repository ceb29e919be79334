"""The steps inside a graph from a table's columns to its model's inputs."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fedpersonal.datasets.own import ngrams
from fedpersonal.datasets.own.calendars import DAY, STRAIGHT, YEAR
from fedpersonal.datasets.own.codebook import HARMONICS, Codebook, Column, Time
from fedpersonal.exporting.inputs import Input, Preprocessing
from fedpersonal.exporting.pretrained import Embeddings, Tokens


class TableInputs(Preprocessing):
    """Columns of a kind are worked on together, and `order` then puts each input in its place."""

    def __init__(self, book: Codebook) -> None:
        columns = book.columns
        numbers = [column for column in columns if column.scaling]
        categories = [column for column in columns if column.categories]
        steps: list[tuple[nn.Module, list[Input]]] = []
        # Where each column's inputs lie among those that the steps give.
        places: dict[int, range] = {}
        width = 0

        def take(count: int) -> range:
            nonlocal width
            return range(width, width := width + count)

        if numbers:
            steps.append((Numbers(numbers), [_of_column(column, book) for column in numbers]))
            places |= {id(column): take(2)[: column.width] for column in numbers}
        if categories:
            steps.append((Categories(categories), [_of_column(own, book) for own in categories]))
            places |= {id(column): take(column.width) for column in categories}
        if texts := [column for column in columns if column.embedding or column.tokens]:
            names = [column.name for column in texts]
            read = (
                Embeddings(book.encoder, names) if book.encoder else Tokens(names, texts[0].width)
            )
            steps.append((read, [read.input]))
            places |= {id(column): take(column.width) for column in texts}
        for column in (column for column in columns if id(column) not in places):
            steps.append((nn.Identity(), [_of_column(column, book)]))
            places[id(column)] = take(column.width)
        parts = [(column.sparse, places[id(column)]) for column in columns]
        if (time := book.time) and time.parts:
            steps.append((Calendar(time), [Input("time", "time", "float64", (1,))]))
            parts.append((False, take(sum(part.width for part in time.inputs))))
        if lags := book.lags:
            steps.append((nn.Identity(), [Input("lags", "lags", "float32", (lags.dense_width,))]))
            parts.append((False, take(lags.dense_width)))
            if lags.names_last:
                steps.append((nn.Identity(), [Input("last-label", "last-label", "int64", (1,))]))
                parts.append((True, take(1)))
        super().__init__([group for _, group in steps])
        self.steps = nn.ModuleList(step for step, _ in steps)
        in_order = sorted(parts, key=lambda part: part[0])
        self.order = nn.Buffer(torch.tensor([place for _, own in in_order for place in own]))

    def forward(self, *given: Tensor) -> Tensor:
        found = [step(own).float() for step, own in zip(self.steps, given, strict=True)]
        return torch.cat(found, 1).index_select(1, self.order)


def _of_column(column: Column, book: Codebook) -> Input:
    # As in JSON, a row may leave out what was at times missing in the fit.
    optional = column.has_gaps or column.ngrams or column.name in book.absent
    details: dict[str, Any] = {"column": column.name, "required": not optional}
    if column.scaling:
        kind, dtype, width = "number", "float64", 1
        details["unit"] = column.unit
    elif column.categories:
        kind, dtype, width = "category", "string", 1
        details |= {"categories": column.categories, "exact": column.exact}
    elif column.buckets:
        kind, dtype, width = "hashed-id", "int64", 1
        details |= {"buckets": column.buckets, "exact": column.exact}
    else:
        kind, dtype = ("ngrams", "int64") if column.sparse else ("summed-ngrams", "float32")
        width = column.width
        details |= {"size": ngrams.NGRAMS, "word": ngrams.WORD}
        details |= {} if column.sparse else {"length": ngrams.DENSE_LENGTH}
    return Input(f"{kind}:{column.name}", kind, dtype, (width,), details)


def _doubles(values: Any) -> Tensor:
    """As a buffer, since the exporter rounds a plain number to 32 bits."""
    return nn.Buffer(torch.tensor(values, dtype=torch.float64))


def _asinh(values: Tensor) -> Tensor:
    """ONNX Runtime has it only in 32 bits, and a tree's threshold can turn on the last of those."""
    size = values.abs()
    return values.sign() * (size + (size * size + 1).sqrt()).log()


class Numbers(nn.Module):
    """For each column, the number and the flag for a missing one."""

    def __init__(self, columns: Sequence[Column]) -> None:
        super().__init__()
        self.centers = _doubles([own.scaling.center for own in columns if own.scaling])
        self.scales = _doubles([own.scaling.scale for own in columns if own.scaling])

    def forward(self, values: Tensor) -> Tensor:
        scaled, missing = _asinh((values - self.centers) / self.scales).float(), values.isnan()
        return torch.stack([scaled.masked_fill(missing, 0), missing.float()], 2).flatten(1)


class Categories(nn.Module):
    def __init__(self, columns: Sequence[Column]) -> None:
        super().__init__()
        each = [(at, n, own.sparse) for at, own in enumerate(columns) for n in range(own.width)]
        self.columns, self.places, self.sparse = (
            nn.Buffer(torch.tensor(own)) for own in zip(*each, strict=True)
        )

    def forward(self, places: Tensor) -> Tensor:
        places = places.index_select(1, self.columns)
        return torch.where(self.sparse, (places + 1).float(), (places == self.places).float())


class Calendar(nn.Module):
    def __init__(self, time: Time) -> None:
        super().__init__()
        self._parts = time.parts
        self.center, self.scale = _doubles(time.scaling.center), _doubles(time.scaling.scale)
        self.day, self.year, self.turn = _doubles(DAY), _doubles(YEAR), _doubles(2 * torch.pi)

    def forward(self, times: Tensor) -> Tensor:
        return torch.cat([self._part(part, times).float() for part in self._parts], 1)

    def _part(self, part: str, times: Tensor) -> Tensor:
        if part == "trend":
            return STRAIGHT * _asinh((times - self.center) / self.scale / STRAIGHT)
        if part == "weekday":
            return ((times / self.day).floor().long() + 3) % 7 == torch.arange(7)
        period = self.year if part == "season" else self.day
        phases = (times - (times / period).floor() * period) / period
        angles = self.turn * phases * torch.arange(1, HARMONICS + 1)
        return torch.cat([angles.sin(), angles.cos()], 1)
