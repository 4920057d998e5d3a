"""A network that is also taught to agree with itself on unlabelled rows."""

from collections.abc import Callable
from numbers import Integral, Real
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import NDArray
from sklearn.utils import check_array, check_random_state

from fastml._base.docstrings import documented
from fastml._base.passes import float_type
from fastml._base.tables import read_points
from fastml._base.targets import read_labels, read_single_target
from fastml._core.blas import one_blas_thread
from fastml._core.threads import thread_count
from fastml._engines.distances.points import dense_rows
from fastml._engines.networks.training import Recipe, Trainer
from fastml._sklearn_bridge import Interval, validates_parameters
from fastml.neighbors import NearestNeighbors
from fastml.neural_network._network import LOSS_NAMES, NETWORK_DOCS, BaseNetwork, NetworkClassifier

Floats = NDArray[np.float64]
_STEPS_PER_ROUND = 10
_RAMP = 0.4  # The share of the rounds in which the penalty grows to its full weight.
_SHARPNESS = 2.0
_NEIGHBOURS = 10
_ALONG, _ACROSS = 0.7, 0.5
_MOST_INDEXED = 20_000


@documented(**NETWORK_DOCS)
class ConsistencyClassifier(NetworkClassifier):
    """A multilayer perceptron that also pays for disagreeing with itself on two perturbed copies of a row.

    That pushes the boundaries out of where rows are dense, so it helps if classes form groups. The label -1 marks a
    row as unlabelled. The penalty is the cross-entropy of one copy's probabilities from the other's, which are
    sharpened and held fixed.

    Parameters
    ----------
    {layers}
    consistency : float, default=3.0
        The penalty's weight, beside 1 for the labelled rows' log-loss. It grows to this in the first rounds.
    perturbation : float or callable, default=1.0
        The size of Gaussian noise, in units of the distances between near rows, and mostly in their directions.
        A callable gets an array of rows and a ``numpy.random.Generator``, and returns their perturbed copies.
    batch_size : int, default=128
        The rows of either kind in a step of Adam.
    learning_rate_init : float, default=3e-3
        It falls to 0 by the end.
    max_iter : int, default=200
        The rounds, each of ten steps.
    random_state : int, RandomState or None, default=None

    Attributes
    ----------
    classes_ : ndarray of shape (n_classes,)
    transduction_ : ndarray of shape (n_samples,)
        The labels given, and the predictions for the other rows.
    {attributes}
    loss_curve_ : list of float
    n_iter_ : int
    {input}
    """

    _parameter_constraints: ClassVar = {
        **BaseNetwork._parameter_constraints,
        "consistency": [Interval(Real, 0, None, closed="left")],
        "perturbation": [Interval(Real, 0, None, closed="left"), callable],
        "batch_size": [Interval(Integral, 1, None, closed="left")],
    }
    consistency: float
    perturbation: Any
    batch_size: int

    def __init__(
        self,
        hidden_layer_sizes: Any = (100,),
        activation: str = "relu",
        *,
        alpha: float = 1e-4,
        dropout: float = 0.0,
        consistency: float = 3.0,
        perturbation: Any = 1.0,
        batch_size: int = 128,
        learning_rate_init: float = 3e-3,
        max_iter: int = 200,
        random_state: Any = None,
    ) -> None:
        self._keep_parameters(locals())

    @validates_parameters
    def fit(self, X: Any, y: Any) -> Self:
        """Train on the labelled rows, and for agreement on all."""
        with self._refitting() as draft, one_blas_thread():
            draft._fit(X, y)
        return self

    def _fit(self, given: Any, y: Any) -> None:
        X = read_points(self, given, reset=True)
        y = read_single_target(self, y, X.shape[0], numeric=False)
        if y.dtype.kind in "US" and (y == y.dtype.type("-1")).any():
            raise ValueError(
                'y holds the text "-1". To mark rows as unlabelled among text labels, give y the type object.'
            )
        labelled = np.arange(len(y)) if y.dtype.kind in "US" else np.flatnonzero(y != -1)
        if not len(labelled):
            raise ValueError("Every label is -1, so there is no class to learn.")
        labels, state = read_labels(self, y[labelled], len(labelled)), check_random_state(self.random_state)
        self._set_outputs()
        self._start(state, float_type(given, X))
        self._train(X, labelled, labels, np.random.default_rng(state.randint(2**31 - 1)))
        self.transduction_ = self.predict(given)
        self.transduction_[labelled] = self.classes_[labels]

    def _train(self, X: Any, labelled: NDArray[np.intp], labels: NDArray[Any], random: np.random.Generator) -> None:
        size, n_classes, sample = self.batch_size, len(self.classes_), np.arange(X.shape[0])
        sample = sample if len(sample) <= _MOST_INDEXED else random.choice(sample, _MOST_INDEXED, replace=False)
        perturb, (centre, unit) = self._perturber(X, sample, random), _frame_of(dense_rows(X, sample[:1000]))
        recipe = Recipe(
            self.activation, LOSS_NAMES[self.out_activation_], "adam", self.alpha, 2 * size, dropout=self.dropout
        )
        trainer, count = Trainer(self._parameters(), recipe, False, thread_count(None)), size * _STEPS_PER_ROUND
        order, known = np.arange(2 * count, dtype=np.int32).reshape(2, -1).T.ravel(), np.eye(max(n_classes, 2))[labels]
        self.loss_curve_ = []
        for self.n_iter_ in range(1, self.max_iter + 1):
            chosen, rows, progress = (
                random.integers(len(labels), size=count),
                random.integers(X.shape[0], size=count),
                self.n_iter_ / self.max_iter,
            )
            taught, first, second = (
                (copy - centre) / unit for copy in (*perturb(labelled[chosen], 1), *perturb(rows, 2))
            )
            targets = np.vstack(
                [known[chosen], _sharpened(self._probabilities_of(trainer.scores(first)), known.mean(axis=0))]
            )
            weights = np.repeat([1.0, self.consistency * min(progress / _RAMP, 1) ** 2], count)
            trainer.set_rows(np.vstack([taught, second]), targets[:, -self.n_outputs_ :], weights)
            trainer.job.rate = self.learning_rate_init * min(3 * (1 - progress + 1 / self.max_iter), 1)
            trainer.draw(int(random.integers(2**62)), 2 * count)
            self.loss_curve_.append(sum(trainer.run(order)) / (2 * count))
        coefs, intercepts = trainer.parameters()
        coefs[0] /= unit
        intercepts[0] -= centre @ coefs[0]
        self._keep((coefs, intercepts))

    def _perturber(
        self, X: Any, sample: NDArray[Any], random: np.random.Generator
    ) -> Callable[[Any, int], list[Floats]]:
        """Return a function from row numbers to so many perturbed copies of them."""
        if not callable(self.perturbation):
            return _LocalNoise(X, sample, self.perturbation, random).copies

        def copy(rows: NDArray[Any]) -> Floats:
            changed = check_array(
                self.perturbation(dense_rows(X, rows), random), dtype=np.float64, input_name="the perturbed X"
            )
            if changed.shape != (len(rows), X.shape[1]):
                raise ValueError(
                    f"perturbation must keep the shape {(len(rows), X.shape[1])}, but gave {changed.shape}."
                )
            return np.ascontiguousarray(changed)

        return lambda rows, count: [copy(rows) for _ in range(count)]


class _LocalNoise:
    """Gaussian noise along the line to one of a row's nearest neighbours, and less of it in all directions."""

    def __init__(self, X: Any, sample: NDArray[Any], size: float, random: np.random.Generator) -> None:
        self._X, self._size, self._random = X, size, random
        index = NearestNeighbors().fit(X[sample])
        distances, nearest = index.kneighbors(X, min(_NEIGHBOURS + 1, len(sample)))
        self._neighbours, self._spreads = (
            sample[nearest[:, min(1, len(sample) - 1) :]],
            distances[:, -1] / np.sqrt(X.shape[1]),
        )

    def copies(self, rows: NDArray[Any], count: int) -> list[Floats]:
        own, random, copies = dense_rows(self._X, rows).astype(np.float64), self._random, []
        for _ in range(count):
            others = dense_rows(
                self._X, self._neighbours[rows, random.integers(self._neighbours.shape[1], size=len(rows))]
            )
            along = (others - own) * np.abs(random.normal(0, self._size * _ALONG, (len(rows), 1)))
            copies.append(
                own
                + along
                + random.standard_normal(own.shape, np.float32) * (self._size * _ACROSS * self._spreads[rows, None])
            )
        return copies


def _frame_of(rows: NDArray[Any]) -> tuple[Floats, float]:
    """Return a centre and one unit for all columns, in which the network's start suits the rows."""
    centre = rows.mean(axis=0, dtype=np.float64)
    return centre, float(np.sqrt(np.square(rows - centre).mean())) or 1.0


def _sharpened(shares: Floats, priors: Floats) -> Floats:
    """Agreeing is easiest if all rows get one class, so classes are first scaled toward the labels' shares."""
    shares = (shares * (priors / (shares.mean(axis=0) + 1e-6)) + 1e-12) ** _SHARPNESS
    return shares / shares.sum(axis=1, keepdims=True)
