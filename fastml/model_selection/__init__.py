"""Choosing models. All but `BayesSearchCV` and `bias_variance` are scikit-learn's own."""

import sklearn.model_selection
from sklearn.model_selection import *  # noqa: F403

from fastml._base.lazy import route_lazy_input
from fastml._missing_names import refer_to_sklearn
from fastml.model_selection._bayes_search import BayesSearchCV
from fastml.model_selection._bias_variance import Decomposition, bias_variance

__all__ = ["BayesSearchCV", "Decomposition", "bias_variance"]
__all__ += sklearn.model_selection.__all__

BayesSearchCV.__module__ = Decomposition.__module__ = __name__  # Pickles then name this package.
route_lazy_input(BayesSearchCV)
refer_to_sklearn(__name__)
