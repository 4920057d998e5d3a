"""The kinds of case: how each gets its data, asks its model, and judges the answers."""

import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import numpy as np
import pandas as pd
import scipy.sparse
from scipy.special import huber, log_softmax
from sklearn.metrics import accuracy_score, log_loss, roc_auc_score, root_mean_squared_error
from sklearn.utils.sparsefuncs import mean_variance_axis

from benchmarks import datasets
from benchmarks.peers import new_model
from fastml.metrics import pairwise_distances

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
    n_test_rows: int = 0  # 0 means as many as there are training rows, up to a limit.
    predicts: ClassVar[bool] = True

    def data(self, library: str = "fastml") -> Data:
        """Peers that need categories as codes get them so, with that conversion left out of their time."""
        n_rows = self.n_rows
        X, y = self.table(n_rows + (self.n_test_rows or min(n_rows, MAX_TEST_ROWS)), self.n_columns)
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

    def predict(self, model: Any, X: Any) -> Any:
        return model.predict(X)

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
        if library == "fastml" and self.estimator.startswith(("neighbors", "cluster")):  # Size picks their kernels.
            model.fit(data.X, data.y)
        for _ in range(8):  # Repeated calls may take another path.
            self.predict(model, data.X_test[:4000])
        self.predict(model, data.X_test[:1])


@dataclasses.dataclass(frozen=True)
class SearchCase(Case):
    """Nearest neighbours. Its ratio is for the fit and the queries together."""

    def predict(self, model: Any, X: Any) -> Any:
        return model.kneighbors(X)[1]

    def quality(self, model: Any, data: Data) -> float:
        """The share of a hundred queries' neighbours that are no farther than the true last one."""
        found = self.predict(model, data.X_test)[:100].reshape(min(100, self.n_test_rows), -1)
        metric = {"metric": "minkowski"} | {
            name: self.parameters[name] for name in self.parameters.keys() & {"p", "metric"}
        }
        hits = []
        for first in range(0, len(found), 10):
            every = pairwise_distances(data.X_test[first : first + 10].astype(np.float64), data.X, **metric)
            last = np.partition(every, found.shape[1] - 1, axis=1)[:, [found.shape[1] - 1]]
            hits.append(np.take_along_axis(every, found[first : first + 10].astype(np.intp), axis=1) <= last)
        return float(np.mean(hits))


@dataclasses.dataclass(frozen=True)
class ClusterCase(Case):
    """K-means."""

    def quality(self, model: Any, data: Data) -> float:
        """The root mean squared distance of held-out rows from their centres."""
        X, centres = data.X_test[:20_000].astype(np.float64), model.cluster_centers_.astype(np.float64)
        return float(np.sqrt(np.square(pairwise_distances(X, centres).min(axis=1)).mean()))


@dataclasses.dataclass(frozen=True)
class LinearCase(Case):
    """A linear model, naive Bayes or PCA. Lower quality figures are better."""

    def data(self, library: str = "fastml") -> Data:
        return super().data()

    def predict(self, model: Any, X: Any) -> Any:
        return model.transform(X) if self.estimator.endswith("PCA") else model.predict(X)

    def warm_up(self, data: Data, library: str = "fastml") -> None:
        some = slice(None if library == "fastml" else 200)
        model = self.model(data, library).fit(data.X[some], data.y[some])
        self.predict(model, data.X_test if library == "fastml" else data.X[:10])

    def quality(self, model: Any, data: Data) -> float:
        """The objective on the training rows. For PCA it is the variance left out; otherwise, a held-out error."""
        name, (X, y, X_test, y_test) = self.estimator.split(".")[1], data
        X = (X.to_numpy() if isinstance(X, pd.DataFrame) else X).astype(np.float64)
        if name == "PCA":
            total = mean_variance_axis(X, 0)[1].sum() if scipy.sparse.issparse(X) else X.var(axis=0).sum()
            return round(
                1 - (X @ np.linalg.qr(model.components_.T.astype(np.float64))[0]).var(axis=0).sum() / total, 12
            )
        if name.endswith(("CV", "NB")):
            return (
                1 - accuracy_score(y_test, model.predict(X_test))
                if name.endswith("NB")
                else root_mean_squared_error(y_test, model.predict(X_test))
            )
        return _objective(name, self.parameters, model, X, y)


def _objective(name: str, parameters: dict[str, Any], model: Any, X: Any, y: Any) -> float:
    """Per row."""
    coef = np.atleast_2d(model.coef_).astype(np.float64)
    intercepts = model.intercept_
    scale = getattr(model, "scale_", 0)
    scores = X @ coef.T + intercepts
    ratio = parameters.get("l1_ratio", {"Lasso": 1, "ElasticNet": 0.5}.get(name, 0))
    penalty, errors = ratio * np.abs(coef).sum() + (1 - ratio) * np.square(coef).sum() / 2, scores[:, 0] - y
    signs = np.where(y[:, None] == (np.arange(len(coef)) if len(coef) > 1 else 1), 1, -1)
    if name == "LogisticRegression":
        losses = np.logaddexp(0, -signs * scores) if len(coef) == 1 else -log_softmax(scores, axis=1)[signs > 0]
        return losses.mean() + penalty / parameters.get("C", 1) / len(y)
    if name == "SGDClassifier":
        is_logistic = parameters.get("loss") == "log_loss"
        losses = np.logaddexp(0, -signs * scores) if is_logistic else np.maximum(1 - signs * scores, 0)
        return losses.sum(axis=1).mean() + 1e-4 * penalty
    if name == "LinearSVC":
        losses, weights = np.maximum(1 - signs * scores, 0), np.column_stack([coef, intercepts])
        penalty = np.abs(weights).sum() if parameters.get("penalty") == "l1" else np.square(weights).sum() / 2
        return ((losses ** (1 + ("loss" not in parameters))).sum() + penalty / parameters.get("C", 1)) / len(y)
    if name == "HuberRegressor":
        return scale + 2 * huber(1.35 * scale, errors).mean() / scale + 2e-4 * penalty / len(y)
    alpha = parameters.get("alpha", {"LinearRegression": 0, "SGDRegressor": 1e-4}.get(name, 1))
    return np.square(errors).mean() / 2 + alpha * penalty / (len(y) if name == "Ridge" else 1)


@dataclasses.dataclass(frozen=True)
class AnomalyCase(Case):
    """Isolation. One row in a hundred has its columns taken from different rows and doubled."""

    def data(self, library: str = "fastml") -> Data:
        X, _, X_test, _ = super().data(library)
        is_odd, X_test = np.arange(len(X_test)) % 100 == 0, X_test.copy()
        X_test[is_odd] = 2 * np.random.default_rng(0).permuted(X_test[is_odd], axis=0)
        return Data(X, np.zeros(len(X)), X_test, is_odd)

    def predict(self, model: Any, X: Any) -> Any:
        return model.score_samples(X)

    def quality(self, model: Any, data: Data) -> float:
        return roc_auc_score(data.y_test, -self.predict(model, data.X_test))


@dataclasses.dataclass(frozen=True)
class FillingCase(Case):
    """Imputation, with a fifth of the values blanked. y is the same for all rows, so it tells nothing."""

    def data(self, library: str = "fastml") -> Data:
        X, _, X_test, _ = super().data(library)
        random = np.random.default_rng(0)
        blanked = [np.where(random.random(each.shape) < 0.2, np.nan, each) for each in (X, X_test)]
        return Data(blanked[0], np.zeros(len(X)), blanked[1], X_test)

    def warm_up(self, data: Data, library: str = "fastml") -> None:
        if library == "fastml":
            super().warm_up(data)

    def predict(self, model: Any, X: Any) -> Any:
        return model.transform(X)

    def quality(self, model: Any, data: Data) -> float:
        """The root mean squared error in held-out rows' gaps, in units of each column's standard deviation."""
        errors = (self.predict(model, data.X_test) - data.y_test) / (data.y_test.std(axis=0) + 1e-300)
        return float(np.sqrt(np.square(errors[np.isnan(data.X_test)]).mean()))
