"""The cases of linear models, naive Bayes and PCA."""

import functools
from typing import Any

from benchmarks import datasets
from benchmarks.kinds import LinearCase

_SHORT_NAMES = {
    "ols": "linear_model.LinearRegression",
    "ridge": "linear_model.Ridge",
    "ridgecv": "linear_model.RidgeCV",
    "lasso": "linear_model.Lasso",
    "enet": "linear_model.ElasticNet",
    "lassocv": "linear_model.LassoCV",
    "enetcv": "linear_model.ElasticNetCV",
    "huber": "linear_model.HuberRegressor",
    "logistic": "linear_model.LogisticRegression",
    "sgdc": "linear_model.SGDClassifier",
    "sgdr": "linear_model.SGDRegressor",
    "gaussian": "naive_bayes.GaussianNB",
    "multinomial": "naive_bayes.MultinomialNB",
    "bernoulli": "naive_bayes.BernoulliNB",
    "categorical": "naive_bayes.CategoricalNB",
    "pca": "decomposition.PCA",
}
LINEAR_MODELS = list(_SHORT_NAMES)


def linear(model: str, table: Any, n_rows: int, n_columns: int, n_classes: int = 0, **parameters: Any) -> LinearCase:
    """Peers sit out where they would only call scikit-learn, or lack the penalty.

    celer's CV, and intelex's logistic regression and PCA, fail beside scikit-learn 1.10. intelex takes minutes over
    the products of a wide table's columns.
    """
    is_sparse, peers = table in (datasets.words, datasets.topics), ["scikit-learn"]
    is_tall = n_rows > n_columns and not is_sparse
    if model in ("ols", "ridge") and is_tall:
        peers.append("intelex")
    if model in ("lasso", "enet"):
        peers += ["celer", "skglm", *["sklearn-gram"] * is_tall]
    if model == "logistic" and parameters.get("l1_ratio"):
        peers = ["sklearn-saga"] if n_classes > 2 else ["sklearn-liblinear", "skglm"]
        peers += ["sklearn-cd-gram" if is_tall else "sklearn-cd"]
    elif model == "logistic":
        peers += ["sklearn-newton"] * (is_tall and n_classes * n_columns < 1000) + ["sklearn-liblinear"] * (
            n_classes == 2
        )
    return LinearCase(_SHORT_NAMES[model], table, n_rows, n_columns, n_classes, parameters, tuple(peers))


_SINGLE = functools.partial(datasets.as_float32, datasets.correlated)
_FRAME = functools.partial(datasets.as_frame, datasets.correlated)
_SHAPES = {
    "small": (datasets.correlated, 1_000, 20),
    "tall": (datasets.correlated, 700_000, 60),
    "narrow": (datasets.correlated, 2_000_000, 8),
    "single": (_SINGLE, 200_000, 200),
    "frame": (_FRAME, 300_000, 40),
    "mixed": (datasets.mixed, 300_000, 30),
    "onehot": (datasets.one_hot, 200_000, 100),
    "images": (datasets.images, 40_000, 784),
    "square": (datasets.correlated, 5_000, 2_000),
    "wide": (datasets.correlated, 500, 20_000),
    "sparse": (datasets.topics, 50_000, 20_000),
    "words": (datasets.words, 100_000, 50_000),
    "codes": (datasets.codes, 500_000, 30),
    "fewcodes": (datasets.codes, 1_000, 20),
}


def _on(model: str, shapes: str, n_classes: int = 0, variant: str = "", **parameters: Any) -> dict[str, LinearCase]:
    return {
        f"linear-{model}{variant}-{shape}": linear(model, *_SHAPES[shape], n_classes, **parameters)
        for shape in shapes.split()
    }


LINEAR_CASES = {
    **_on("ols", "small tall narrow single frame mixed onehot square wide sparse"),
    **_on("ridge", "small tall single images wide sparse"),
    **_on("ridgecv", "small tall wide"),
    **_on("lasso", "small tall square", alpha=0.01),
    **_on("lasso", "wide", alpha=0.04),
    **_on("lasso", "sparse", alpha=2e-5),
    **_on("enet", "single", alpha=0.01),
    **_on("enet", "wide", alpha=0.05),
    **_on("lassocv", "small tall"),
    **_on("lassocv", "wide sparse", alphas=30, eps=0.02),
    **_on("enetcv", "frame"),
    **_on("huber", "small tall mixed sparse"),
    **_on("logistic", "small tall single mixed onehot wide sparse", 2),
    **_on("logistic", "small frame images sparse", 10, "10"),
    **_on("logistic", "small tall wide sparse", 2, "l1", l1_ratio=1, C=0.3),
    **_on("sgdc", "small tall wide sparse", 2),
    **_on("sgdc", "frame", 5, "5", loss="log_loss"),
    **_on("sgdr", "small tall sparse"),
    **_on("sgdr", "tall", 0, "32", batch_size=32),
    **_on("sgdr", "tall", 0, "all", batch_size=None),
    **_on("gaussian", "small tall wide", 3),
    **_on("multinomial", "fewcodes codes images words", 10),
    **_on("bernoulli", "fewcodes images words", 2),
    **_on("categorical", "fewcodes codes", 3),
    **_on("pca", "small tall single wide"),
    **_on("pca", "images", 0, "50", n_components=50),
    **_on("pca", "square wide sparse", 0, "10", n_components=10),
}
