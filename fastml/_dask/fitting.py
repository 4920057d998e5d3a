"""Which estimators train on Dask, and what all their fits share."""

import copy
import functools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

from sklearn.utils import check_random_state
from sklearn.utils.validation import validate_data

from fastml import cluster, decomposition, ensemble, linear_model, naive_bayes
from fastml._base.estimator import shallow_copy
from fastml._base.lazy import refuse_lazy
from fastml._base.tables import result_type
from fastml._core.shards import Shards
from fastml._core.threads import most_threads, thread_count
from fastml._dask import bayes, boosting, forests, kmeans, linear, reading
from fastml._dask.cluster import train
from fastml._dask.partitions import aligned_pieces, by_whole_rows, example_row
from fastml._sklearn_callbacks import CALLBACK_ATTRIBUTES
from fastml.naive_bayes._base import NaiveBayes


class _Recipe(NamedTuple):
    read: Callable[..., tuple[Any, Any, Any]]  # `(model, X, y, weights)`, for each partition.
    train: Callable[..., None]  # `(model, shards, dtype, **options)`
    is_random: bool = False
    is_long: bool = False  # Whether it pays to give all workers equal shares first.


_RECIPES: dict[Any, _Recipe] = {
    (linear_model.LinearRegression, linear_model.Ridge, linear_model.ElasticNet): _Recipe(
        reading.for_regression, linear.fit_regression
    ),
    linear_model.LogisticRegression: _Recipe(reading.for_classes, linear.fit_logistic, is_long=True),
    decomposition.PCA: _Recipe(reading.for_columns, linear.fit_components),
    (naive_bayes.GaussianNB, naive_bayes.MultinomialNB, naive_bayes.BernoulliNB, naive_bayes.CategoricalNB): _Recipe(
        reading.for_classes, bayes.fit
    ),
    cluster.KMeans: _Recipe(reading.for_points, kmeans.fit, is_random=True, is_long=True),
    (ensemble.HistGradientBoostingClassifier, ensemble.HistGradientBoostingRegressor): _Recipe(
        reading.for_trees, boosting.fit, is_random=True, is_long=True
    ),
    (
        ensemble.RandomForestClassifier,
        ensemble.RandomForestRegressor,
        ensemble.ExtraTreesClassifier,
        ensemble.ExtraTreesRegressor,
    ): _Recipe(reading.for_trees, forests.fit_forest, is_random=True, is_long=True),
    ensemble.IsolationForest: _Recipe(reading.for_trees, forests.fit_isolation, is_random=True),
}


def refusal(subject: str) -> TypeError:
    return TypeError(
        f"{subject} does not take Dask collections: it would need all rows in one place. If they fit in memory, pass "
        "X.compute(). On Dask, fastml trains least squares, ridge, lasso, elastic net, logistic regression, PCA, naive "
        "Bayes, KMeans, histogram boosting, forests and isolation forests, and any fitted model predicts."
    )


def fit(estimator: Any, X: Any, options: dict[str, Any], *, is_partial: bool) -> None:
    name = type(estimator).__name__
    recipe = next((each for kinds, each in _RECIPES.items() if isinstance(estimator, kinds)), None)
    if recipe is None:
        raise refusal(f"{name}.{'partial_fit' if is_partial else 'fit'}")
    refuse_lazy(*estimator.get_params().values())
    estimator._validate_params()
    X, y, weights = by_whole_rows(X), options.pop("y", None), options.pop("sample_weight", None)
    options.pop("check_input", None)
    if not is_partial and options:
        raise TypeError(f"On Dask, {name}.fit does not take {' or '.join(options)}.")
    if getattr(estimator, "_has_callbacks", bool)():
        raise TypeError("On Dask, a fit runs on the workers, where callbacks cannot follow it. Remove them.")
    needs_y = estimator.__sklearn_tags__().target_tags.required
    if needs_y and y is None:
        raise ValueError(f"This {name} estimator requires y to be passed, but the target y is None.")
    pieces, example = aligned_pieces(X, y if needs_y else None, weights), example_row(X)
    with estimator._refitting() as draft:
        validate_data(draft, example, reset=not _continues(draft, is_partial), skip_check_array=True)
        model = shallow_copy(draft)
        if recipe.is_random and not isinstance(model.random_state, int):
            random = check_random_state(model.random_state)  # The workers have global generators of their own.
            model.random_state = copy.deepcopy(random)
            random.random_sample()
        options |= {"is_partial": True} if is_partial else {}
        trainer = functools.partial(_train, recipe.train, model, result_type(example), options)
        fitted = train(trainer, functools.partial(recipe.read, reading.blank(model)), pieces, balances=recipe.is_long)
        own = (*draft._get_param_names(), *CALLBACK_ATTRIBUTES)  # A pipeline sets and removes some of the latter.
        draft.__dict__ = vars(fitted) | {key: value for key, value in vars(draft).items() if key in own}
        if isinstance(draft, cluster.KMeans):
            draft.labels_ = cluster.KMeans.predict(draft, X)


def _continues(model: Any, is_partial: bool) -> bool:
    """Whether the columns must be those of the last fit."""
    adds_trees = getattr(model, "warm_start", False) and "_categories" in vars(model)
    return adds_trees or (is_partial and isinstance(model, NaiveBayes) and "classes_" in vars(model))


def _train(recipe: Callable[..., None], model: Any, dtype: type, options: dict[str, Any], shards: Shards) -> Any:
    if not shards.map(operator.attrgetter("n_rows")):
        raise ValueError(f"Found array with 0 sample(s) while a minimum of 1 is required by {type(model).__name__}.")
    shards.on_hosts(_limit_threads, vars(model).get("n_jobs"))
    with most_threads.set(shards.host.resources.n_threads):
        recipe(model, shards, dtype, **options)
    return model


def _limit_threads(host: Any, n_jobs: int | None) -> None:
    host.use_threads(min(host.resources.n_threads, thread_count(n_jobs)))
