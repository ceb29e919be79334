"""Someone's own data as a FederatedDataset."""

from collections.abc import Iterator
from functools import cache, cached_property
from typing import Any

import numpy as np
import pandas as pd
import torch

from fedpersonal.config.own import OwnSettings
from fedpersonal.core.examples import Examples, TrainRows
from fedpersonal.datasets.own.codebook import UNKNOWN_LABEL, Codebook
from fedpersonal.datasets.own.embedding import with_encoder
from fedpersonal.datasets.own.lags import Lags
from fedpersonal.datasets.own.source import Encoder, Source
from fedpersonal.datasets.own.splits import Split, learned_rows, parts_of
from fedpersonal.datasets.own.table_source import TableSource
from fedpersonal.datasets.users import FederatedDataset, User, support_size
from fedpersonal.schema import Role, UserInfo

SPLIT_COLUMNS = ["seed", "row", "file", "line", "user", "split"]
ROWS_AT_ONCE, MAX_ENCODED_VALUES = 2**12, 2**23


class OwnDataset(FederatedDataset):
    """Without a `book`, one is learned from the training users' train rows."""

    def __init__(
        self,
        source: Source,
        splits: dict[str, Split],
        settings: OwnSettings,
        book: Codebook | None = None,
    ) -> None:
        self.source, self.data_hash = source, source.data_hash
        self.settings, self.notes = settings, list(source.notes)
        if book is None:
            book, notes = source.codebook(*learned_rows(splits))
            book = with_encoder(book, settings)
            book.encoding = settings.encoding
            self.notes += notes
        self.book, self.schema = book, book.data_schema
        if pretrained := book.encoder or book.base:
            self.data_hash += f"+{pretrained.revision}"
        self.targets, self._lags = source.targets(book), None
        if book.lags and isinstance(source, TableSource):
            self._lags = source.lags(book, parts_of(splits, len(source)))
        self.encode = self._encoder(self._lags)
        # A token or a site's class that is too rare to be kept is only ever tested on.
        if book.kind == "tokens" or ((settings.codebook or settings.declared) and book.labels):
            splits = {
                user: own._replace(
                    train=self._known(own.train), validation=self._known(own.validation)
                )
                for user, own in splits.items()
            }
        if settings.drop_duplicates and book.kind != "tokens":
            first = ~pd.Series(self.row_hashes()[1]).duplicated().to_numpy()
            splits = {
                user: Split(own.role, *(rows[first[rows]] for rows in own[1:]))
                if first[own.train].any()
                else own
                for user, own in splits.items()
            }
        self.splits = splits
        self.users = [
            UserInfo(user, own.role, len(own.train), len(own.validation))
            for user, own in splits.items()
        ]

    @cached_property
    def codebook(self) -> dict[str, Any]:
        return self.book.model_dump(mode="json")

    def load(self, index: int) -> User:
        own = self.splits[self.users[index].id]
        train, validation, held_out = map(self._examples, own[1:])
        support = len(train)
        if own.role is Role.TRAINING:
            support = max(support_size(support, self.settings.support), 0)
        return User(TrainRows(train, support), held_out, validation or None)

    def _examples(self, rows: np.ndarray) -> Examples:
        return Examples(torch.from_numpy(self.encode(rows)), torch.from_numpy(self.targets[rows]))

    def _encoder(self, lags: Lags | None) -> Encoder:
        if not isinstance(self.source, TableSource):
            return self.source.encoder(self.book)
        encode, rows = self.source.encoder(self.book, lags), len(self.source)
        if rows * self.book.input_shape[0] > MAX_ENCODED_VALUES:
            return encode
        # For a user with few rows, encoding is all overhead.
        whole = cache(lambda: encode(np.arange(rows)))
        return lambda rows: whole()[rows]

    @cached_property
    def _frozen(self) -> Lags | None:
        return self._lags.frozen if self._lags else None

    @cached_property
    def frozen_inputs(self) -> Encoder:
        """As `encode`, but test rows see only the labels of train and validation rows."""
        return self._encoder(self._frozen)

    def last_labels(self, rows: np.ndarray, frozen: bool = False) -> np.ndarray | None:
        """The target that each row's user had last, or NaN. None if the rows have no lags."""
        lags = self._frozen if frozen else self._lags
        return lags.last_labels(rows) if lags else None

    def row_hashes(self) -> tuple[np.ndarray, np.ndarray]:
        """Of each row's user and inputs, and of those with its label."""
        rows = np.arange(len(self.source))
        parts = np.array_split(rows, len(rows) // ROWS_AT_ONCE + 1)
        encoded = np.concatenate([_hashes(self.encode(part)) for part in parts])
        inputs = _hashes(np.column_stack([encoded, self.source.owner.astype(np.uint64)]))
        return inputs, _hashes(np.column_stack([inputs, _hashes(self.targets)]))

    def _known(self, rows: np.ndarray) -> np.ndarray:
        return np.asarray(rows[self.targets[rows] != UNKNOWN_LABEL])

    def unknown_labels(self, rows: np.ndarray) -> int:
        return 0 if self.book.target else len(rows) - len(self._known(rows))

    def split_rows(self, seed: int) -> Iterator[list[Any]]:
        """For splits.csv, in the order of the input."""
        source, names = self.source, ["unused", "train", "validation", "test"]
        split = np.zeros(len(source), np.int8)
        for own in self.splits.values():
            split[own.train], split[own.validation] = 1, 2
            split[own.held_out] = 2 if own.role is Role.VALIDATION else 3
        files = source.places.names_from(self.settings.path)
        parts = source.places.file, source.places.line, source.owner, split
        for row, (file, line, user, part) in enumerate(
            zip(*(p.tolist() for p in parts), strict=True)
        ):
            yield [seed, row, files[file], line or None, source.users[user], names[part]]


def _hashes(rows: np.ndarray) -> np.ndarray:
    return pd.util.hash_array(np.array([row.tobytes() for row in rows], object), categorize=False)
