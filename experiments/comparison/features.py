"""The rivals' inputs."""

from functools import cached_property

import numpy as np
import pandas as pd
from scipy import sparse
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.feature_selection import SelectKBest, f_regression
from sklearn.pipeline import make_union

from comparison.problem import Problem

# As `fit` has them.
LAGS, DECAY = 3, 0.75
# Trees take too long over all n-grams, so they get those that go most with the label.
NGRAMS_FOR_TREES = 1500


def lags(problem: Problem) -> pd.DataFrame:
    """From each user's labels at earlier times."""
    table, rows = problem.table, problem.rows
    if problem.classes or rows.duplicated([table.user, table.time]).any():
        raise ValueError("the rivals' lags need a quantity, and one row for each user and time")
    rows = rows.sort_values(table.time)
    labels = rows.groupby(table.user)[table.label]
    earlier = labels.shift().groupby(rows[table.user])
    mean = earlier.expanding().mean().droplevel(0)
    found = pd.DataFrame({f"lag {n}": labels.shift(n).fillna(mean) for n in range(1, LAGS + 1)})
    found["running mean"] = mean
    found["recent mean"] = earlier.ewm(alpha=1 - DECAY).mean().droplevel(0)
    found["time since"] = rows.groupby(table.user)[table.time].diff()
    # `fit` has no such input, but trees cannot subtract.
    found["last change"] = found["lag 1"] - found["lag 2"]
    return found.sort_index()


class Features:
    """Of all rows. Whatever has to be estimated comes from the rows `learned` alone."""

    def __init__(self, problem: Problem, learned: np.ndarray) -> None:
        table, rows = problem.table, problem.rows
        self.problem, self.learned = problem, learned
        ids = [table.user, *table.items]
        apart = [*ids, table.label, table.group, *table.drop, *table.texts]
        inputs = rows.drop(columns=[name for name in apart if name])
        numbers = inputs.select_dtypes("number").drop(columns=list(table.categories))
        self.ids, self.categories = _codes(rows[ids]), _codes(inputs.drop(columns=numbers.columns))
        if table.time:
            numbers = numbers.join(lags(problem))
            self.last = numbers["lag 1"].fillna(problem.y[learned].mean()).to_numpy()
        self.numbers = numbers.loc[:, numbers.iloc[learned].nunique() > 1].astype(float)

    @cached_property
    def texts(self) -> dict[str, sparse.csr_matrix]:
        """TF-IDF of each column's word and character n-grams."""
        found = {}
        for name in self.problem.table.texts:
            ngrams = make_union(
                TfidfVectorizer(ngram_range=(1, 2), min_df=2, sublinear_tf=True),
                TfidfVectorizer(
                    analyzer="char_wb", ngram_range=(2, 5), min_df=2, sublinear_tf=True
                ),
            )
            codes, distinct = pd.factorize(self.problem.rows[name].fillna(""))
            ngrams.fit(distinct[np.unique(codes[self.learned])])
            found[name] = ngrams.transform(distinct)[codes]
        return found

    def for_trees(self, with_ids: bool) -> tuple[np.ndarray | sparse.csr_matrix, list[int]]:
        """The matrix, and its columns that hold categories."""
        codes = self.categories.join(self.ids) if with_ids else self.categories
        matrix = np.column_stack([codes, self.numbers]).astype(float)
        if self.texts:
            matrix = sparse.hstack([sparse.csr_matrix(matrix), self._best_ngrams], "csr")
        return matrix, list(range(codes.shape[1]))

    @cached_property
    def _best_ngrams(self) -> sparse.csr_matrix:
        every = sparse.hstack(list(self.texts.values()), "csr")
        best = SelectKBest(f_regression, k=NGRAMS_FOR_TREES)
        return best.fit(every[self.learned], self.problem.y[self.learned]).transform(every)


def _codes(columns: pd.DataFrame) -> pd.DataFrame:
    codes = {name: pd.factorize(cells, use_na_sentinel=False)[0] for name, cells in columns.items()}
    return pd.DataFrame(codes, columns.index)
