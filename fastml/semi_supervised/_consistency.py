"""A network that is also taught to agree with itself on unlabelled rows."""

from collections.abc import Callable
from numbers import Integral, Real
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import NDArray
from sklearn.utils import check_array, check_random_state

from fastml._base.docstrings import documented
from fastml._base.estimator import MAX_SEED
from fastml._base.progress import Progress
from fastml._base.tables import float_type, read_points
from fastml._base.targets import read_labels, read_single_target
from fastml._core.blas import one_blas_thread
from fastml._core.memory import Floats
from fastml._core.reports import Report
from fastml._core.threads import thread_count
from fastml._engines.distances.points import dense_rows
from fastml._engines.networks.training import Parameters, Recipe, Trainer
from fastml._sklearn_bridge import Interval, StrOptions, validates_parameters
from fastml.neighbors import NearestNeighbors
from fastml.neural_network._network import LOSS_NAMES, NETWORK_DOCS, BaseNetwork, NetworkClassifier

_STEPS_PER_ROUND = 10
_LAST_SHARPNESS = 1.5  # Sharpening early would fix boundaries before the labels have spread.
_PULL_TO_SHARES = 0.3
_PRIOR_LABELS = 20  # Per class. A few labels say little about the classes' shares.
_NEIGHBOURS, _WALK = 6, 12
_ALONG, _ACROSS = 0.8, 0.5
_LEAST_LENGTH = 5  # Of a usual row, in the network's units. In few columns, shorter ones give blunt boundaries.
_MOST_INDEXED = 20_000
_FAR = 100
_MOST_STRAYS, _MOST_HALVINGS, _TRIED_ROWS = 0.2, 3, 1000


@documented(**NETWORK_DOCS)
class ConsistencyClassifier(NetworkClassifier):
    """A multilayer perceptron that also pays for disagreeing with itself on two perturbed copies of a row.

    That pushes the boundaries out of where rows are dense, so it helps if classes form groups. The label -1 marks a
    row as unlabelled. The penalty is the cross-entropy of one copy's probabilities from the other's, which are
    held fixed, and sharpened toward the end.

    Parameters
    ----------
    {layers}
    consistency : float, default=2.0
        The penalty's weight, beside 1 for the labelled rows' log-loss.
    perturbation : "auto", float or callable, default="auto"
        The size of Gaussian noise, in units of the distances between near rows, and mostly toward such rows.
        "auto" is 1, halved while over a fifth of the labelled rows would be carried into another class.
        A callable gets an array of rows and a ``numpy.random.Generator``, and returns their perturbed copies.
    batch_size : int, default=128
        The rows of either kind in a step of Adam.
    learning_rate_init : float, default=0.01
        It falls to 0 by the end.
    max_iter : int, default=200
        The rounds, each of ten steps.
    random_state : int, RandomState or None, default=None
    verbose : int, default=0
        Whether to show a progress bar.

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
        "perturbation": [Interval(Real, 0, None, closed="left"), callable, StrOptions({"auto"})],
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
        consistency: float = 2.0,
        perturbation: Any = "auto",
        batch_size: int = 128,
        learning_rate_init: float = 0.01,
        max_iter: int = 200,
        random_state: Any = None,
        verbose: int = 0,
    ) -> None:
        self._keep_parameters(locals())

    @validates_parameters
    def fit(self, X: Any, y: Any) -> Self:
        """Train on the labelled rows, and for agreement on all."""
        with self._refitting_in_steps(X, y) as (draft, progress), one_blas_thread():
            draft._fit(X, y, progress)
        return self

    def _fit(self, given: Any, y: Any, progress: Progress) -> None:
        X = read_points(self, given, reset=True)
        y = read_single_target(self, y, X.shape[0], numeric=False)
        if y.dtype.kind in "OU" and (y == "-1").any():
            raise ValueError('y holds the text "-1". Mark unlabelled rows by the integer -1, in an array of objects.')
        labelled = np.arange(len(y)) if y.dtype.kind in "US" else np.flatnonzero(y != -1)
        if not len(labelled):
            raise ValueError("Every label is -1, so there is no class to learn.")
        known = (
            np.array(y[labelled].tolist()) if y.dtype == object and not isinstance(y[labelled[0]], str) else y[labelled]
        )
        labels, state = read_labels(self, known, len(labelled)), check_random_state(self.random_state)
        self._set_outputs()
        self._start(state, float_type(given, X))

        def keep(model: Self, parameters: Parameters) -> None:
            model._keep(parameters)
            model.loss_curve_, model.n_iter_ = list(self.loss_curve_), len(self.loss_curve_)
            model.transduction_ = model.predict(given)
            model.transduction_[labelled] = self.classes_[labels]

        report = progress.start(self.max_iter, "round", keep)
        keep(self, self._train(X, labelled, labels, np.random.default_rng(state.randint(MAX_SEED)), report))

    def _train(
        self,
        X: Any,
        labelled: NDArray[np.intp],
        labels: NDArray[Any],
        random: np.random.Generator,
        report: Report | None,
    ) -> Parameters:
        sample, count = random.permutation(X.shape[0])[:_MOST_INDEXED], self.batch_size * _STEPS_PER_ROUND
        perturb = self._perturber(X, sample, labelled, labels, random)
        centre, unit = _frame_of(dense_rows(X, sample[:1000]))
        loss = LOSS_NAMES[self.out_activation_]
        recipe = Recipe(self.activation, loss, "adam", self.alpha, 2 * self.batch_size, dropout=self.dropout)
        trainer = Trainer(self._parameters(), recipe, False, thread_count(None))
        order = np.arange(2 * count, dtype=np.int32).reshape(2, -1).T.ravel()  # The two kinds of row in turn.
        indicators, weights = np.eye(max(len(self.classes_), 2)), np.repeat([1.0, self.consistency], count)
        priors = np.bincount(labels, minlength=len(indicators)) + _PRIOR_LABELS
        self.loss_curve_: list[float] = []
        for share in np.arange(self.max_iter) / self.max_iter:
            chosen, rows = random.integers(len(labels), size=count), random.integers(X.shape[0], size=count)
            taught, first, second = ((perturb(each) - centre) / unit for each in (labelled[chosen], rows, rows))
            power = 1 + (_LAST_SHARPNESS - 1) * share**2
            guesses = _sharpened(self._probabilities_of(trainer.scores(first)), priors, power)
            targets = np.vstack([indicators[labels[chosen]], guesses])[:, -self.n_outputs_ :]
            trainer.set_rows(np.vstack([taught, second]), targets, weights)
            trainer.job.rate = self.learning_rate_init * min(3 * (1 - share), 1)
            trainer.draw(int(random.integers(2**62)), 2 * count)
            self.loss_curve_.append(sum(trainer.run(order)) / (2 * count))
            if report and report(loss=self.loss_curve_[-1], state=lambda: _in_own_units(trainer, centre, unit)):
                break
        return _in_own_units(trainer, centre, unit)

    def _perturber(
        self, X: Any, sample: NDArray[Any], labelled: NDArray[Any], labels: NDArray[Any], random: np.random.Generator
    ) -> Callable[[Any], Floats]:
        """Return a function from row numbers to perturbed copies of those rows."""
        if self.perturbation == "auto":
            noise = _LocalNoise(X, sample, 1.0, random)
            noise.keep_within_classes(labelled, labels)
            return noise.copies
        if not callable(self.perturbation):
            return _LocalNoise(X, sample, self.perturbation, random).copies

        def copies(rows: NDArray[Any]) -> Floats:
            changed = self.perturbation(dense_rows(X, rows), random)
            changed = check_array(changed, dtype=np.float64, order="C", input_name="the perturbed X")
            if changed.shape != (shape := (len(rows), X.shape[1])):
                raise ValueError(f"perturbation must keep the shape {shape}, but gave {changed.shape}.")
            return changed

        return copies


class _LocalNoise:
    """Gaussian noise toward where a short walk among nearest neighbours ends, and less of it in all directions."""

    def __init__(self, X: Any, sample: NDArray[Any], size: float, random: np.random.Generator) -> None:
        self._X, self._size, self._random = X, size, random
        fingerprints = X[sample] @ random.normal(size=X.shape[1])  # A row's copies would be all its neighbours.
        sample = sample[np.sort(np.unique(fingerprints, return_index=True)[1])]
        distances, nearest = NearestNeighbors().fit(X[sample]).kneighbors(X, min(_NEIGHBOURS + 1, len(sample)))
        self._neighbours = sample[nearest[:, min(1, len(sample) - 1) :]]
        self._spreads = distances[:, -1:] * (_ACROSS / np.sqrt(X.shape[1]))

    def keep_within_classes(self, labelled: NDArray[Any], labels: NDArray[Any]) -> None:
        """Among few distinct rows a walk can end anywhere, and agreement would then wipe out the labels."""
        random, step = np.random.default_rng(0), -(-len(labels) // _TRIED_ROWS)
        labelled, labels = labelled[::step], labels[::step]
        index, tried = NearestNeighbors(n_neighbors=1).fit(self._X[labelled]), np.resize(labelled, _TRIED_ROWS)

        def classes_at(rows: Any) -> NDArray[Any]:
            return labels[index.kneighbors(rows, return_distance=False)[:, 0]]

        own = classes_at(self._X[tried])
        for _ in range(_MOST_HALVINGS):
            if np.mean(classes_at(self.copies(tried, random)) != own) <= _MOST_STRAYS:
                return
            self._size /= 2

    def copies(self, rows: NDArray[Any], random: np.random.Generator | None = None) -> Floats:
        own, random, ends = dense_rows(self._X, rows).astype(np.float64, copy=False), random or self._random, rows
        for choices in random.integers(self._neighbours.shape[1], size=(_WALK, len(rows))):
            ends = self._neighbours[ends, choices]
        along = (dense_rows(self._X, ends) - own) * np.abs(random.normal(0, self._size * _ALONG, (len(rows), 1)))
        return own + along + random.standard_normal(own.shape, np.float32) * (self._size * self._spreads[rows])


def _frame_of(rows: NDArray[Any]) -> tuple[Floats, float]:
    """Return a centre and one unit for all columns, in which the network's start suits the rows."""
    centre = rows.mean(axis=0, dtype=np.float64)
    length = np.sqrt(np.square(rows - centre).sum(axis=1).mean())
    return centre, float(length / max(np.sqrt(len(centre)), _LEAST_LENGTH)) or 1.0


def _in_own_units(trainer: Trainer, centre: Floats, unit: float) -> Parameters:
    """Return the parameters for X as it is, and not in the frame of the training."""
    coefs, intercepts = trainer.parameters()
    if np.abs(centre).max() > _FAR * unit:  # The intercepts will cancel most of the first layer's sums.
        coefs, intercepts = ([each.astype(np.float64) for each in arrays] for arrays in (coefs, intercepts))
    coefs[0] /= unit
    intercepts[0] -= centre @ coefs[0]
    return coefs, intercepts


def _sharpened(shares: Floats, priors: NDArray[Any], power: float) -> Floats:
    """Agreeing is easiest if all rows get one class, so the classes are first scaled toward their shares."""
    shares = (shares * (priors / (shares.mean(axis=0) + 1e-6)) ** _PULL_TO_SHARES + 1e-12) ** power
    return shares / shares.sum(axis=1, keepdims=True)
