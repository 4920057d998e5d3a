"""Naive Bayes classifiers."""

import sklearn.naive_bayes

from fastml._base.estimator import publish
from fastml._missing_names import refer_to_sklearn
from fastml.naive_bayes._categorical import CategoricalNB
from fastml.naive_bayes._counts import BernoulliNB, MultinomialNB
from fastml.naive_bayes._gaussian import GaussianNB

__all__ = ["BernoulliNB", "CategoricalNB", "GaussianNB", "MultinomialNB"]

publish(__name__, sklearn.naive_bayes, [BernoulliNB, CategoricalNB, GaussianNB, MultinomialNB])
refer_to_sklearn(__name__)
