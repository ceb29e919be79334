"""`fit` and `predict` as scikit-learn's estimators."""

import io
import tempfile
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, redirect_stdout
from functools import partial
from numbers import Integral
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils import check_array, check_consistent_length, check_random_state, column_or_1d
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from fedpersonal import records
from fedpersonal.fitting.api import Changes, overrides_of, train
from fedpersonal.fitting.fitted import Fitted
from fedpersonal.fitting.predictions import all_outputs
from fedpersonal.settings import listed

_LABEL = "(label)"
_NEEDED = records.MANIFEST, records.CONFIG, records.CODEBOOK, records.SELECTION
# The standard output, torch's seed and the data that was read belong to the whole process.
_ONE_AT_A_TIME = threading.Lock()


class _Personalized(BaseEstimator):  # type: ignore[misc]
    def __init__(
        self,
        user: str | int | None = None,
        *,
        time: str | int | None = None,
        group: str | int | None = None,
        drop: Sequence[str | int] = (),
        settings: Changes | None = None,
        random_state: int | np.random.RandomState | None = 0,
        verbose: bool = False,
    ) -> None:
        self.user = user
        self.time = time
        self.group = group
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
        frame = pd.DataFrame(rows) if names is None else pd.DataFrame(rows, columns=names)
        # To scikit-learn an index is no feature, even if it has a name.
        roles = self.user, self.time, self.group
        return frame.rename_axis([name if name in roles else None for name in frame.index.names])

    def _column(self, frame: pd.DataFrame, given: Any) -> str | None:
        if given not in frame.columns and isinstance(given, Integral):
            if not -frame.shape[1] <= int(given) < frame.shape[1]:
                raise ValueError(f"X has {frame.shape[1]} columns, and none at position {given}")
            given = frame.columns[int(given)]
        return None if given is None else str(given)

    def _fit(self, rows: Any, targets: np.ndarray, task: str) -> Self:
        frame = self._frame(rows, reset=True)
        check_consistent_length(frame, targets)
        name, seed = partial(self._column, frame), self.random_state or 0
        if not isinstance(seed, Integral):
            seed = check_random_state(seed).randint(2**31)
        if self.user is None:
            raise ValueError("`user` must name the column that tells users apart")
        # Whoever uses an estimator holds out test rows of their own.
        settings = {"dataset.task": task, "dataset.test_share": 0, "seeds": seed}
        columns = {"user": name(self.user), "time": name(self.time), "label": _LABEL}
        quiet = nullcontext() if self.verbose else redirect_stdout(io.StringIO())
        with _ONE_AT_A_TIME, tempfile.TemporaryDirectory() as out, quiet:
            folder = train(
                frame.assign(**{_LABEL: targets}),
                columns | {"group": name(self.group), "drop": list(map(name, listed(self.drop)))},
                Path(out),
                [*overrides_of(settings), *overrides_of(self.settings or ())],
                report=False,
            )
            models = (folder / records.MODELS / records.SELECTED).iterdir()
            # In memory, so that the estimator can be pickled and leaves nothing behind.
            files = [*(folder / each for each in _NEEDED), *models]
            files += folder.glob(records.LABEL_HISTORY)
            self.files_ = {str(file.relative_to(folder)): file.read_bytes() for file in files}
        return self

    @contextmanager
    def _fitted(self) -> Iterator[Fitted]:
        with _ONE_AT_A_TIME, tempfile.TemporaryDirectory() as folder:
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

    `user`, `time`, `group` and `drop` are columns of X, by name or position, and `settings` has
    dotted keys, all as for `fedpersonal.fit`. With `verbose`, it prints what it understood.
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
        targets = check_array(
            column_or_1d(y, warn=True), dtype=float, ensure_2d=False, input_name="y"
        )
        return self._fit(X, targets, "regression")

    def predict(self, X: Any) -> np.ndarray:
        return self._outputs(X)[0][:, 0]
