"""Passes over a table, and the solvers of linear models, naive Bayes and PCA that are made of them."""
