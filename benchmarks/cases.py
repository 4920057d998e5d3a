"""The one table of work, peers and quality."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from sklearn.metrics import log_loss, root_mean_squared_error

from benchmarks import datasets
from benchmarks.peers import BOOSTERS, new_model

MAX_TEST_ROWS = 100_000


class Data(NamedTuple):
    X: Any
    y: Any
    X_test: Any
    y_test: Any


@dataclasses.dataclass(frozen=True)
class Case:
    """An estimator on a table."""

    estimator: str  # Its path below any library's top package.
    table: Callable[[int, int], datasets.Table]
    n_rows: int
    n_columns: int
    n_classes: int = 0  # The signal is cut into this many equal classes; 0 keeps it.
    parameters: dict[str, Any] = dataclasses.field(default_factory=dict)
    peers: tuple[str, ...] = ("scikit-learn", "intelex")

    def data(self, library: str = "fastml") -> Data:
        """Peers that need categories as codes get them so, with that conversion left out of their time."""
        n_rows = self.n_rows
        X, y = self.table(n_rows + min(n_rows, MAX_TEST_ROWS), self.n_columns)
        if self.n_classes:
            y = np.quantile(y, np.arange(1, self.n_classes) / self.n_classes).searchsorted(y)
        if isinstance(X, pd.DataFrame) and library != "fastml" and "Hist" not in self.estimator:
            X = X.apply(lambda column: column if column.dtype.kind in "biuf" else column.factorize(sort=True)[0])
            X = X.astype(np.float32)
        if isinstance(X, pd.DataFrame) and library == "catboost":  # It takes no gaps among categories.
            X = X.assign(
                **{name: column.cat.codes.astype("category") for name, column in X.select_dtypes("category").items()}
            )
        return Data(X[:n_rows], y[:n_rows], X[n_rows:], y[n_rows:])

    def model(self, data: Data, library: str = "fastml") -> Any:
        categorical = list(data.X.select_dtypes("category")) if isinstance(data.X, pd.DataFrame) else []
        return new_model(library, self.estimator, self.parameters, categorical)

    def quality(self, model: Any, data: Data) -> float:
        """On held-out rows: for gradient boosting the log-loss or the RMSE, and otherwise `score`."""
        if "GradientBoosting" not in self.estimator:
            return model.score(data.X_test, data.y_test)
        if self.estimator.endswith("Regressor"):
            return root_mean_squared_error(data.y_test, model.predict(data.X_test))
        return log_loss(data.y_test, model.predict_proba(data.X_test), labels=model.classes_)

    def warm_up(self, data: Data, library: str = "fastml") -> None:
        """Keep compiling and loading out of the times."""
        model = self.model(data, library).fit(data.X[:2000], data.y[:2000])
        for _ in range(8):  # Repeated calls may take another path.
            model.predict(data.X_test[:4000])
        model.predict(data.X_test[:1])


FOREST_CLASSIFIER, FOREST_REGRESSOR = "ensemble.RandomForestClassifier", "ensemble.RandomForestRegressor"
EXTRA_CLASSIFIER, EXTRA_REGRESSOR = "ensemble.ExtraTreesClassifier", "ensemble.ExtraTreesRegressor"
TREE_CLASSIFIER, TREE_REGRESSOR = "tree.DecisionTreeClassifier", "tree.DecisionTreeRegressor"
SKLEARN = ("scikit-learn",)  # intelex has no single trees, and hands these inputs and options to it.
FIFTY, TWENTY = {"n_estimators": 50}, {"n_estimators": 20}
HIST_CLASSIFIER, HIST_REGRESSOR = "ensemble.HistGradientBoostingClassifier", "ensemble.HistGradientBoostingRegressor"


def boosted(table: Any, n_rows: int, n_columns: int, n_classes: int = 0, n_leaves: int = 31) -> Case:
    """Exactly 100 rounds of histogram boosting."""
    peers = BOOSTERS if table is datasets.words else ("scikit-learn", *BOOSTERS)
    parameters = {"early_stopping": False, "max_leaf_nodes": n_leaves}
    return Case(
        HIST_CLASSIFIER if n_classes else HIST_REGRESSOR, table, n_rows, n_columns, n_classes, parameters, peers
    )


def beside_sklearn(name: str, table: Any, n_rows: int, n_columns: int, n_classes: int = 0) -> Case:
    return Case(
        f"ensemble.{name}{'Classifier' if n_classes else 'Regressor'}", table, n_rows, n_columns, n_classes, {}, SKLEARN
    )


CASES = {
    "forest-binary-1k": Case(FOREST_CLASSIFIER, datasets.mixed, 1_000, 20, 2),
    "forest-regression-1k": Case(FOREST_REGRESSOR, datasets.mixed, 1_000, 20),
    "forest-images-1k": Case(FOREST_CLASSIFIER, datasets.images, 1_000, 784, 10),
    "extra-binary-1k": Case(EXTRA_CLASSIFIER, datasets.gaussian, 1_000, 20, 2),
    "forest-7-classes-10k": Case(FOREST_CLASSIFIER, datasets.mixed, 10_000, 50, 7),
    "forest-wide-10k": Case(FOREST_CLASSIFIER, datasets.gaussian, 10_000, 784, 10),
    "forest-binary-100k": Case(FOREST_CLASSIFIER, datasets.mixed, 100_000, 30, 2),
    "forest-regression-100k": Case(FOREST_REGRESSOR, datasets.mixed, 100_000, 20, 0, FIFTY),
    "forest-smooth-200k": Case(FOREST_REGRESSOR, datasets.gaussian, 200_000, 10, 0, FIFTY),
    "forest-images-100k": Case(FOREST_CLASSIFIER, datasets.images, 100_000, 784, 10, FIFTY),
    "forest-frame-100k": Case(FOREST_CLASSIFIER, datasets.frame, 100_000, 20, 2),
    "forest-depth-8-200k": Case(FOREST_CLASSIFIER, datasets.gaussian, 200_000, 30, 2, {"max_depth": 8}),
    "forest-leaf-5-100k": Case(FOREST_REGRESSOR, datasets.mixed, 100_000, 20, 0, FIFTY | {"min_samples_leaf": 5}),
    "forest-binary-1m": Case(FOREST_CLASSIFIER, datasets.mixed, 1_000_000, 30, 2, TWENTY),
    "extra-binary-100k": Case(EXTRA_CLASSIFIER, datasets.mixed, 100_000, 30, 2),
    "extra-regression-100k": Case(EXTRA_REGRESSOR, datasets.gaussian, 100_000, 20, 0, FIFTY),
    "forest-gaps-100k": Case(FOREST_CLASSIFIER, datasets.gaps, 100_000, 30, 2, FIFTY, SKLEARN),
    "forest-entropy-100k": Case(
        FOREST_CLASSIFIER, datasets.mixed, 100_000, 30, 5, TWENTY | {"criterion": "entropy"}, SKLEARN
    ),
    "forest-absolute-10k": Case(
        FOREST_REGRESSOR, datasets.mixed, 10_000, 10, 0, TWENTY | {"criterion": "absolute_error"}, SKLEARN
    ),
    "forest-sparse-20k": Case(FOREST_CLASSIFIER, datasets.words, 20_000, 20_000, 2, TWENTY, SKLEARN),
    "tree-binary-1k": Case(TREE_CLASSIFIER, datasets.mixed, 1_000, 20, 2, peers=SKLEARN),
    "tree-binary-100k": Case(TREE_CLASSIFIER, datasets.mixed, 100_000, 30, 2, peers=SKLEARN),
    "tree-regression-200k": Case(TREE_REGRESSOR, datasets.gaussian, 200_000, 20, peers=SKLEARN),
    "tree-images-20k": Case(TREE_CLASSIFIER, datasets.images, 20_000, 784, 10, peers=SKLEARN),
    "hist-binary-1k": boosted(datasets.mixed, 1_000, 20, 2),
    "hist-regression-3k": boosted(datasets.gaussian, 3_000, 10),
    "hist-7-classes-10k": boosted(datasets.mixed, 10_000, 50, 7),
    "hist-binary-20k": boosted(datasets.gaussian, 20_000, 20, 2),
    "hist-sparse-20k": boosted(datasets.words, 20_000, 20_000, 2),
    "hist-binary-100k": boosted(datasets.mixed, 100_000, 30, 2),
    "hist-gaps-100k": boosted(datasets.gaps, 100_000, 30, 2),
    "hist-frame-100k": boosted(datasets.frame, 100_000, 20, 2),
    "hist-255-leaves-100k": boosted(datasets.gaussian, 100_000, 20, 0, 255),
    "hist-5-classes-100k": boosted(datasets.mixed, 100_000, 30, 5),
    "hist-wide-100k": boosted(datasets.mixed, 100_000, 300),
    "hist-images-100k": boosted(datasets.images, 100_000, 784, 2),
    "hist-binary-1m": boosted(datasets.mixed, 1_000_000, 28, 2),
    "hist-regression-1m": boosted(datasets.gaussian, 1_000_000, 10),
    "hist-255-leaves-1m": boosted(datasets.gaussian, 1_000_000, 28, 2, 255),
    "classic-binary-2k": beside_sklearn("GradientBoosting", datasets.mixed, 2_000, 20, 2),
    "classic-binary-50k": beside_sklearn("GradientBoosting", datasets.mixed, 50_000, 20, 2),
    "classic-regression-30k": beside_sklearn("GradientBoosting", datasets.gaussian, 30_000, 10),
    "ada-binary-2k": beside_sklearn("AdaBoost", datasets.mixed, 2_000, 20, 2),
    "ada-binary-100k": beside_sklearn("AdaBoost", datasets.mixed, 100_000, 20, 2),
    "ada-regression-50k": beside_sklearn("AdaBoost", datasets.gaussian, 50_000, 10),
    "bagging-binary-2k": beside_sklearn("Bagging", datasets.mixed, 2_000, 20, 2),
    "bagging-binary-100k": beside_sklearn("Bagging", datasets.mixed, 100_000, 20, 2),
    "bagging-regression-100k": beside_sklearn("Bagging", datasets.gaussian, 100_000, 10),
}
QUICK_CASES = [name for name, case in CASES.items() if case.n_rows <= 10_000]
