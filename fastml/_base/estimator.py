"""What every fastml estimator has: a fit that succeeds or changes nothing, and versioned state."""

import contextlib
import functools
from abc import ABCMeta
from collections.abc import Iterator
from types import ModuleType
from typing import Any, ClassVar, Self

import numpy as np
import scipy.sparse
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted

from fastml._base.lazy import route_lazy_input
from fastml._sklearn_bridge import as_configured_sparse

STATE_VERSION = 2
MAX_SEED = np.iinfo(np.int32).max
_IMMUTABLE = {type(None), bool, int, float, str}


class Cache(dict[str, Any]):
    """Things derived from the fitted state on demand. They are never saved."""


class Estimator(BaseEstimator, metaclass=ABCMeta):
    """Base of all estimators.

    A pickle holds only builtins, NumPy arrays, the user's own labels and public estimators, so that
    private modules can change without breaking it. Subclasses convert the rest in `_plain_state`
    and `_restore`.
    """

    _cache: Cache
    _sparse_state: ClassVar[tuple[str, ...]] = ()  # Attributes that may be sparse, and are then saved as dicts.

    @classmethod
    @functools.cache
    def _get_param_names(cls) -> list[str]:
        return super()._get_param_names()

    def _validate_params(self) -> None:
        """Check plain values only once: the check costs as much as a small fit."""
        values = [getattr(self, name) for name in self._get_param_names()]
        kinds: list[Any] = [type(each) for value in values for each in (value if type(value) is tuple else [value])]
        if not (passed := _passed_checks(type(self), *values, *kinds) if _IMMUTABLE.issuperset(kinds) else []):
            super()._validate_params()
            passed.append(True)

    def _keep_parameters(self, arguments: dict[str, Any]) -> None:
        """Store a constructor's `locals()`."""
        self.__dict__.update((name, value) for name, value in arguments.items() if name not in ("self", "__class__"))

    @contextlib.contextmanager
    def _refitting(self) -> Iterator[Self]:
        """Yield a shallow copy to fit, and take over its state only if that succeeds."""
        # Arithmetic on a parameter of a narrow NumPy type would wrap around.
        narrow = {
            name: value
            for name, value in vars(self).items()
            if isinstance(value, np.integer) and name == name.strip("_")
        }
        draft = shallow_copy(self, **{name: int(value) for name, value in narrow.items()}, _cache=Cache())
        yield draft
        self.__dict__ = draft.__dict__ | narrow

    def _forget(self, *names: str) -> None:
        """Drop attributes that an earlier fit may have left."""
        for name in names:
            self.__dict__.pop(name, None)

    def _plain_state(self) -> dict[str, Any]:
        state = {name: value for name, value in vars(self).items() if name != "_cache"}
        for name in self._sparse_state:
            if scipy.sparse.issparse(state.get(name)):
                state[name] = csr_parts(state[name])
        return state

    def _restore(self, state: dict[str, Any]) -> None:
        for name in self._sparse_state:
            if isinstance(parts := state.get(name), dict):
                matrix = csr_from(parts)
                state[name] = matrix if name.startswith("_") else as_configured_sparse(matrix)
        self.__dict__.update(state, _cache=Cache())

    def _migrate(self, state: dict[str, Any], version: int) -> dict[str, Any]:
        """Bring the state of this or an earlier format up to date."""
        return state

    def __getstate__(self) -> dict[str, Any]:
        return self._plain_state() | {"_format": STATE_VERSION}

    def __setstate__(self, saved: dict[str, Any]) -> None:
        self._restore(self._migrate(*split_version(saved)))


def require_fitted(estimator: Any, attribute: str) -> None:
    """scikit-learn's check alone would take longer than predicting a row."""
    if attribute not in vars(estimator):
        check_is_fitted(estimator, attribute)


def shallow_copy[Model](model: Model, /, **changes: Any) -> Model:
    """`copy.copy` would go through the saved state, which packs and unpacks every tree."""
    other = object.__new__(type(model))
    vars(other).update(vars(model), **changes)
    return other


def csr_parts(matrix: Any) -> dict[str, Any]:
    """Return a sparse matrix as it is saved."""
    matrix = scipy.sparse.csr_array(matrix)
    return {part: getattr(matrix, part) for part in ("data", "indices", "indptr", "shape")}


def csr_from(parts: dict[str, Any]) -> Any:
    return scipy.sparse.csr_array((parts["data"], parts["indices"], parts["indptr"]), parts["shape"])


def split_version(saved: dict[str, Any]) -> tuple[dict[str, Any], int]:
    state = dict(saved)
    if (version := state.pop("_format")) > STATE_VERSION:
        raise ValueError(
            f"This model was saved in format {version} by a newer fastml; this one reads formats up to {STATE_VERSION}."
        )
    return state, version


@functools.lru_cache(typed=True)
def _passed_checks(*_class_and_values: Any) -> list[bool]:
    return []


def publish(package: str, counterpart: ModuleType, classes: list[type]) -> None:
    """Make classes part of a public package.

    Pickles then name that package, and methods take Dask's collections. Each class also passes
    `isinstance` checks for any namesake in the scikit-learn module `counterpart` that allows it.
    Tools like `plot_tree` and shap insist on that.
    """
    for each in classes:
        each.__module__ = package
        route_lazy_input(each)
        if isinstance(getattr(counterpart, each.__name__, None), ABCMeta):
            getattr(counterpart, each.__name__).register(each)
