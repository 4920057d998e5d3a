"""Classifiers and regressors that ask the nearest rows."""

from numbers import Integral
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from fastml._base.warning import warn
from fastml.neighbors._base import K_CONSTRAINT, RADIUS_CONSTRAINT, SEARCH_CONSTRAINTS, with_search_docs
from fastml.neighbors._voting import WEIGHTS_CONSTRAINT, KVoter, RadiusVoter, VotingClassifier, VotingRegressor


@with_search_docs
class KNeighborsClassifier(VotingClassifier, KVoter):
    """A vote among the k nearest rows.

    Parameters
    ----------
    n_neighbors : int, default=5
    weights : {"uniform", "distance"} or callable, default="uniform"
        Equal weights, the inverse of the distance, or a function of the distances. If any neighbours
        have infinite weight, they alone count.
    {parameters}

    Attributes
    ----------
    classes_ : ndarray, or a list of one per output
    outputs_2d_ : bool
        Whether y has several columns.
    {attributes}

    Examples
    --------
    >>> KNeighborsClassifier(3).fit([[0], [1], [2], [3]], ["a", "a", "b", "b"]).predict([[1.1]])
    array(['a'], dtype='<U1')
    """

    _parameter_constraints: ClassVar = SEARCH_CONSTRAINTS | WEIGHTS_CONSTRAINT | K_CONSTRAINT

    def __init__(
        self,
        n_neighbors: int = 5,
        *,
        weights: Any = "uniform",
        algorithm: str = "auto",
        leaf_size: int = 30,
        p: float = 2,
        metric: Any = "minkowski",
        metric_params: dict[str, Any] | None = None,
        n_jobs: int | None = None,
    ) -> None:
        self._keep_parameters(locals())


@with_search_docs
class KNeighborsRegressor(VotingRegressor, KVoter):
    """The mean target of the k nearest rows.

    Parameters
    ----------
    n_neighbors : int, default=5
    weights : {"uniform", "distance"} or callable, default="uniform"
        Equal weights, the inverse of the distance, or a function of the distances. If any neighbours
        have infinite weight, they alone count.
    {parameters}

    Attributes
    ----------
    {attributes}
    """

    _parameter_constraints: ClassVar = SEARCH_CONSTRAINTS | WEIGHTS_CONSTRAINT | K_CONSTRAINT

    def __init__(
        self,
        n_neighbors: int = 5,
        *,
        weights: Any = "uniform",
        algorithm: str = "auto",
        leaf_size: int = 30,
        p: float = 2,
        metric: Any = "minkowski",
        metric_params: dict[str, Any] | None = None,
        n_jobs: int | None = None,
    ) -> None:
        self._keep_parameters(locals())


@with_search_docs
class RadiusNeighborsClassifier(VotingClassifier, RadiusVoter):
    """A vote among the rows within a radius.

    Parameters
    ----------
    radius : float, default=1.0
    weights : {"uniform", "distance"} or callable, default="uniform"
        Equal weights, the inverse of the distance, or a function of the distances. If any neighbours
        have infinite weight, they alone count.
    outlier_label : label, list of one per output, or "most_frequent", default=None
        For rows without neighbours. None makes those an error.
    {parameters}

    Attributes
    ----------
    classes_ : ndarray, or a list of one per output
    outputs_2d_ : bool
        Whether y has several columns.
    outlier_label_ : list of one label per output, or None
    {attributes}
    """

    _parameter_constraints: ClassVar = (
        SEARCH_CONSTRAINTS
        | WEIGHTS_CONSTRAINT
        | RADIUS_CONSTRAINT
        | {"outlier_label": [Integral, str, "array-like", None]}
    )

    def __init__(
        self,
        radius: float = 1.0,
        *,
        weights: Any = "uniform",
        algorithm: str = "auto",
        leaf_size: int = 30,
        p: float = 2,
        metric: Any = "minkowski",
        outlier_label: Any = None,
        metric_params: dict[str, Any] | None = None,
        n_jobs: int | None = None,
    ) -> None:
        self._keep_parameters(locals())

    outlier_label: Any

    def _keep_targets(self, y: NDArray[Any]) -> None:
        super()._keep_targets(y)
        given, outputs = self.outlier_label, self._outputs()
        if given is None:
            self.outlier_label_ = None
            return
        if isinstance(given, str) and given == "most_frequent":
            given = [classes[np.bincount(labels).argmax()] for labels, classes in outputs]
        self.outlier_label_ = [given] * len(outputs) if np.isscalar(given) else list(given)
        if len(self.outlier_label_) != len(outputs):
            raise ValueError(
                f"The length of outlier_label: {given!s} is inconsistent with the output length: {len(outputs)}"
            )
        for label, (_, classes) in zip(self.outlier_label_, outputs, strict=True):
            if np.asarray(label).ndim:
                raise TypeError(f"The outlier_label of classes {classes} is supposed to be a scalar, got {label!s}.")
            if classes.dtype != object and isinstance(label, str) != isinstance(classes[0], str):
                raise TypeError(f"The dtype of outlier_label {label!s} is inconsistent with classes {classes} in y.")

    def _outlier_label(self, outliers: NDArray[np.intp], output: int) -> Any:
        if self.outlier_label_ is None:
            raise ValueError(
                f"No neighbors found for test samples {outliers!r}, you can try using larger radius, giving a label "
                "for outliers, or considering removing them from your dataset."
            )
        label = self.outlier_label_[output]
        if label not in self._outputs()[output][1]:
            message = (
                f"Outlier label {label!s} is not in training classes, so outliers get probability 0 for every class."
            )
            warn(message)
        return label


@with_search_docs
class RadiusNeighborsRegressor(VotingRegressor, RadiusVoter):
    """The mean target of the rows within a radius, or NaN if there are none.

    Parameters
    ----------
    radius : float, default=1.0
    weights : {"uniform", "distance"} or callable, default="uniform"
        Equal weights, the inverse of the distance, or a function of the distances. If any neighbours
        have infinite weight, they alone count.
    {parameters}

    Attributes
    ----------
    {attributes}
    """

    _parameter_constraints: ClassVar = SEARCH_CONSTRAINTS | WEIGHTS_CONSTRAINT | RADIUS_CONSTRAINT

    def __init__(
        self,
        radius: float = 1.0,
        *,
        weights: Any = "uniform",
        algorithm: str = "auto",
        leaf_size: int = 30,
        p: float = 2,
        metric: Any = "minkowski",
        metric_params: dict[str, Any] | None = None,
        n_jobs: int | None = None,
    ) -> None:
        self._keep_parameters(locals())
