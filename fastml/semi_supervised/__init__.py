"""Learning from few labels. The label -1 means that a row has none."""

import sklearn.semi_supervised
from sklearn.semi_supervised import SelfTrainingClassifier

from fastml._base.estimator import publish
from fastml._missing_names import refer_to_sklearn
from fastml.semi_supervised._consistency import ConsistencyClassifier

__all__ = ["ConsistencyClassifier", "SelfTrainingClassifier"]

publish(__name__, sklearn.semi_supervised, [ConsistencyClassifier])
refer_to_sklearn(__name__)
