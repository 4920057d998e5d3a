"""Matrix decompositions."""

import sklearn.decomposition

from fastml._base.estimator import publish
from fastml.decomposition._pca import PCA

__all__ = ["PCA"]

publish(__name__, sklearn.decomposition, [PCA])
