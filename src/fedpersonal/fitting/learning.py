"""A kept model that goes on learning from someone's tokens, also from those new to the fit."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor, nn

from fedpersonal.core.examples import Examples
from fedpersonal.datasets.own.codebook import UNKNOWN_LABEL, Codebook
from fedpersonal.datasets.own.source import Source
from fedpersonal.datasets.own.tokens import TokenSource
from fedpersonal.errors import BadInputError
from fedpersonal.models.learning import learning


class OpenVocabulary:
    """Codes the tokens that the `book` lacks too, with numbers that follow the book's."""

    def __init__(self, source: Source, book: Codebook) -> None:
        if not isinstance(source, TokenSource):
            raise BadInputError(
                "--learn is for tokens; to add labelled rows to a model, use `adapt --append`"
            )
        self._size, new = len(book.labels), sorted(source.tokens - {"", *book.labels})
        self.names = [*book.labels, *new]
        whole = book.model_copy(update={"labels": self.names})
        self._encode, self._targets = source.encoder(whole), source.targets(whole)

    def rows(self, rows: np.ndarray) -> tuple[Examples, np.ndarray]:
        """Only these rows' new tokens get numbers. With the place in `names` of each number."""
        both = np.column_stack([self._encode(rows), self._targets[rows]])
        is_new = both >= self._size
        new, places = np.unique(both[is_new], return_inverse=True)
        both[is_new] = self._size + places
        known = np.append(np.arange(self._size), new)
        return Examples(torch.from_numpy(both[:, :-1]), torch.from_numpy(both[:, -1].copy())), known

    def scored(self, model: nn.Module, rows: np.ndarray) -> Iterator[tuple[Tensor, Tensor]]:
        """The targets and logits for some of one user's `rows` at a time, which are in order.

        A new token's first occurrence is an unknown label, as each is for a frozen model.
        """
        examples, _ = self.rows(rows)
        targets = examples.targets.clone()
        tokens, first = np.unique(targets.numpy(), return_index=True)
        targets[first[tokens >= self._size]] = UNKNOWN_LABEL
        for logits in learning(model, examples, self._size):
            yield targets[: len(logits)], logits
            targets = targets[len(logits) :]
