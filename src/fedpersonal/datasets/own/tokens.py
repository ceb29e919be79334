"""A file of text or commands for each user. A row is a token, and its label the next one."""

import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from fedpersonal.config.own import OwnSettings, Unit
from fedpersonal.datasets.own import limits
from fedpersonal.datasets.own.codebook import OTHER_TOKEN, UNKNOWN_LABEL, Codebook
from fedpersonal.datasets.own.files import Places, user_of
from fedpersonal.datasets.own.reader import Reader
from fedpersonal.datasets.own.source import Encoder, Header, Source, only_user
from fedpersonal.datasets.own.values import factorize
from fedpersonal.errors import BadInputError
from fedpersonal.schema import Task

# Prose hardly ever repeats a line, and seldom has one word on it.
REPEATED_LINES, SINGLE_WORDS = 0.3, 0.8
# The times that zsh and bash write into a history.
_STAMPS = re.compile(r"^: \d{9,}:\d+;|^#\d{9,}$", re.MULTILINE)


@dataclass(frozen=True)
class Streams:
    """All tokens end to end. Row i may look back from token `ends[i]` as far as `starts[i]`."""

    tokens: np.ndarray
    starts: np.ndarray
    ends: np.ndarray


def read_tokens(
    files: list[Path], reader: Reader, settings: OwnSettings, fitted: Codebook | None
) -> "TokenSource":
    lines = {file: _STAMPS.sub("", reader.text(file)).split("\n") for file in files}
    unit = (fitted and fitted.tokens) or settings.tokens or _unit(lines)
    found = {file: own for file in files if (own := _tokens(lines[file], unit))}
    if not found:
        raise BadInputError(f"{files[0]} is empty")
    places = Places.of({file: [line for line, _ in own] for file, own in found.items()})
    tokens = np.concatenate([np.array([t for _, t in own], object) for own in found.values()])
    ends = np.cumsum([len(own) for own in found.values()])
    labels = np.roll(tokens, -1)
    labels[ends - 1] = ""
    site = only_user(settings, fitted)
    users = np.array([site or user_of(file, Path(settings.path)) for file in found], object)
    streams = Streams(tokens, np.append(0, ends)[places.file], np.arange(len(tokens)))
    source = TokenSource(places, users[places.file], labels, streams, unit, settings)
    source.only_user = site
    return source


def token_codebook(counts: pd.Series, unit: Unit, settings: OwnSettings) -> Codebook:
    commonest = counts.sort_index().sort_values(ascending=False, kind="stable")
    return Codebook(
        kind="tokens",
        task=Task.LAST_TOKEN,
        input_shape=(settings.window,),
        labels=[OTHER_TOKEN, *sorted({*commonest.index[: settings.vocabulary]} - {OTHER_TOKEN})],
        tokens=unit,
    )


def _unit(lines: dict[Path, list[str]]) -> Unit:
    filled = [line.strip() for own in lines.values() for line in own if line.strip()]
    single = sum(len(line.split()) == 1 and (line.isascii() or len(line) <= 8) for line in filled)
    repeated = len(filled) - len(set(filled))
    is_log = single >= SINGLE_WORDS * len(filled) or repeated >= REPEATED_LINES * len(filled)
    return "lines" if is_log else "characters"


def _tokens(lines: list[str], unit: Unit) -> list[tuple[int, str]]:
    numbered = [(at, line.strip()) for at, line in enumerate(lines, 1) if line.strip()]
    if unit == "words":
        return [(at, word) for at, line in numbered for word in line.split()]
    if unit == "characters":
        return [(at, character) for at, line in numbered for character in line + "\n"][:-1]
    return numbered


class TokenSource(Source):
    kind = "tokens"

    def __init__(
        self,
        places: Places,
        users: np.ndarray,
        labels: np.ndarray,
        streams: Streams,
        unit: Unit,
        settings: OwnSettings,
    ) -> None:
        super().__init__(places, users, labels)
        self.time, self._streams = np.arange(len(users)), streams
        self.unit, self._settings = unit, settings
        self._names, self._codes = factorize(streams.tokens)
        remedy = "try --set dataset.tokens=characters"
        limits.check(
            len(self._names), limits.MAX_DISTINCT_TOKENS, "the number of distinct tokens", remedy
        )

    @property
    def tokens(self) -> set[str]:
        return {*self._names, *self.label_names}

    @property
    def header(self) -> Header:
        return Header(kind="tokens", label="tokens")

    def last_tokens(self) -> list[str]:
        return [self._names[code] for code in self._codes[self._streams.ends]]

    def codebook(self, train: np.ndarray, named: np.ndarray) -> tuple[Codebook, list[str]]:
        return token_codebook(self.label_counts(named), self.unit, self._settings), []

    def encoder(self, codebook: Codebook) -> Encoder:
        numbers = codebook.numbers_of(self._names, unknown=0)[self._codes]
        back, streams = np.arange(1 - codebook.input_shape[0], 1), self._streams

        def encode(rows: np.ndarray) -> np.ndarray:
            at = streams.ends[rows, None] + back
            return np.where(at >= streams.starts[rows, None], numbers[at.clip(0)], 0)

        return encode

    def targets(self, codebook: Codebook) -> np.ndarray:
        numbers = super().targets(codebook)
        return np.where(numbers == 0, UNKNOWN_LABEL, numbers)
