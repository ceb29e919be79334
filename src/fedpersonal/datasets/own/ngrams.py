"""Free text as hashed word and character n-grams. No vocabulary is kept, so none is shared."""

from itertools import chain

import numpy as np
import pandas as pd
from scipy.sparse import csr_array, hstack

# Inputs name n-grams from 1 to NGRAMS - 1: those of words in the lower half, then of characters.
NGRAMS = 2**17
# A row has one of these numbers of places for its n-grams.
WIDTHS = 32, 64, 128, 256, 512, 1024
NGRAMS_PER_CHARACTER = 3
# For a network, the n-grams are added up into a vector of this width and about this length.
DENSE_WIDTH, DENSE_LENGTH = 384, 4
# The scripts without spaces: Thai, Lao, Burmese, Khmer, kana and Chinese characters.
UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff"
# `\w` lacks the vowel signs of Indian scripts. An emoji or a question mark is a word too.
WORD = rf"(?:[^\W{UNSPACED}]|[\u0900-\u0dff])+|\S"


class Ngrams:
    """Of distinct texts. A word's character n-grams are hashed and held once, for all texts."""

    def __init__(self, texts: pd.Series) -> None:
        # Here, because scikit-learn takes a second to import.
        from sklearn.feature_extraction.text import HashingVectorizer

        def hashed(texts: list[str], size: int, **what: object) -> csr_array:
            vectorizer = HashingVectorizer(
                n_features=size, norm=None, alternate_sign=False, dtype=np.float32, **what
            )
            return csr_array(vectorizer.transform(texts or [""]), dtype=bool)

        plain = texts.str.normalize("NFKC").str.lower().tolist()
        self._words = hashed(plain, NGRAMS // 2 - 1, token_pattern=WORD, ngram_range=(1, 2))
        places: dict[str, int] = {}
        split = [[places.setdefault(word, len(places)) for word in text.split()] for text in plain]
        self._characters = hashed(list(places), NGRAMS // 2, analyzer="char_wb", ngram_range=(3, 5))
        words = np.fromiter(chain.from_iterable(split), np.int32)
        self._split = csr_array(
            (np.ones(len(words), bool), words, np.cumsum([0, *map(len, split)])),
            (len(plain), self._characters.shape[0]),
        )

    def _found(self, texts: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Each n-gram's row, its place in that row, and its number. Words come first."""
        found = hstack([self._words[texts], self._split[texts] @ self._characters], "csr")
        found.sort_indices()
        rows = np.arange(len(texts)).repeat(np.diff(found.indptr))
        return rows, np.arange(len(rows)) - found.indptr[rows], found.indices + 1

    def sparse(self, texts: np.ndarray, width: int) -> np.ndarray:
        rows, places, numbers = self._found(texts)
        inputs, fits = np.zeros((len(texts), width), np.float32), places < width
        inputs[rows[fits], places[fits]] = numbers[fits]
        return inputs

    def dense(self, texts: np.ndarray, width: int) -> np.ndarray:
        """Half of the n-grams count negatively, so that those in one place cancel on average."""
        rows, _, numbers = self._found(texts)
        signs = numbers // width % 2 * 2 - 1
        values = signs * DENSE_LENGTH / np.sqrt(np.bincount(rows)[rows])
        sums = np.bincount(rows * width + numbers % width, values, len(texts) * width)
        return sums.reshape(len(texts), width)
