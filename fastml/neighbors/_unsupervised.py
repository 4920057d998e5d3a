"""Neighbour search for its own sake."""

from typing import Any, ClassVar, Self

from fastml._sklearn_bridge import validates_own_parameters
from fastml.neighbors._base import (
    K_CONSTRAINT,
    RADIUS_CONSTRAINT,
    SEARCH_CONSTRAINTS,
    KNeighborsQueries,
    RadiusQueries,
    is_index,
    rows_of,
    with_search_docs,
)


@with_search_docs
class NearestNeighbors(KNeighborsQueries, RadiusQueries):
    """Exact search for the nearest rows, or for all within a radius.

    Parameters
    ----------
    n_neighbors : int, default=5
        The default of `kneighbors`.
    radius : float, default=1.0
        The default of `radius_neighbors`.
    {parameters}

    Attributes
    ----------
    {attributes}

    Examples
    --------
    >>> NearestNeighbors(n_neighbors=2).fit([[0], [3], [4]]).kneighbors([[2]])
    (array([[1., 2.]]), array([[1, 0]]))
    """

    _parameter_constraints: ClassVar = SEARCH_CONSTRAINTS | K_CONSTRAINT | RADIUS_CONSTRAINT

    def __init__(
        self,
        *,
        n_neighbors: int = 5,
        radius: float = 1.0,
        algorithm: str = "auto",
        leaf_size: int = 30,
        metric: Any = "minkowski",
        p: float = 2,
        metric_params: dict[str, Any] | None = None,
        n_jobs: int | None = None,
    ) -> None:
        self._keep_parameters(locals())

    @validates_own_parameters
    def fit(self, X: Any, y: Any = None) -> Self:
        """Index the rows of X."""
        with self._refitting() as draft:
            draft._index_rows(X)
        return self


def _fitted(X: Any, mode: str, include_self: Any, search: dict[str, Any]) -> tuple[Any, Any]:
    """Return a model over X, and the queries that make its graph."""
    model = NearestNeighbors(**search).fit(X)
    includes_self = mode == "connectivity" if include_self == "auto" else include_self
    return model, (rows_of(X) if is_index(X) else X) if includes_self else None


def kneighbors_graph(
    X: Any,
    n_neighbors: int,
    *,
    mode: str = "connectivity",
    metric: Any = "minkowski",
    p: float = 2,
    metric_params: dict[str, Any] | None = None,
    include_self: bool | str = False,
    n_jobs: int | None = None,
) -> Any:
    """Return `NearestNeighbors.kneighbors_graph` for the rows of X, or of a fitted model.

    With `include_self`, a row counts among its own neighbours. "auto" means so for connectivity only.
    """
    search = {"metric": metric, "p": p, "metric_params": metric_params, "n_jobs": n_jobs}
    model, queries = _fitted(X, mode, include_self, search)
    return model.kneighbors_graph(queries, n_neighbors, mode)


def radius_neighbors_graph(
    X: Any,
    radius: float,
    *,
    mode: str = "connectivity",
    metric: Any = "minkowski",
    p: float = 2,
    metric_params: dict[str, Any] | None = None,
    include_self: bool | str = False,
    n_jobs: int | None = None,
) -> Any:
    """Do as `kneighbors_graph`, for the neighbours within a radius."""
    search = {"metric": metric, "p": p, "metric_params": metric_params, "n_jobs": n_jobs}
    model, queries = _fitted(X, mode, include_self, search)
    return model.radius_neighbors_graph(queries, radius, mode)
