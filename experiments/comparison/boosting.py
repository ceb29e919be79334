"""LightGBM with the user as a category, and GPBoost with the user as a random effect."""

import numpy as np
from sklearn.linear_model import LogisticRegression

from comparison.features import Features
from comparison.tuning import MANY_ROWS, Choice, Range, Rival

MOST_TREES, PATIENCE = 1000, 20
QUIET = {"num_threads": 1, "verbose": -1}


class Boosted(Rival):
    def ranges(self) -> dict[str, Range]:
        few = len(self.problem.train) < 1000
        return {
            "num_leaves": Range([2, 4, 8, 16, 32, 64, 128], 8),
            "min_data_in_leaf": Range([2, 5, 20, 50, 150], 5 if few else 20),
            "feature_fraction": Range([0.2, 0.5, 1.0], 0.5 if self.problem.table.texts else 1.0),
            "lambda_l2": Range([0, 1, 10, 100], 1),
        }

    def parameters(self, choice: Choice) -> Choice:
        return {key: choice[key] for key in self.ranges()} | QUIET | {"seed": self.problem.seed}


class LightGBM(Boosted):
    @property
    def trials(self) -> int:
        return 14 if self.is_slow else 20 if len(self.problem.classes) > 4 else 40

    def ranges(self) -> dict[str, Range]:
        return {
            "extra_trees": Range([False, True], False),
            **super().ranges(),
            # The defaults never split on a user with under ten rows.
            "cat_smooth": Range([1, 3, 10, 30], 3),
            "min_data_per_group": Range([3, 20, 100], 20),
            "cat_l2": Range([1, 10, 100], 10),
        }

    def learn(
        self, features: Features, y: np.ndarray, asked: np.ndarray, choice: Choice
    ) -> tuple[np.ndarray, Choice]:
        import lightgbm

        classes, (x, categories) = len(self.problem.classes), features.for_trees(with_ids=True)
        task = {"objective": "binary" if classes else "l2"}
        if classes > 2:
            task = {"objective": "multiclass", "num_class": classes}
        rate = 0.1 if self.is_slow or classes > 2 else 0.05
        known = lightgbm.Dataset(
            x[features.learned], y[features.learned], categorical_feature=categories
        )
        stopping = {}
        if "trees" not in choice:
            stopping = {
                "valid_sets": [known.create_valid(x[asked], y[asked], self.problem.weights(asked))],
                "callbacks": [lightgbm.early_stopping(PATIENCE, verbose=False)],
            }
        parameters = self.parameters(choice) | task | {"learning_rate": rate}
        model = lightgbm.train(parameters, known, choice.get("trees", MOST_TREES), **stopping)
        predicted = model.predict(x[asked], num_threads=1)
        if classes == 2:
            predicted = np.column_stack([1 - predicted, predicted])
        return predicted, {"trees": model.best_iteration} | choice


class GPBoost(Boosted):
    """It has no likelihood for over two classes. So each class is set against the rest, and
    ordered classes are a quantity, which a softmax from the validation rows turns into classes."""

    @property
    def trials(self) -> int:
        classes = len(self.problem.classes)
        if classes > 4 and not self.is_gaussian:  # a trial boosts once for each class
            return 3
        return 7 if self.is_slow or classes > 2 else 14 if classes else 25

    @property
    def is_gaussian(self) -> bool:
        classes = len(self.problem.classes)
        return not classes or (self.problem.ordered and classes > 2)

    def ranges(self) -> dict[str, Range]:
        start = 1.0 if not self.is_gaussian else 0.3 if self.is_slow else 0.1
        ranges = super().ranges()
        return {
            "num_leaves": ranges.pop("num_leaves"),
            "learning_rate": Range([0.03, 0.1, 0.3, 1.0, 3.0], start),
            **ranges,
        }

    def learn(
        self, features: Features, y: np.ndarray, asked: np.ndarray, choice: Choice
    ) -> tuple[np.ndarray, Choice]:
        classes = len(self.problem.classes)
        targets = [y] if self.is_gaussian else [y == 1] if classes == 2 else np.eye(classes)[y].T
        found = [
            self._boost(features, target.astype(float), asked, choice, trees)
            for target, trees in zip(targets, choice.get("trees", [0] * len(targets)), strict=True)
        ]
        predicted = np.column_stack([answers for answers, _ in found])
        choice = choice | {"trees": [trees for _, trees in found]}
        if not classes:
            return predicted[:, 0], choice
        if self.is_gaussian:
            powers = (predicted - y[features.learned].mean()) ** [1, 2]
            softmax = choice.get("softmax") or LogisticRegression().fit(powers, y[asked])
            return softmax.predict_proba(powers), choice | {"softmax": softmax}
        if classes == 2:
            predicted = np.column_stack([1 - predicted, predicted])
        return predicted / predicted.sum(1, keepdims=True), choice

    def _boost(
        self,
        features: Features,
        y: np.ndarray,
        asked: np.ndarray,
        choice: Choice,
        trees: int,
    ) -> tuple[np.ndarray, int]:
        """With no number of `trees`, it stops early on the rows `asked`."""
        import gpboost

        (x, categories), ids = features.for_trees(with_ids=False), features.ids.to_numpy()
        is_large = len(y) >= MANY_ROWS
        effects = gpboost.GPModel(
            likelihood="gaussian" if self.is_gaussian else "bernoulli_logit",
            group_data=ids[features.learned],
            matrix_inversion_method="default" if is_large else "cholesky",
            num_parallel_threads=1,
        )
        if is_large:  # the variances are estimated once, and not again after each tree
            effects.fit(y[features.learned] - y[features.learned].mean())
        known = gpboost.Dataset(
            x[features.learned], y[features.learned], categorical_feature=categories
        )
        stopping = {}
        if not trees:
            effects.set_prediction_data(group_data_pred=ids[asked])
            stopping = {
                "valid_sets": [known.create_valid(x[asked], y[asked])],
                "early_stopping_rounds": PATIENCE // 2,
            }
        metric = "l2" if self.is_gaussian else "binary_logloss"
        model = gpboost.train(
            self.parameters(choice) | {"metric": metric},
            known,
            trees or MOST_TREES,
            effects,
            train_gp_model_cov_pars=not is_large,
            categorical_feature=categories,
            verbose_eval=False,
            **stopping,
        )
        answers = model.predict(x[asked], group_data_pred=ids[asked])["response_mean"]
        return answers, trees or model.best_iteration
