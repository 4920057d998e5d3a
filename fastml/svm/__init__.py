"""Support vector machines."""

import sklearn.svm

from fastml._base.estimator import publish
from fastml._missing_names import refer_to_sklearn
from fastml.svm._classifier import SVC
from fastml.svm._linear import LinearSVC
from fastml.svm._regressor import SVR

__all__ = ["SVC", "SVR", "LinearSVC"]

publish(__name__, sklearn.svm, [SVC, SVR, LinearSVC])
refer_to_sklearn(__name__)
