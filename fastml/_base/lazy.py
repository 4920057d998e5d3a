"""Noticing Dask's arrays and frames, without importing Dask."""

import functools
import importlib
import inspect
import sys
from collections.abc import Callable
from typing import Any

from fastml._sklearn_bridge import function_of_method, method_like


def is_lazy(value: Any) -> bool:
    return type(value).__module__.startswith(("dask.array.", "dask.dataframe."))


def refuse_lazy(*values: Any) -> None:
    """NumPy would quietly fetch all rows."""
    if "dask" in sys.modules and any(map(is_lazy, values)):
        raise TypeError("This does not take Dask collections. If the rows fit in memory, call compute() first.")


def route_lazy_input(kind: type) -> None:
    """Make each public method that takes X hand Dask's collections to `fastml._dask`."""
    for name in dir(kind):
        method = inspect.getattr_static(kind, name)
        function = None if name.startswith("_") else function_of_method(method)
        if function and "X" in inspect.signature(function).parameters:
            setattr(kind, name, method_like(method, _routed(kind, name, getattr(function, "eager", function))))


def _routed(kind: type, name: str, eager: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(eager)
    def method(self: Any, *arguments: Any, **options: Any) -> Any:
        if "dask" in sys.modules and any(map(is_lazy, (*arguments, *options.values()))):
            return importlib.import_module("fastml._dask").call(self, kind, name, arguments, options)
        return eager(self, *arguments, **options)

    method.eager = eager  # type: ignore[attr-defined]
    return method
