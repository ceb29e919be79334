"""Ridge or softmax regression, with an offset and slopes for each user."""

import numpy as np
import pandas as pd
from scipy import sparse
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder, RobustScaler, StandardScaler

from comparison.features import Features
from comparison.tuning import MANY_ROWS, Choice, Range, Rival

PENALTIES = [0.001, 0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100, 300, 1000, 10_000, np.inf]


class Linear(Rival):
    """The shared columns, users, their slopes, items and each text have their own penalty."""

    @property
    def trials(self) -> int:
        if len(self.problem.rows) >= MANY_ROWS:
            return 14
        return 25 if self.is_slow or len(self.problem.classes) > 4 else 60

    def ranges(self) -> dict[str, Range]:
        table = self.problem.table
        starts = {f"text {name}": 1 for name in table.texts}
        starts |= {f"offsets {name}": 3 for name in (table.user, *table.items)}
        starts |= {"slopes": 100, "shared": 1}
        ranges = {block: Range(PENALTIES, start) for block, start in starts.items()}
        return ranges | {"asinh": Range([False, True], False)}

    def learn(
        self, features: Features, y: np.ndarray, asked: np.ndarray, choice: Choice
    ) -> tuple[np.ndarray, Choice]:
        shared, users = _shared(features, choice["asinh"]), self.problem.users
        blocks = {"shared": shared, "slopes": _by_user(shared, users)}
        blocks |= {f"offsets {name}": _one_hot(features.ids[[name]]) for name in features.ids}
        blocks |= {f"text {name}": ngrams for name, ngrams in features.texts.items()}
        # Dividing a block by the root of its penalty leaves one penalty of 1 for all.
        x = sparse.hstack([block / choice[name] ** 0.5 for name, block in blocks.items()], "csr")
        x.eliminate_zeros()
        known = x[features.learned], y[features.learned]
        if not self.problem.classes:
            return Ridge(solver="sparse_cg", tol=1e-6).fit(*known).predict(x[asked]), choice
        # With heavy tails and next to no penalty, it can take an hour to converge.
        model = LogisticRegression(solver="newton-cg", tol=1e-5, max_iter=20).fit(*known)
        chances = np.zeros((len(asked), len(self.problem.classes)))
        chances[:, model.classes_] = model.predict_proba(x[asked])
        return chances, choice


def _shared(features: Features, asinh: bool) -> sparse.csr_matrix:
    parts = [_one_hot(features.categories)] if features.categories.shape[1] else []
    if features.numbers.shape[1]:
        taming = [RobustScaler(), FunctionTransformer(np.arcsinh)] if asinh else []
        scaler = make_pipeline(*taming, SimpleImputer(add_indicator=True), StandardScaler())
        numbers = features.numbers.to_numpy()
        parts.append(sparse.csr_matrix(scaler.fit(numbers[features.learned]).transform(numbers)))
    return sparse.hstack(parts, "csr")


def _one_hot(codes: pd.DataFrame) -> sparse.csr_matrix:
    return sparse.csr_matrix(OneHotEncoder().fit_transform(codes))


def _by_user(shared: sparse.csr_matrix, users: np.ndarray) -> sparse.csr_matrix:
    """Each user's rows, moved to columns of that user's own."""
    cells, width = shared.tocoo(), shared.shape[1]
    places = cells.row, users[cells.row] * width + cells.col
    return sparse.csr_matrix((cells.data, places), (len(users), (users.max() + 1) * width))
