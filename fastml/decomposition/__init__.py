"""Matrix decompositions."""

import sklearn.decomposition

from fastml._base.estimator import publish
from fastml._missing_names import refer_to_sklearn
from fastml.decomposition._pca import PCA

__all__ = ["PCA"]

publish(__name__, sklearn.decomposition, [PCA])
refer_to_sklearn(__name__)
