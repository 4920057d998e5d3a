"""Distances between rows. Scores have no hot loop: take those from scikit-learn."""

from fastml._missing_names import refer_to_sklearn
from fastml.metrics._pairwise import pairwise_distances

__all__ = ["pairwise_distances"]

refer_to_sklearn(__name__)
