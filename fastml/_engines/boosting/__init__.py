"""Gradient boosting: binning once, then growing each tree on all threads."""
