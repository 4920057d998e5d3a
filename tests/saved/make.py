"""Write the pickles and files that the current formats lack: `python -m tests.saved.make`. Never rewrite an old one."""

import copy
import gzip
import pickle
from pathlib import Path

import numpy as np
import scipy.sparse
import scipy.stats
from sklearn.base import is_classifier

from fastml._base.estimator import STATE_VERSION
from fastml.io import save
from fastml.io._archive import FILE_VERSION
from fastml.model_selection import BayesSearchCV, KFold
from fastml.tree import export_text
from tests.support import (
    BOOSTERS,
    BY_PAIRS,
    BY_PASSES,
    CLUSTERERS,
    FORESTS,
    META,
    MULTIWAY,
    NEIGHBORS,
    NETWORKS,
    TREES,
    UNSUPERVISED_FORESTS,
    members,
    output,
    small,
    table,
    target_for,
)

FOLDER = Path(__file__).parent


def describe(model, X):
    """Return all that a loaded model must reproduce."""
    if type(model) is BayesSearchCV:
        results = {name: np.asarray(value) for name, value in model.cv_results_.items() if name != "params"}
        return results | {"output": model.predict(X), "score": model.score(X, np.sign(X[:, 0]))}
    if type(model) in UNSUPERVISED_FORESTS:
        return {"output": model.transform(X) if hasattr(model, "transform") else model.decision_function(X)}
    if type(model) in BY_PASSES + BY_PAIRS + NETWORKS:
        return describe_linear(model, X)
    if not hasattr(model, "feature_importances_"):
        return describe_distances(model, X)
    facts = {"output": output(model, X), "labels": model.predict(X), "importances": model.feature_importances_}
    if hasattr(model, "predict_quantiles"):
        facts["quantiles"] = model.predict_quantiles(X, [0.1, 0.9])
    if type(model) in MULTIWAY:
        facts["text"] = export_text(model, show_weights=True)
    if hasattr(model, "apply"):
        facts["leaves"] = model.apply(X)
    if hasattr(model, "estimators_") or hasattr(model, "tree_"):
        for name in ("value", "impurity", "n_node_samples", "weighted_n_node_samples"):
            facts[name] = getattr(next(iter(np.ravel(members(model)))).tree_, name)
    if hasattr(model, "staged_predict"):
        facts["stages"] = np.array(list(model.staged_predict(X)))
    for name in {"train_score_", "validation_score_", "oob_scores_", "estimator_errors_"} & vars(model).keys():
        facts[name] = getattr(model, name)
    if hasattr(model, "estimators_samples_") and hasattr(model, "oob_score_"):
        facts.update(oob_score=model.oob_score_, samples=np.array(model.estimators_samples_))
    return facts


def describe_distances(model, X):
    facts = {
        name: np.asarray(value)
        for name, value in vars(model).items()
        if name[0] != "_" == name[-1] and "params" not in name
    }
    for name in ("predict", "predict_proba", "transform", "score_samples"):
        if hasattr(model, name):
            facts[name] = getattr(model, name)(X)
    if hasattr(model, "kneighbors"):
        facts["distances"], facts["neighbors"] = model.kneighbors(X)
    if hasattr(model, "partial_fit"):
        facts["continued"] = copy.deepcopy(model).partial_fit(X).cluster_centers_
    return facts


def describe_linear(model, X):
    names = [name for name in dir(model) if name[0] != "_" == name[-1] and hasattr(model, name)]
    facts = {name: getattr(model, name) for name in names}
    facts = {name: value.toarray() if scipy.sparse.issparse(value) else value for name, value in facts.items()}
    if "coefs_" in facts:
        facts["coefs_"] = [each.ravel() for each in model.coefs_]
    facts = {name: np.hstack(value) if isinstance(value, list) else np.asarray(value) for name, value in facts.items()}
    for name in ("predict", "predict_proba", "decision_function", "transform", "score_samples"):
        if hasattr(model, name):
            facts[name] = getattr(model, name)(X)
    if hasattr(model, "partial_fit"):
        facts["continued"] = copy.deepcopy(model).partial_fit(X[:9], model.predict(X)[-9:]).predict(X)
    return facts


def trees_and_forests():
    X, signal = table(120, missing=0.05)
    X[:, 4] = np.arange(120) * 7 % 100
    for kind in TREES + FORESTS:
        y = np.array(["lo", "mid", "hi"])[target_for(kind(), signal)] if is_classifier(kind()) else signal
        options = {"n_estimators": 2, "bootstrap": True, "oob_score": True} if kind in FORESTS else {}
        variant = {"criterion": "entropy" if is_classifier(kind()) else "absolute_error", "max_depth": 3}
        for more in ({"categorical_features": [1, 4]}, variant):
            yield small(kind, **options, **more).fit(X, y, np.arange(120) % 4), X


def boosting_and_bagging():
    X, signal = table(200, missing=0.05)
    X[:, 4] = np.arange(200) * 7 % 60
    for kind in BOOSTERS + META:
        y = np.array(["lo", "mid", "hi"])[target_for(kind(), signal)] if is_classifier(kind()) else signal
        if kind in BOOSTERS:
            options = {"categorical_features": [1, 4], "subsample": 0.8, "n_iter_no_change": 3, "max_depth": 2}
            options |= {"early_stopping": True} if "Hist" in kind.__name__ else {}
        else:
            options = {"estimator": TREES[not is_classifier(kind())](max_depth=2, categorical_features=[1, 4])}
            options |= {"max_features": 4, "oob_score": True} if "Bagging" in kind.__name__ else {}
        yield small(kind, **options).fit(X, y, np.arange(200) % 4), X


def neighbors_and_kmeans():
    X, signal = table(60)
    labels = np.array(["lo", "hi"])[(signal > 1) * 1]
    for kind in NEIGHBORS:
        options = {"novelty": True} if kind.__name__ == "LocalOutlierFactor" else {}
        y = labels if is_classifier(kind()) else signal
        yield kind(**options).fit(X, y), X
        yield kind(metric="cosine", **options).fit(scipy.sparse.csr_array(X), y), X
    yield from ((kind(4, random_state=0).fit(X.astype("f4")), X) for kind in CLUSTERERS)
    yield CLUSTERERS[1](4, random_state=0).partial_fit(X), X


def more_trees():
    X, signal = table(120, missing=0.05)
    X[:, 4] = np.arange(120) * 7 % 60
    for kind in MULTIWAY + UNSUPERVISED_FORESTS:
        for categorical in ([1], [1, 4]):
            yield small(kind, categorical_features=categorical).fit(X, signal > 0.5), X
    for voting in ("weighted", "veto"):
        yield small(FORESTS[0], voting=voting).fit(X, signal > 0.5), X


def linear_models():
    X, signal = table(60)
    X = np.abs(X)
    for kind in BY_PASSES:
        y = np.array(["lo", "mid", "hi"])[target_for(kind(), signal)] if is_classifier(kind()) else signal
        options = dict.fromkeys({"random_state"} & kind().get_params().keys(), 0)
        yield kind(**options).fit(X, y), X
        if "SGD" in kind.__name__:
            yield kind(average=True, batch_size=4, **options).fit(X, y).sparsify(), X
        if kind.__name__ in ("Ridge", "PCA"):
            yield kind().fit((X + 1e4).astype("f4"), y), X + 1e4
        if kind.__name__ in ("MultinomialNB", "BernoulliNB", "CategoricalNB"):
            yield kind(alpha=0).fit(X.round(), y), X


def pairwise_models():
    X, signal = table(60)
    labels = np.array(["lo", "mid", "hi"])[np.digitize(signal, [0, 1])]
    classifier, regressor, linear, embedder, clusterer = BY_PAIRS
    for kernel in ("rbf", "linear", "poly", "precomputed"):
        rows = X @ X.T if kernel == "precomputed" else X
        yield classifier(kernel=kernel, probability=True, random_state=0).fit(rows, labels), rows[:9]
        yield (
            regressor(kernel=kernel).fit(rows if kernel == "precomputed" else scipy.sparse.csr_array(X), signal),
            rows[:9],
        )
    yield linear().fit(X, labels), X
    yield embedder(perplexity=5, random_state=0).fit(X), X[:5]
    yield clusterer(3, compute_distances=True).fit(X), X


def networks():
    X, signal = table(60)
    labels, (classifier, regressor, consistent) = np.digitize(signal, [0, 1]), NETWORKS
    for solver in ("adam", "sgd", "lbfgs"):
        options = {"hidden_layer_sizes": (9, 5), "solver": solver, "max_iter": 5, "random_state": 0}
        yield classifier(**options).fit(X, np.array(["lo", "mid", "hi"])[labels]), X
        yield regressor("poisson", **options).fit(X, np.abs(signal)), X
    yield classifier(4, max_iter=5, random_state=0).fit(X, np.c_[labels > 0, labels > 1]), X
    yield consistent(7, max_iter=2, random_state=0).fit(X, np.where(np.arange(60) % 2, labels, -1)), X


def searches():
    X, _ = table(60)
    space = {"C": scipy.stats.loguniform(0.1, 10), "kernel": ["rbf", "linear"], "degree": scipy.stats.randint(1, 4)}
    several = {"scoring": ["accuracy", "f1"], "refit": "f1", "cv": KFold(2, shuffle=True, random_state=0)}
    for options in ({"cv": 2}, several):
        yield BayesSearchCV(BY_PAIRS[0](), space, n_iter=3, random_state=0, **options).fit(X, np.sign(X[:, 0])), X


def first_of_each_class():
    """Return a model, its rows and its facts by the name of its class, from the pickles of format 2."""
    found = {}
    for path in sorted(FOLDER.glob("version_2*.gz")):
        for example in pickle.loads(gzip.decompress(path.read_bytes())):
            found.setdefault(type(example[0]).__name__, example)
    return found


FAMILIES = {
    "_searches": searches,
    "_networks": networks,
    "_pairwise": pairwise_models,
    "_linear": linear_models,
    "_more_trees": more_trees,
    "": trees_and_forests,
    "_boosting": boosting_and_bagging,
    "_distances": neighbors_and_kmeans,
}

if __name__ == "__main__":
    for suffix, examples in FAMILIES.items():
        if not (path := FOLDER / f"version_{STATE_VERSION}{suffix}.pickle.gz").exists():
            path.write_bytes(gzip.compress(pickle.dumps([(model, X, describe(model, X)) for model, X in examples()])))
    (FOLDER / f"files_{FILE_VERSION}").mkdir(exist_ok=True)
    for name, (model, _, _) in first_of_each_class().items():
        if not (path := FOLDER / f"files_{FILE_VERSION}" / f"{name}.fastml").exists():
            save(model, path)
