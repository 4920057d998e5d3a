"""How much of a model's error is systematic, and how much comes from the luck of its training rows."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from sklearn.base import clone, is_classifier
from sklearn.utils import check_array, check_consistent_length, check_random_state, check_scalar, get_tags, indexable
from sklearn.utils.multiclass import unique_labels
from sklearn.utils.parallel import Parallel, delayed

from fastml._base.estimator import MAX_SEED
from fastml._base.lazy import refuse_lazy
from fastml._sklearn_bridge import take_rows


class Decomposition(NamedTuple):
    """Means over the test rows. Bias includes the targets' own noise.

    Under the squared loss, `bias` is the squared error of the mean prediction, and ``loss = bias + variance``.
    Under the 0-1 loss, `bias` is the error rate of the commonest prediction, and `variance` is how often a model
    departs from that (Domingos, 2000). Those need not add up, as departing from a wrong answer can help.
    """

    loss: float
    bias: float
    variance: float


def bias_variance(
    estimator: Any,
    X_train: Any,
    y_train: Any,
    X_test: Any,
    y_test: Any,
    *,
    loss: str = "auto",
    n_rounds: int = 100,
    random_state: Any = None,
    n_jobs: int | None = None,
) -> Decomposition:
    """Fit clones to bootstrap samples of the training rows, and split their mean loss on the test rows.

    Parameters
    ----------
    estimator : estimator
        It is left as it is. Each `random_state` in it that is None gets a new seed in each round.
    X_train, y_train, X_test, y_test
        Whatever the estimator takes, but y must be dense.
    loss : {"auto", "squared", "0-1"}, default="auto"
        "auto" is "0-1" for classifiers. With several targets, all count alike.
    n_rounds : int, default=100
    random_state : int, RandomState or None, default=None
    n_jobs : int, default=None
        The rounds to run at once, as in scikit-learn. A fastml estimator uses all cores without it.

    Returns
    -------
    Decomposition
        A named tuple of `loss`, `bias` and `variance`.
    """
    refuse_lazy(X_train, y_train, X_test, y_test)
    if loss not in ("auto", "squared", "0-1"):
        raise ValueError(f'loss must be "auto", "squared" or "0-1", got {loss!r}.')
    check_scalar(n_rounds, "n_rounds", (int, np.integer), min_val=2)
    if y_train is None:
        raise ValueError("y_train is needed, to draw the samples from.")
    check_consistent_length(X_test, y_test)
    is_squared = loss == "squared" or (loss == "auto" and not is_classifier(estimator))
    truth = check_array(y_test, ensure_2d=False, dtype=np.float64 if is_squared else None, input_name="y_test").ravel()
    if not is_squared:
        unique_labels(y_train, y_test)  # Refuses continuous targets, and text beside numbers.
    if get_tags(estimator).input_tags.pairwise and np.shape(X_test)[1] != len(y_train):
        raise ValueError(f"X_test needs a column for each of the {len(y_train)} training rows.")
    tables = (*indexable(X_train, y_train), *indexable(X_test))
    seeds = check_random_state(random_state).randint(MAX_SEED, size=n_rounds)
    rounds = Parallel(n_jobs, return_as="generator")(
        delayed(_predict_once)(estimator, *tables, len(truth), seed) for seed in seeds
    )
    return (_split_squares if is_squared else _split_errors)(rounds, truth)


def _predict_once(estimator: Any, X: Any, y: Any, X_test: Any, n_wanted: int, seed: int) -> NDArray[Any]:
    model, random = clone(estimator), np.random.default_rng(seed)
    unset = [
        name for name, value in model.get_params().items() if name.split("__")[-1] == "random_state" and value is None
    ]
    rows = random.integers(len(y), size=len(y))
    model.set_params(**{name: int(random.integers(MAX_SEED)) for name in unset})
    X, y = take_rows(X, rows), take_rows(y, rows)
    if get_tags(model).input_tags.pairwise:  # The columns stand for the training rows too.
        X, X_test = take_rows(X, rows, axis=1), take_rows(X_test, rows, axis=1)
    predictions = np.ravel(model.fit(X, y).predict(X_test))
    if len(predictions) != n_wanted:
        raise ValueError(f"The estimator predicts {len(predictions)} values, but y_test has {n_wanted}.")
    return predictions


def _split_squares(rounds: Any, truth: NDArray[np.float64]) -> Decomposition:
    means, squares, count = np.zeros(len(truth)), 0.0, 0
    for count, predictions in enumerate(rounds, 1):
        gaps = predictions - truth - means
        means += gaps / count
        squares += np.square(gaps).mean() * (count - 1) / count
    bias, variance = float(np.square(means).mean()), float(squares / count)
    return Decomposition(bias + variance, bias, variance)


def _split_errors(rounds: Any, truth: NDArray[Any]) -> Decomposition:
    """Where several labels are commonest, each counts alike."""
    counts: dict[Any, Any] = {}
    for predictions in rounds:
        for label in np.unique(predictions).tolist():
            counts[label] = counts.get(label, 0) + (predictions == label)
    shares, is_true = np.array(list(counts.values()), np.float64), np.array([truth == label for label in counts])
    shares /= shares.sum(axis=0)
    is_top = shares == shares.max(axis=0)
    rights = (shares * is_true).sum(axis=0), (is_top & is_true).sum(axis=0) / is_top.sum(axis=0), shares.max(axis=0)
    return Decomposition(*(float(1 - each.mean()) for each in rights))
