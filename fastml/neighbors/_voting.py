"""From a row's neighbours to its class probabilities, or to its mean target."""

from abc import abstractmethod
from typing import Any, NamedTuple, Self

import numpy as np
import scipy.sparse
from numpy.typing import NDArray
from sklearn.base import ClassifierMixin, RegressorMixin
from sklearn.exceptions import DataConversionWarning

from fastml._base.tables import result_type
from fastml._base.targets import encode_labels, read_targets
from fastml._base.warning import warn
from fastml._sklearn_bridge import StrOptions, validates_own_parameters
from fastml.neighbors._base import BaseNeighbors, KNeighborsQueries, RadiusQueries, ragged

WEIGHTS_CONSTRAINT = {"weights": [StrOptions({"uniform", "distance"}), callable, None]}
_VOTES_AT_ONCE = 1 << 20


class Ballots(NamedTuple):
    """Each query's stretch of neighbours, with their weights unless those are equal."""

    starts: NDArray[np.int64]
    rows: NDArray[np.int64]
    weights: NDArray[np.float64] | None

    def some(self, first: int, stop: int) -> Ballots:
        starts = self.starts[first : stop + 1]
        own = slice(starts[0], starts[-1])
        return Ballots(starts - starts[0], self.rows[own], None if self.weights is None else self.weights[own])

    def owners(self) -> NDArray[np.intp]:
        return np.arange(len(self.starts) - 1).repeat(self.starts[1:] - self.starts[:-1])

    def tally(self, labels: NDArray[Any], n_classes: int) -> NDArray[Any]:
        """Return each query's weight for each class."""
        cells, n_queries = self.owners() * n_classes + labels.take(self.rows), len(self.starts) - 1
        return np.bincount(cells, self.weights, n_queries * n_classes).reshape(n_queries, n_classes)


class Voter(BaseNeighbors):
    """A model that asks each row's neighbours."""

    weights: Any

    @abstractmethod
    def _ballots(self, X: Any) -> Ballots: ...

    @abstractmethod
    def _keep_targets(self, y: NDArray[Any]) -> None: ...

    @validates_own_parameters
    def fit(self, X: Any, y: Any) -> Self:
        """Index the rows of X, and keep their targets. y may have several columns."""
        with self._refitting() as draft:
            draft._index_rows(X)
            y = y.toarray() if scipy.sparse.issparse(y) else y
            is_numeric = isinstance(self, RegressorMixin) and result_type(y) != np.float32
            draft._keep_targets(read_targets(self, y, draft.n_samples_fit_, numeric=is_numeric))
        return self

    def _weigh(self, starts: NDArray[np.int64], distances: NDArray[Any], rows: NDArray[np.int64]) -> Ballots:
        """`distances` are shaped as the user's function expects them, or flat."""
        ballots = Ballots(starts, rows, None)
        if self.weights in (None, "uniform"):
            return ballots
        if callable(self.weights):
            given = self.weights(distances)
            weights = np.concatenate(list(given)) if distances.dtype == object else np.ravel(given)
            if len(weights) != len(rows):
                raise ValueError("The weights function must return one weight for each distance.")
        elif self.weights != "distance":
            raise ValueError(f"weights must be 'uniform', 'distance' or a callable, got {self.weights!r}.")
        else:
            with np.errstate(divide="ignore", over="ignore"):
                weights = 1 / distances.ravel()
        weights = weights.astype(np.float64, copy=False)
        if (is_infinite := weights == np.inf).any():  # Rows that coincide with the query then share its vote.
            owners = ballots.owners()
            weights = np.where(np.bincount(owners, is_infinite)[owners] > 0, is_infinite, weights)
        return ballots._replace(weights=weights)


class KVoter(Voter, KNeighborsQueries):
    def _ballots(self, X: Any) -> Ballots:
        distances, rows = self.kneighbors(X)
        ballots = self._weigh(np.arange(0, rows.size + 1, rows.shape[1]), distances, rows.ravel())
        if (
            isinstance(self, ClassifierMixin)
            and ballots.weights is not None
            and not ballots.weights.reshape(rows.shape).any(axis=1).all()
        ):
            raise ValueError(
                "All neighbors of some sample is getting zero weights. Please modify 'weights' to avoid this case if "
                "you are using a user-defined function."
            )
        return ballots


class RadiusVoter(Voter, RadiusQueries):
    def _ballots(self, X: Any) -> Ballots:
        starts, distances, rows = self._within(X, None, False)
        return self._weigh(starts, ragged(distances, starts) if callable(self.weights) else distances, rows)


class VotingRegressor(RegressorMixin, Voter):
    def _keep_targets(self, y: NDArray[Any]) -> None:
        self._y = y.copy()

    def predict(self, X: Any) -> NDArray[Any]:
        """Return the weighted mean of the neighbours' targets. Without X, for each fitted row from the others."""
        ballots = self._ballots(X)
        owners, n_queries = ballots.owners(), len(ballots.starts) - 1
        totals = np.bincount(owners, ballots.weights, n_queries)
        weights = 1 if ballots.weights is None else ballots.weights
        if not totals.all():
            warn("One or more samples have no neighbors within specified radius; predicting NaN.")
            totals = np.where(totals == 0, np.nan, totals)
        columns = self._y.reshape(len(self._y), -1).T
        means = [np.bincount(owners, column[ballots.rows] * weights, n_queries) / totals for column in columns]
        return (means[0] if self._y.ndim == 1 else np.column_stack(means)).astype(self._y.dtype, copy=False)


class VotingClassifier(ClassifierMixin, Voter):
    classes_: Any

    def _keep_targets(self, y: NDArray[Any]) -> None:
        if y.ndim == 2 and y.shape[1] == 1:
            message = "A column-vector y was passed when a 1d array was expected. Pass y.ravel()."
            warn(message, DataConversionWarning)
        labels, classes = encode_labels(y.reshape(len(y), -1))
        self.outputs_2d_ = len(classes) > 1
        self.classes_, self._y = (classes, labels) if self.outputs_2d_ else (classes[0], labels[:, 0])

    def _outputs(self) -> list[tuple[NDArray[Any], NDArray[Any]]]:
        """Return each output's labels and classes."""
        return list(zip(self._y.T, self.classes_, strict=True)) if self.outputs_2d_ else [(self._y, self.classes_)]

    def _outlier_label(self, _outliers: NDArray[np.intp], _output: int) -> Any:
        """Return an output's label for these rows, which have no vote."""
        raise ValueError("The weights of some sample's neighbors add up to zero.")

    def predict(self, X: Any) -> NDArray[Any]:
        """Return the class with the most weight, and of equal ones the first. Without X, leave each fitted row out."""
        ballots, predictions = self._ballots(X), []
        for output, (labels, classes) in enumerate(self._outputs()):
            winners, has_votes, step = [], [], max(_VOTES_AT_ONCE // len(classes), 1)
            for first in range(0, len(ballots.starts) - 1, step):
                votes = ballots.some(first, first + step).tally(labels, len(classes))
                winners.append(votes.argmax(axis=1))
                has_votes.append(votes[np.arange(len(votes)), winners[-1]] != 0)
            predictions.append(classes.take(np.concatenate(winners)))
            if len(outliers := np.flatnonzero(~np.concatenate(has_votes))):
                label = self._outlier_label(outliers, output)
                predictions[-1] = predictions[-1].astype(np.append(classes, label).dtype)
                predictions[-1][outliers] = label
        return np.column_stack(predictions) if self.outputs_2d_ else predictions[0]

    def predict_proba(self, X: Any) -> Any:
        """Return each class's share of the weight, or a list of such arrays for several outputs."""
        ballots, shares = self._ballots(X), []
        for output, (labels, classes) in enumerate(self._outputs()):
            votes = ballots.tally(labels, len(classes))
            totals = votes.sum(axis=1)
            if len(outliers := np.flatnonzero(totals == 0)):
                label = self._outlier_label(outliers, output)
                votes[outliers], totals[outliers] = classes == label, 1
            shares.append(votes / totals[:, None])
        return shares if self.outputs_2d_ else shares[0]

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        return tags
