"""Models that are layers of coefficients, however those were trained."""

import itertools
import math
from numbers import Integral, Real
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray
from scipy.special import expit, log_expit
from sklearn.base import ClassifierMixin

from fastml._base.estimator import require_fitted
from fastml._base.memory import require_memory
from fastml._base.progress import Reporting
from fastml._base.tables import float_type, read_points
from fastml._core.threads import thread_count
from fastml._core.tile import widths_for
from fastml._engines.distances.points import is_finite
from fastml._engines.linear import deciding
from fastml._engines.networks.layers import ACTIVATIONS
from fastml._engines.networks.scoring import scores_of
from fastml._engines.networks.training import Parameters
from fastml._sklearn_bridge import Interval, StrOptions

LOSS_NAMES = {"identity": "squared_error", "exp": "poisson", "logistic": "binomial", "softmax": "multinomial"}
NETWORK_DOCS = {
    "layers": """hidden_layer_sizes : int or sequence of int, default=(100,)
    activation : {"relu", "tanh", "logistic", "identity"}, default="relu"
    alpha : float, default=1e-4
        Weight decay: each batch's summed loss gets this times half the coefficients' squares.
    dropout : float, default=0.0
        The chance that a hidden unit is left out, for each row in each step.""",
    "attributes": """coefs_, intercepts_ : list of ndarray
        Per layer, of shapes (n_inputs, n_outputs) and (n_outputs,). float32 if X was.
    n_layers_, n_outputs_ : int
    out_activation_ : {"identity", "exp", "logistic", "softmax"}""",
}
_COPIES_IN_TRAINING = 7


class BaseNetwork(Reporting):
    """Users may read and set `coefs_` and `intercepts_`."""

    _parameter_constraints: ClassVar[dict[str, list[Any]]] = {
        "hidden_layer_sizes": ["array-like", Interval(Integral, 1, None, closed="left")],
        "activation": [StrOptions(set(ACTIVATIONS))],
        "alpha": [Interval(Real, 0, None, closed="left")],
        "dropout": [Interval(Real, 0, 1, closed="left")],
        "learning_rate_init": [Interval(Real, 0, None, closed="neither")],
        "max_iter": [Interval(Integral, 1, None, closed="left")],
        "random_state": ["random_state"],
        "verbose": ["verbose"],
    }
    hidden_layer_sizes: Any
    activation: str
    alpha: float
    dropout: float
    learning_rate_init: float
    max_iter: int
    random_state: Any
    n_features_in_: int
    n_outputs_: int
    out_activation_: str
    coefs_: list[NDArray[Any]]
    intercepts_: list[NDArray[Any]]

    def _start(self, random: np.random.RandomState, dtype: type) -> None:
        """Draw the parameters as Glorot and Bengio (2010) advise."""
        hidden = np.ravel(self.hidden_layer_sizes).tolist()
        if not all(isinstance(size, int) and size > 0 for size in hidden):
            raise ValueError(f"hidden_layer_sizes must be > 0, and whole numbers, got {hidden}.")
        shapes = list(itertools.pairwise([self.n_features_in_, *hidden, self.n_outputs_]))
        n_parameters = sum(map(math.prod, shapes))
        size = np.dtype(dtype).itemsize
        width = widths_for(size == 4)[1]  # Outputs are laid out in whole tiles.
        n_bytes = _COPIES_IN_TRAINING * size * sum(n_in * (n_out + -n_out % width) for n_in, n_out in shapes)
        require_memory(n_bytes, f"Training {n_parameters:,} coefficients", "Use smaller layers.")
        self.coefs_, self.intercepts_, self.n_layers_ = [], [], len(shapes) + 1
        for shape in shapes:
            bound = math.sqrt((2 if self.activation == "logistic" else 6) / sum(shape))
            self.coefs_.append(random.uniform(-bound, bound, shape).astype(dtype))
            self.intercepts_.append(random.uniform(-bound, bound, shape[1]).astype(dtype))

    def _parameters(self) -> Parameters:
        """Return them checked, as kernels trust their shapes."""
        coefs, intercepts = list(map(np.asarray, self.coefs_)), list(map(np.asarray, self.intercepts_))
        sizes = [self.n_features_in_, *(each.size for each in intercepts)]
        shapes = [each.shape for each in coefs]
        if shapes != list(itertools.pairwise(sizes)) or sizes[-1] != self.n_outputs_ or 0 in sizes:
            raise ValueError(f"coefs_ have the shapes {shapes}, which don't fit layers of the sizes {sizes}.")
        if coefs[0].dtype != np.float32:
            coefs[0] = coefs[0].astype(np.float64, copy=False)
        return coefs, [each.ravel() for each in intercepts]

    def _keep(self, parameters: Parameters) -> None:
        self.coefs_, self.intercepts_ = parameters
        if not all(np.isfinite(each).all() for each in self.coefs_ + self.intercepts_):
            raise ValueError("Solver produced non-finite parameter weights. Scale X and y, or lower the learning rate.")

    def _scores(self, given: Any) -> tuple[NDArray[np.float64], type]:
        """Return the last layer's sums, and the type that results take."""
        require_fitted(self, "coefs_")
        X, (coefs, intercepts) = read_points(self, given, reset=False), self._parameters()
        dtype = float_type(given, X) if coefs[0].dtype == np.float32 else np.float64
        sizes = [X.shape[1], *map(len, intercepts)]
        scores = scores_of(X, sizes, self.activation, (coefs, intercepts), dtype is np.float32, thread_count(None))
        if not is_finite(scores):
            raise ValueError(f"The network's outputs on these rows are not finite in {np.dtype(dtype)}.")
        return scores, dtype

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags


class NetworkClassifier(ClassifierMixin, BaseNetwork):
    """A softmax over the classes, or a sigmoid for the second of two or for each of several labels."""

    classes_: NDArray[Any]

    def _set_outputs(self, *, is_multilabel: bool = False) -> None:
        n_classes = len(self.classes_)
        self.n_outputs_ = n_classes if is_multilabel or n_classes > 2 else 1
        self.out_activation_ = "softmax" if n_classes > 2 and not is_multilabel else "logistic"

    def _labels_of(self, scores: NDArray[np.float64]) -> NDArray[Any]:
        """Return class numbers, or a row of indicators."""
        if self.out_activation_ == "softmax":
            return deciding.winners(scores, thread_count(None))
        return (scores > 0).astype(np.int64) if self.n_outputs_ > 1 else (scores[:, 0] > 0) * (len(self.classes_) - 1)

    def _probabilities_of(self, scores: NDArray[np.float64], *, takes_logs: bool = False) -> NDArray[np.float64]:
        if self.out_activation_ == "logistic" and self.n_outputs_ > 1:
            return log_expit(scores) if takes_logs else expit(scores)
        link = deciding.softmax if self.out_activation_ == "softmax" else deciding.logistic
        return link(scores, thread_count(None), takes_logs=takes_logs)

    def predict(self, X: Any) -> NDArray[Any]:
        """Return the likeliest class, or for several labels whether each is likelier than not."""
        labels = self._labels_of(self._scores(X)[0])
        return self.classes_.take(labels) if labels.ndim == 1 else labels

    def predict_proba(self, X: Any) -> NDArray[Any]:
        """Return a column for each of `classes_`."""
        scores, dtype = self._scores(X)
        return self._probabilities_of(scores).astype(dtype, copy=False)

    def predict_log_proba(self, X: Any) -> NDArray[Any]:
        """Return the logarithms of `predict_proba`, which stay finite where that is zero."""
        scores, dtype = self._scores(X)
        return self._probabilities_of(scores, takes_logs=True).astype(dtype, copy=False)
