"""scikit-learn's private names that the estimators use."""

import inspect
from collections.abc import Callable
from typing import Any

from sklearn.base import _fit_context
from sklearn.neighbors._base import KNeighborsMixin, RadiusNeighborsMixin
from sklearn.utils import _safe_indexing as take_rows
from sklearn.utils._available_if import _AvailableIfDescriptor, available_if
from sklearn.utils._param_validation import HasMethods, Interval, Options, RealNotInt, StrOptions
from sklearn.utils._set_output import _get_output_config
from sklearn.utils._sparse import _align_api_if_sparse as as_configured_sparse
from sklearn.utils.metadata_routing import _raise_for_params as refuse_unrouted
from sklearn.utils.metadata_routing import _routing_enabled as is_routing_enabled
from sklearn.utils.metadata_routing import _RoutingNotSupportedMixin as WithoutRouting
from sklearn.utils.validation import _check_categorical_features as resolve_categorical_features
from sklearn.utils.validation import _check_method_params as take_parameter_rows
from sklearn.utils.validation import _check_monotonic_cst as check_monotonic_constraints
from sklearn.utils.validation import _check_sample_weight as check_sample_weight

__all__ = [
    "HasMethods",
    "Interval",
    "KNeighborsMixin",
    "Options",
    "RadiusNeighborsMixin",
    "RealNotInt",
    "StrOptions",
    "WithoutRouting",
    "as_configured_sparse",
    "check_monotonic_constraints",
    "check_sample_weight",
    "is_routing_enabled",
    "refuse_unrouted",
    "resolve_categorical_features",
    "take_parameter_rows",
    "take_rows",
]

validates_parameters = _fit_context(prefer_skip_nested_validation=True)
validates_own_parameters = _fit_context(prefer_skip_nested_validation=False)  # Inner estimators then check theirs.


def function_of_method(method: Any) -> Callable[..., Any] | None:
    """Take a class's own attribute, which may be under `available_if`."""
    return method.fn if isinstance(method, _AvailableIfDescriptor) else method if inspect.isfunction(method) else None


def method_like(method: Any, function: Callable[..., Any]) -> Any:
    """Return the function, available whenever that method is."""
    return available_if(method.check)(function) if isinstance(method, _AvailableIfDescriptor) else function


def wants_pandas(transformer: Any) -> bool:
    return _get_output_config("transform", transformer)["dense"] == "pandas"
