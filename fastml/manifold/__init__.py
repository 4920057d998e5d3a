"""Embeddings in few dimensions."""

import sklearn.manifold

from fastml._base.estimator import publish
from fastml.manifold._tsne import TSNE

__all__ = ["TSNE"]

publish(__name__, sklearn.manifold, [TSNE])
