"""`fit` and `predict` as scikit-learn's estimators."""

import io
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, redirect_stdout
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils import check_array, check_consistent_length, column_or_1d
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from fedpersonal import records
from fedpersonal.fitting.api import train
from fedpersonal.fitting.fitted import Fitted
from fedpersonal.fitting.predictions import all_outputs
from fedpersonal.settings import listed

_LABEL = "(label)"
_NEEDED = records.MANIFEST, records.CONFIG, records.CODEBOOK, records.SELECTION


class _Personalized(BaseEstimator):  # type: ignore[misc]
    def __init__(
        self,
        user: str | int | None = None,
        *,
        time: str | int | None = None,
        drop: Sequence[str | int] = (),
        settings: Mapping[str, Any] | None = None,
        random_state: int | None = 0,
        verbose: bool = False,
    ) -> None:
        self.user = user
        self.time = time
        self.drop = drop
        self.settings = settings
        self.random_state = random_state
        self.verbose = verbose

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.string = tags.input_tags.categorical = True
        return tags

    def _frame(self, rows: Any, reset: bool) -> pd.DataFrame:
        if not isinstance(rows, pd.DataFrame):
            rows = check_array(rows, dtype=None, ensure_all_finite=False, estimator=self)
        validate_data(self, rows, reset=reset, skip_check_array=True)
        names = getattr(self, "feature_names_in_", None)
        return pd.DataFrame(rows) if names is None else pd.DataFrame(rows, columns=names)

    def _fit(self, rows: Any, targets: np.ndarray, task: str) -> Self:
        frame = self._frame(rows, reset=True)
        check_consistent_length(frame, targets)

        def name(column: Any) -> Any:
            by_position = isinstance(column, int) and column not in frame.columns
            return frame.columns[column] if by_position else column

        if self.user is None:
            raise ValueError("`user` must name the column that tells users apart")
        # Whoever uses an estimator holds out test rows of their own.
        settings = {"dataset.task": task, "dataset.test_share": 0, "seeds": self.random_state or 0}
        columns = {"user": name(self.user), "time": name(self.time), "label": _LABEL}
        quiet = nullcontext() if self.verbose else redirect_stdout(io.StringIO())
        with tempfile.TemporaryDirectory() as out, quiet:
            folder = train(
                frame.assign(**{_LABEL: targets}),
                columns | {"drop": list(map(name, listed(self.drop)))},
                Path(out),
                settings | dict(self.settings or {}),
                report=False,
            )
            models = (folder / records.MODELS / records.SELECTED).iterdir()
            # In memory, so that the estimator can be pickled and leaves nothing behind.
            files = [*(folder / each for each in _NEEDED), *models]
            self.files_ = {str(file.relative_to(folder)): file.read_bytes() for file in files}
        return self

    @contextmanager
    def _fitted(self) -> Iterator[Fitted]:
        with tempfile.TemporaryDirectory() as folder:
            for name, content in self.files_.items():
                Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
                Path(folder, name).write_bytes(content)
            yield Fitted(Path(folder))

    def _outputs(self, rows: Any) -> tuple[np.ndarray, list[str]]:
        check_is_fitted(self)
        with self._fitted() as fitted:
            source, _ = fitted.read(self._frame(rows, reset=False), ())
            return all_outputs(fitted, source), fitted.book.labels


class PersonalizedClassifier(ClassifierMixin, _Personalized):  # type: ignore[misc]
    """A classifier for each user. A user whom `fit` did not see gets the shared one.

    `user`, `time` and `drop` are columns of X, by name or position, and `settings` has dotted
    keys, all as for `fedpersonal.fit`. With `verbose`, it prints what it understood.
    """

    def fit(self, X: Any, y: Any) -> Self:
        check_classification_targets(y := column_or_1d(y, warn=True))
        self.classes_, numbers = np.unique(y, return_inverse=True)
        return self._fit(X, numbers, "classification")

    def predict_proba(self, X: Any) -> np.ndarray:
        """A column for each of `classes_`."""
        outputs, labels = self._outputs(X)
        chances = np.zeros((len(outputs), len(self.classes_)))
        chances[:, list(map(int, labels))] = outputs
        return chances

    def predict(self, X: Any) -> np.ndarray:
        likeliest = self.predict_proba(X).argmax(1)
        return np.asarray(self.classes_[likeliest])


class PersonalizedRegressor(RegressorMixin, _Personalized):  # type: ignore[misc]
    """A regressor for each user, with the parameters of `PersonalizedClassifier`."""

    def fit(self, X: Any, y: Any) -> Self:
        targets = check_array(column_or_1d(y, warn=True), ensure_2d=False, input_name="y")
        return self._fit(X, targets, "regression")

    def predict(self, X: Any) -> np.ndarray:
        return self._outputs(X)[0][:, 0]
