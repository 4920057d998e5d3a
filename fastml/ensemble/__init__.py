"""Forests, boosting and bagging."""

import sklearn.ensemble

from fastml._base.estimator import publish
from fastml._missing_names import refer_to_sklearn
from fastml.ensemble._adaboost import AdaBoostClassifier, AdaBoostRegressor
from fastml.ensemble._bagging import BaggingClassifier, BaggingRegressor
from fastml.ensemble._forest import (
    ExtraTreesClassifier,
    ExtraTreesRegressor,
    RandomForestClassifier,
    RandomForestRegressor,
)
from fastml.ensemble._gradient_boosting import GradientBoostingClassifier, GradientBoostingRegressor
from fastml.ensemble._hist_boosting import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from fastml.ensemble._isolation import IsolationForest

__all__ = [
    "AdaBoostClassifier",
    "AdaBoostRegressor",
    "BaggingClassifier",
    "BaggingRegressor",
    "ExtraTreesClassifier",
    "ExtraTreesRegressor",
    "GradientBoostingClassifier",
    "GradientBoostingRegressor",
    "HistGradientBoostingClassifier",
    "HistGradientBoostingRegressor",
    "IsolationForest",
    "RandomForestClassifier",
    "RandomForestRegressor",
]

publish(__name__, sklearn.ensemble, [globals()[name] for name in __all__])
refer_to_sklearn(__name__)
