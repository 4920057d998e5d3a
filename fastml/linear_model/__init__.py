"""Linear models."""

import sklearn.linear_model

from fastml._base.estimator import publish
from fastml._missing_names import refer_to_sklearn
from fastml.linear_model._huber import HuberRegressor
from fastml.linear_model._lasso import ElasticNet, Lasso, enet_path, lasso_path
from fastml.linear_model._lasso_cv import ElasticNetCV, LassoCV
from fastml.linear_model._least_squares import LinearRegression, Ridge
from fastml.linear_model._logistic import LogisticRegression
from fastml.linear_model._ridge_cv import RidgeCV
from fastml.linear_model._sgd import SGDClassifier, SGDRegressor

__all__ = [
    "ElasticNet",
    "ElasticNetCV",
    "HuberRegressor",
    "Lasso",
    "LassoCV",
    "LinearRegression",
    "LogisticRegression",
    "Ridge",
    "RidgeCV",
    "SGDClassifier",
    "SGDRegressor",
    "enet_path",
    "lasso_path",
]

publish(__name__, sklearn.linear_model, [globals()[name] for name in __all__ if name[0].isupper()])
refer_to_sklearn(__name__)
