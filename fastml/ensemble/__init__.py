"""Forests of decision trees."""

import sklearn.ensemble

from fastml._base.estimator import publish
from fastml.ensemble._forest import (
    ExtraTreesClassifier,
    ExtraTreesRegressor,
    RandomForestClassifier,
    RandomForestRegressor,
)

__all__ = ["ExtraTreesClassifier", "ExtraTreesRegressor", "RandomForestClassifier", "RandomForestRegressor"]

publish(
    __name__,
    sklearn.ensemble,
    [ExtraTreesClassifier, ExtraTreesRegressor, RandomForestClassifier, RandomForestRegressor],
)
