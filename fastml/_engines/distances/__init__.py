"""Exact distances between rows, and the searches that avoid computing most of them."""
