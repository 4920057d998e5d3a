"""The algorithms. Engines take plain arrays and never import scikit-learn."""
