"""Neural networks."""

import sklearn.neural_network

from fastml._base.estimator import publish
from fastml._missing_names import refer_to_sklearn
from fastml.neural_network._perceptrons import MLPClassifier, MLPRegressor

__all__ = ["MLPClassifier", "MLPRegressor"]

publish(__name__, sklearn.neural_network, [MLPClassifier, MLPRegressor])
refer_to_sklearn(__name__)
