"""Distances between rows. Scores have no hot loop: take those from scikit-learn."""

from fastml.metrics._pairwise import pairwise_distances

__all__ = ["pairwise_distances"]
