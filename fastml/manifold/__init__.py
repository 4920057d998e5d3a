"""Embeddings in few dimensions."""

import sklearn.manifold

from fastml._base.estimator import publish
from fastml._missing_names import refer_to_sklearn
from fastml.manifold._tsne import TSNE

__all__ = ["TSNE"]

publish(__name__, sklearn.manifold, [TSNE])
refer_to_sklearn(__name__)
