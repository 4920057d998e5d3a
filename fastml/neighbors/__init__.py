"""Exact nearest neighbours, and the models built on them."""

import sklearn.neighbors

from fastml._base.estimator import publish
from fastml._missing_names import refer_to_sklearn
from fastml.neighbors._outliers import LocalOutlierFactor
from fastml.neighbors._supervised import (
    KNeighborsClassifier,
    KNeighborsRegressor,
    RadiusNeighborsClassifier,
    RadiusNeighborsRegressor,
)
from fastml.neighbors._unsupervised import NearestNeighbors, kneighbors_graph, radius_neighbors_graph

__all__ = [
    "KNeighborsClassifier",
    "KNeighborsRegressor",
    "LocalOutlierFactor",
    "NearestNeighbors",
    "RadiusNeighborsClassifier",
    "RadiusNeighborsRegressor",
    "kneighbors_graph",
    "radius_neighbors_graph",
]

publish(__name__, sklearn.neighbors, [globals()[name] for name in __all__ if name[0].isupper()])
refer_to_sklearn(__name__)
