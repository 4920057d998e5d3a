"""Clustering."""

import sklearn.cluster

from fastml._base.estimator import publish
from fastml.cluster._kmeans import KMeans
from fastml.cluster._mini_batch import MiniBatchKMeans

__all__ = ["KMeans", "MiniBatchKMeans"]

publish(__name__, sklearn.cluster, [KMeans, MiniBatchKMeans])
