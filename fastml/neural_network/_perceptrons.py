"""Multilayer perceptrons."""

from typing import Any, ClassVar, Self

import numpy as np
import scipy.sparse
from numpy.typing import NDArray
from sklearn.base import RegressorMixin
from sklearn.metrics import r2_score
from sklearn.utils import column_or_1d
from sklearn.utils.metaestimators import available_if
from sklearn.utils.multiclass import type_of_target

from fastml._base.docstrings import documented
from fastml._base.progress import UNWATCHED
from fastml._base.targets import Weights, read_labels, read_more_labels, read_targets
from fastml._sklearn_bridge import StrOptions, validates_parameters
from fastml.neural_network._network import NETWORK_DOCS, NetworkClassifier
from fastml.neural_network._supervised import SupervisedNetwork, takes_steps

_with_shared_docs = documented(
    training="""input_noise : float, default=0.0
        The standard deviation of Gaussian noise that each step adds to its rows, in the units of X.
    solver : {"adam", "sgd", "lbfgs"}, default="adam"
        "lbfgs" takes all rows at once, and heeds only `max_iter`, `max_fun` and `tol` of what follows.
    batch_size : int or "auto", default="auto"
        "auto" is 200.
    learning_rate_init : float, default=1e-3
    learning_rate : {"constant", "invscaling", "adaptive"}, default="constant"
        Under "sgd", the rate can fall as the rows seen to the power `-power_t`, or fivefold in place of stopping.
    power_t : float, default=0.5
    momentum, nesterovs_momentum : float and bool, default=0.9 and True
        For "sgd".
    beta_1, beta_2, epsilon : float, default=0.9, 0.999 and 1e-8
        For "adam".
    max_iter, max_fun : int, default=200 and 15000
        The most epochs or iterations, and evaluations by "lbfgs".
    tol, n_iter_no_change : float and int, default=1e-4 and 10
        Stop after more than so many epochs in a row have gained less than this.
    early_stopping, validation_fraction : bool and float, default=False and 0.1
        Whether to judge gains by the score on so large a share of held-out rows, and keep the best epoch.
    shuffle : bool, default=True
    warm_start : bool, default=False
    random_state : int, RandomState or None, default=None
    verbose : bool, default=False
        Whether `fit` shows a progress bar.""",
    progress="""loss_, best_loss_ : float
    loss_curve_ : list of float
        Each epoch's mean, with the penalty, as its steps found it. Like the next two, it is not set by "lbfgs".
    validation_scores_, best_validation_score_ : list of float and float, or None
    n_iter_, t_ : int
        The epochs of the last call, and the rows seen so far.""",
    **NETWORK_DOCS,
)


@_with_shared_docs
class MLPClassifier(NetworkClassifier, SupervisedNetwork):
    """A network that minimises the log-loss. y may be labels, or a column of 0 and 1 for each of several.

    Parameters
    ----------
    {layers}
    {training}

    Attributes
    ----------
    classes_ : ndarray of shape (n_classes,)
    {attributes}
    {progress}
    {input}
    """

    _parameter_constraints: ClassVar = SupervisedNetwork._parameter_constraints

    def __init__(
        self,
        hidden_layer_sizes: Any = (100,),
        activation: str = "relu",
        *,
        solver: str = "adam",
        alpha: float = 1e-4,
        batch_size: Any = "auto",
        learning_rate: str = "constant",
        learning_rate_init: float = 1e-3,
        power_t: float = 0.5,
        max_iter: int = 200,
        shuffle: bool = True,
        random_state: Any = None,
        tol: float = 1e-4,
        verbose: bool = False,
        warm_start: bool = False,
        momentum: float = 0.9,
        nesterovs_momentum: bool = True,
        early_stopping: bool = False,
        validation_fraction: float = 0.1,
        beta_1: float = 0.9,
        beta_2: float = 0.999,
        epsilon: float = 1e-8,
        n_iter_no_change: float = 10,
        max_fun: int = 15000,
        dropout: float = 0.0,
        input_noise: float = 0.0,
    ) -> None:
        self._keep_parameters(locals())

    @available_if(takes_steps)
    @validates_parameters
    def partial_fit(self, X: Any, y: Any, sample_weight: Any = None, classes: Any = None) -> Self:
        """Train for one epoch. The first call must name all classes."""
        if classes is None and "classes_" not in vars(self):
            raise ValueError("classes must be passed on the first call to partial_fit.")
        with self._refitting() as draft:
            draft._fit(X, y, sample_weight, self.classes_ if classes is None else classes, UNWATCHED, is_partial=True)
        return self

    def _read_targets(self, y: Any, n_rows: int, is_new: bool, classes: Any) -> NDArray[Any]:
        y = read_targets(self, y.toarray() if scipy.sparse.issparse(y) else y, n_rows, numeric=False)
        is_multilabel, earlier = y.ndim == 2 and y.shape[1] > 1, None if is_new else self.classes_
        if is_multilabel:
            if type_of_target(y) != "multilabel-indicator":
                raise ValueError("Multioutput target data is not supported: y with several columns must be 0 or 1.")
            self.classes_, y = np.arange(y.shape[1]), y == max(y.max(), 1)
            if classes is not None and not np.array_equal(np.unique(classes), self.classes_):
                raise ValueError(f"classes must be the numbers of y's {y.shape[1]} columns, got {classes!r}.")
        else:
            y = read_labels(self, y, n_rows) if classes is None else read_more_labels(self, y, n_rows, classes)
        if earlier is not None and not np.array_equal(earlier, self.classes_):
            raise ValueError(
                "warm_start can only be used where `y` has the same classes as in the previous call to fit. "
                f"The model has {earlier}, and `y` has {self.classes_}"
            )
        outputs = None if is_new else (self.n_outputs_, self.out_activation_)
        self._set_outputs(is_multilabel=is_multilabel)
        if outputs not in (None, (self.n_outputs_, self.out_activation_)):
            raise ValueError("y must have one column if it had so in the earlier calls, and otherwise as many as then.")
        return y[:, None] if self.n_outputs_ == 1 else y

    def _validation_score(self, scores: NDArray[np.float64], y: NDArray[Any], weights: Weights) -> float:
        hits = self._labels_of(scores).reshape(len(y), -1) == y.reshape(len(y), -1)
        return float(np.average(hits.all(axis=1), weights=weights))

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        return tags


@_with_shared_docs
class MLPRegressor(RegressorMixin, SupervisedNetwork):
    """A network for one or several numeric targets.

    Parameters
    ----------
    loss : {"squared_error", "poisson"}, default="squared_error"
        Under "poisson", the outputs are the logarithms of the predictions.
    {layers}
    {training}

    Attributes
    ----------
    {attributes}
    {progress}
    {input}
    """

    _parameter_constraints: ClassVar = {
        **SupervisedNetwork._parameter_constraints,
        "loss": [StrOptions({"squared_error", "poisson"})],
    }
    loss: str

    def __init__(
        self,
        loss: str = "squared_error",
        hidden_layer_sizes: Any = (100,),
        activation: str = "relu",
        *,
        solver: str = "adam",
        alpha: float = 1e-4,
        batch_size: Any = "auto",
        learning_rate: str = "constant",
        learning_rate_init: float = 1e-3,
        power_t: float = 0.5,
        max_iter: int = 200,
        shuffle: bool = True,
        random_state: Any = None,
        tol: float = 1e-4,
        verbose: bool = False,
        warm_start: bool = False,
        momentum: float = 0.9,
        nesterovs_momentum: bool = True,
        early_stopping: bool = False,
        validation_fraction: float = 0.1,
        beta_1: float = 0.9,
        beta_2: float = 0.999,
        epsilon: float = 1e-8,
        n_iter_no_change: float = 10,
        max_fun: int = 15000,
        dropout: float = 0.0,
        input_noise: float = 0.0,
    ) -> None:
        self._keep_parameters(locals())

    @available_if(takes_steps)
    @validates_parameters
    def partial_fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Train for one epoch."""
        with self._refitting() as draft:
            draft._fit(X, y, sample_weight, None, UNWATCHED, is_partial=True)
        return self

    def _read_targets(self, y: Any, n_rows: int, is_new: bool, classes: Any) -> NDArray[Any]:
        y = read_targets(self, y, n_rows, numeric=True)
        y = y if y.ndim == 2 and y.shape[1] > 1 else (y if y.ndim == 1 else column_or_1d(y, warn=True))[:, None]
        if is_new:
            self.n_outputs_, self.out_activation_ = y.shape[1], "exp" if self.loss == "poisson" else "identity"
        if y.shape[1] != self.n_outputs_:
            raise ValueError(f"y has {y.shape[1]} columns, but the network has {self.n_outputs_} outputs.")
        if self.out_activation_ == "exp" and y.min() < 0:
            raise ValueError('loss="poisson" needs targets that are not negative.')
        return y

    def _predictions_of(self, scores: NDArray[np.float64]) -> NDArray[np.float64]:
        return np.exp(scores, out=scores) if self.out_activation_ == "exp" else scores

    def _validation_score(self, scores: NDArray[np.float64], y: NDArray[Any], weights: Weights) -> float:
        predictions = self._predictions_of(scores)
        return r2_score(y, predictions, sample_weight=weights) if np.isfinite(predictions).all() else np.nan

    def predict(self, X: Any) -> NDArray[Any]:
        """Return a value per row, or a column per target."""
        scores, dtype = self._scores(X)
        if self.out_activation_ == "exp" and scores.max() > np.log(np.finfo(dtype).max):
            raise ValueError(f"The predictions for these rows are too large for {np.dtype(dtype)}.")
        predictions: NDArray[Any] = self._predictions_of(scores).astype(dtype, copy=False)
        return predictions[:, 0] if self.n_outputs_ == 1 else predictions
