"""Clustering."""

import sklearn.cluster

from fastml._base.estimator import publish
from fastml._missing_names import refer_to_sklearn
from fastml.cluster._agglomerative import AgglomerativeClustering
from fastml.cluster._kmeans import KMeans
from fastml.cluster._mini_batch import MiniBatchKMeans

__all__ = ["AgglomerativeClustering", "KMeans", "MiniBatchKMeans"]

publish(__name__, sklearn.cluster, [AgglomerativeClustering, KMeans, MiniBatchKMeans])
refer_to_sklearn(__name__)
