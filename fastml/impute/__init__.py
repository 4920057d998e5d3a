"""Filling in missing values."""

import sklearn.impute

from fastml._base.estimator import publish
from fastml._missing_names import refer_to_sklearn
from fastml.impute._proximity import ProximityImputer

__all__ = ["ProximityImputer"]

publish(__name__, sklearn.impute, [ProximityImputer])
refer_to_sklearn(__name__)
